"""A tool that a model may call."""

from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple, Protocol

from attrs import field, frozen

from ..errors import InvalidRequest
from ..jsonvalue import JsonObject, freeze_strings, freeze_value
from ..messages import require_cache_setting
from ..record import Record


def _freeze_schema(schema: JsonObject) -> JsonObject:
    """Freeze `schema`. A non-dict is rejected later, so that the error message includes the tool name."""
    frozen_schema: JsonObject = freeze_value(schema)
    return frozen_schema


def _convert_description(text: str | None) -> str:
    return "" if text is None else text


@frozen(eq=False, repr=False)
class Tool(Record):
    """A tool (function) that a model may call. Its `name` and `description` are sent to the model.

    `schema` is the JSON Schema of the arguments. `execute`, sync or async, receives them as keywords. If it
    is `None` (the default), the caller handles the calls. `subject` names the arguments that permission
    patterns match (default: inferred from the argument names). A call that exceeds `timeout_s` seconds has
    an error result (default: no timeout). With `sequential`, no other call of the step runs concurrently.
    With `strict`, OpenAI's two protocols constrain the arguments to `schema`, if strict mode supports it.
    """

    name: str
    description: str = field(converter=_convert_description)
    schema: JsonObject = field(converter=_freeze_schema)
    execute: Callable[..., Any] | None = None
    subject: tuple[str, ...] = field(default=(), converter=freeze_strings, kw_only=True)
    timeout_s: float | None = field(default=None, kw_only=True)
    sequential: bool = field(default=False, kw_only=True)
    strict: bool = field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        for argument_name in self.subject:
            if not isinstance(argument_name, str):
                raise InvalidRequest(f"`subject` must contain argument names, got {argument_name!r:.50}.")
        timeout_s = self.timeout_s
        if timeout_s is not None and not (type(timeout_s) in (int, float) and 0 < timeout_s < 1e9):
            raise InvalidRequest(f"`timeout_s` of a tool must be seconds > 0 or None, got {timeout_s!r:.50}.")


@frozen(eq=False, repr=False)
class CachedTool(Tool):
    """A tool whose dict has `cache_control`. `cache` is the breakpoint after it, as in `Text.cache`."""

    cache: bool | str = field(default=True, kw_only=True)


def parse_tool_dict(declaration: Mapping[str, Any]) -> Tool:
    """Convert a function tool in the form of Chat Completions, Responses or Anthropic's Messages."""
    function = declaration.get("function", declaration)
    is_function = declaration.get("type") in (None, "function", "custom") and isinstance(function, Mapping)
    if not (is_function and isinstance(function.get("name"), str)) or "format" in function:
        raise InvalidRequest(
            'A dict in `tools` must be {"type": "function", "function": {"name": ..., "parameters": ...}}, '
            f"got the type {declaration.get('type')!r:.50} with the keys {list(declaration)!r:.100}."
        )
    schemas = (function.get(key) for key in ("parameters", "input_schema", "inputSchema"))
    schema = next(filter(None, schemas), {"type": "object", "properties": {}})
    name, description = function["name"], function.get("description") or ""
    is_strict = function.get("strict") is True
    if cache := parse_cache_control(declaration) or parse_cache_control(function):
        return CachedTool(name, description, schema, strict=is_strict, cache=cache)
    return Tool(name, description, schema, strict=is_strict)


def parse_cache_control(fields: Mapping[str, Any]) -> bool | str:
    """Return the `cache_control` of `fields` as a value of `Text.cache`. Raises `InvalidRequest`."""
    if not (marker := fields.get("cache_control")):
        return False
    if not isinstance(marker, Mapping):
        raise InvalidRequest(
            f"`cache_control` must be a dict such as {{'type': 'ephemeral'}}, got {marker!r:.40}."
        )
    return require_cache_setting(marker.get("ttl")) or True


class AbortSignal(Protocol):
    """The interface of `Abort` that a tool uses."""

    aborted: bool

    def subscribe(self, listener: Callable[[], object]) -> None:
        """Call `listener` on abort, or immediately if already aborted."""


class ToolContext(NamedTuple):
    """The value that a tool's parameter of this type receives. That parameter is omitted from the schema.

    Attributes:
        call_id: The id of the tool call.
        abort: An `Abort` that is triggered when the run is aborted or closed, or the tool times out.
    """

    call_id: str
    abort: AbortSignal


DUMMY_TOOL: Final = Tool(
    "_noop",
    "Never call this tool. It does nothing, and is listed only because the API needs at least one tool.",
    {"type": "object", "properties": {"reason": {"type": "string", "description": "Unused."}}},
)
