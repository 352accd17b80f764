"""Encoding of the request fields and headers that several protocols share."""

from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping, Sequence
from typing import Any, Final
from urllib.parse import quote, unquote_to_bytes

from ..changes import Change
from ..errors import InvalidRequest
from ..jsontext import as_object
from ..jsonvalue import JsonDict, JsonObject, merge_objects
from ..messages import File, Part, Text, require_cache_setting
from ..model import Route
from ..request import Request
from ..version import USER_AGENT


def map_options(body: JsonDict, options: JsonObject, option_paths: Mapping[str, str | None]) -> JsonDict:
    """Merge `options` into `body`.

    `option_paths` maps an option to its dotted path in the body, or to `None` if the codec handles it.
    Any other option is set at the top level under its own name, so a new provider field needs no release.
    """
    for name, value in options.items():
        if name not in option_paths:
            fields = {name: value}
        elif (path := option_paths[name]) is not None and value is not None:
            fields = value
            for key in reversed(path.split(".")):
                fields = {key: fields}
        else:
            continue
        body = body | fields if body.keys().isdisjoint(fields) else merge_objects(body, fields)
    return body


def build_breakpoint(cache_setting: bool | str, marker_type: str = "ephemeral") -> JsonDict:
    """Return the cache marker of an explicit breakpoint. `resolve_cache_markers` finalizes its `ttl`."""
    return {"type": marker_type, "ttl": cache_setting}


def find_breakpoint(parts: Sequence[Part]) -> bool | str:
    """Return the `cache` value of the last breakpoint in `parts`, or `False`."""
    for part in reversed(parts):
        if type(part) is Text:
            if part.cache:
                return part.cache
        elif type(part) is File and FILE_BREAKPOINT_KEY in part.native:
            return require_cache_setting(part.native[FILE_BREAKPOINT_KEY]) or False
    return False


EPHEMERAL_MARKER: Final = {"type": "ephemeral"}
# The key in an image's `native` for OpenAI's resolution setting: "low", "high" or "auto".
IMAGE_DETAIL_KEY: Final = "detail"
# The key in a file's `native` for a cache breakpoint after it. Its value is that of `Text.cache`.
FILE_BREAKPOINT_KEY: Final = "cache"
_URL_SAFE_BASE64_TABLE: Final = bytes.maketrans(b"-_", b"+/")


def get_wire_fields(file: File) -> JsonDict:
    """Return `file.native` without the keys that modelport defines, which no protocol accepts."""
    return {
        key: value for key, value in file.native.items() if key not in (IMAGE_DETAIL_KEY, FILE_BREAKPOINT_KEY)
    }


def to_file_url(file: File) -> str:
    """Return the file's URL, or a `data:` URL of its bytes."""
    if isinstance(file.data, str):
        return file.data
    return f"data:{file.media_type};base64,{b2a_base64(file.data, newline=False).decode()}"


def parse_file_url(url: str, media_type: str, name: str | None = None) -> File | None:
    """Parse a `data:` URL or a web URL into a `File`, with `media_type` as the default. `None` if invalid."""
    url_prefix, _, payload = url.partition(",")
    try:
        if url_prefix[:5].lower() != "data:":
            return File(url, media_type, name)
        content_bytes = unquote_to_bytes(payload)
        if url_prefix.lower().endswith(";base64"):
            # Without `strict_mode`, characters outside the alphabet are skipped, which corrupts the file.
            content_bytes = a2b_base64(
                content_bytes.translate(_URL_SAFE_BASE64_TABLE, b" \t\r\n"), strict_mode=True
            )
        declared_type, separator, parameters = url_prefix[5:].partition(";")
        return File(content_bytes, f"{declared_type or media_type}{separator}{parameters}", name)
    except ValueError, InvalidRequest:
        return None


UNSUPPORTED_FILE_RULE: Final = "note-unsupported-file"
_REPLACEMENT_PHRASE: Final = "was replaced with placeholder text"
DROP_ASSISTANT_FILE_CHANGE: Final = Change(
    "drop-assistant-file", "Dropped a file: this protocol does not support files in an assistant message."
)


def report_dropped_file(file: File, reason: str, changes: list[Change]) -> str:
    """Add a `Change` for the dropped file, and return the placeholder text for the model."""
    changes.append(
        Change(UNSUPPORTED_FILE_RULE, f"A {file.media_type} file {_REPLACEMENT_PHRASE}: {reason}.")
    )
    return f"ERROR: Cannot read {file.name or f'a file of type {file.media_type}'}: {reason}. Tell the user."


def describe_unsupported_file(change: Change) -> str:
    """Convert a `change` from `report_dropped_file` to an error message, if no placeholder is sent."""
    return change.detail.replace(_REPLACEMENT_PHRASE, "cannot be sent")


# The `include` entry with which the Responses API returns reasoning that can be replayed.
ENCRYPTED_REASONING_FIELD: Final = "reasoning.encrypted_content"
# Google's documented placeholder signature, for a history that the model did not generate.
SKIP_THOUGHT_SIGNATURE: Final = "skip_thought_signature_validator"
SKIP_SIGNATURE_CHANGE: Final = Change(
    "waive-thought-signature", "Added Gemini's placeholder signature to a tool call that has no signature."
)


_STRICT_SCHEMA_KEYWORDS: Final = frozenset(
    {
        *("$defs", "$ref", "$schema", "definitions", "description", "title"),
        *("type", "enum", "const", "anyOf"),
        *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
        *("pattern", "format", "minLength", "maxLength"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    }
)
_STRICT_STRING_FORMATS: Final = (
    None,
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
)
_MAX_STRICT_SCHEMA_DEPTH: Final = 10


def is_strict_compatible(schema: JsonObject) -> bool:
    """Return whether `schema` is valid in strict mode: closed objects, all required, supported keywords."""
    return schema.get("type") == "object" and "anyOf" not in schema and _is_strict_node(schema, 0)


def _is_strict_node(node: Any, depth: int) -> bool:
    if (
        not isinstance(node, dict)
        or depth > _MAX_STRICT_SCHEMA_DEPTH
        or not node.keys() <= _STRICT_SCHEMA_KEYWORDS
    ):
        return False
    if "$ref" in node:
        return len(node) == 1
    if not ("type" in node or "anyOf" in node) or node.get("format") not in _STRICT_STRING_FORMATS:
        return False
    type_names = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if "object" in type_names and not _is_closed_object(node):
        return False
    child_schemas = [
        *as_object(node.get("properties")).values(),
        *([node.get("items")] if "array" in type_names else ()),
    ]
    same_depth_schemas = [
        *as_object(node.get("$defs")).values(),
        *as_object(node.get("definitions")).values(),
    ]
    same_depth_schemas += node.get("anyOf") or ()
    return all(_is_strict_node(child, depth + 1) for child in child_schemas) and all(
        _is_strict_node(child, depth) for child in same_depth_schemas
    )


def _is_closed_object(node: JsonObject) -> bool:
    properties = node.get("properties")
    if node.get("additionalProperties") is not False or not isinstance(properties, dict):
        return False
    return properties.keys() == set(node.get("required") or ())


# The values of these headers are comma-separated lists, which are merged instead of replaced.
_LIST_VALUED_HEADERS: Final = frozenset({"anthropic-beta"})


def build_request_headers(
    route: Route, request: Request[Any], *header_sources: Mapping[str, str]
) -> dict[str, str]:
    """Merge the default, route, `header_sources` and request headers. Later ones take precedence."""
    headers = {"content-type": "application/json", "user-agent": USER_AGENT}
    if request.session_id or request.parent_session_id:
        headers |= _build_session_headers(route, request)
    headers |= route.headers
    for header_source in (*header_sources, request.headers):
        for raw_name, value in header_source.items():
            if not isinstance(raw_name, str) or not isinstance(value, str):
                raise InvalidRequest(
                    f"The name and value of the header {raw_name!r} must be strings, "
                    f"got {type(raw_name).__name__} and {type(value).__name__}."
                )
            name = raw_name.lower()
            if name in _LIST_VALUED_HEADERS and name in headers:
                value = ",".join(
                    dict.fromkeys(item.strip() for item in f"{headers[name]},{value}".split(","))
                )
            headers[name] = value
    return headers


def _build_session_headers(route: Route, request: Request[Any]) -> dict[str, str]:
    """Return the headers with which a provider routes a conversation to the server that caches it."""
    header_names = (
        ("x-opencode-session",)
        if route.provider.id.startswith("opencode")
        else ("x-session-affinity", "x-session-id")
    )
    session_headers = {
        **dict.fromkeys(header_names, request.session_id),
        "x-parent-session-id": request.parent_session_id,
    }
    return {
        name: quote(value, safe=":/@", errors="replace") for name, value in session_headers.items() if value
    }
