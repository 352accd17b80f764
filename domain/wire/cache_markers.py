"""Prompt cache markers in an encoded body: the provider's limits, and the comparison of two prefixes."""

from collections.abc import Iterator
from typing import Any, Final, Literal

from attrs import frozen

from ..changes import Change
from ..errors import InvalidRequest
from ..http import HttpRequest
from ..jsontext import as_list, as_object, decode_json, encode_json
from ..jsonvalue import JsonDict
from ..messages import CacheSetting

MAX_MARKER_COUNT: Final = 4
_MARKER_KEYS: Final = ("cache_control", "copilot_cache_control", "cachePoint")
_MARKER_LIMIT_CHANGE: Final = Change(
    "cache-breakpoint", f"Dropped the earliest cache breakpoints: the provider accepts {MAX_MARKER_COUNT}."
)
_TTL_INCREASED_CHANGE: Final = Change(
    "cache-ttl", "A cache TTL changed from 5m to 1h, because 1h must not follow 5m."
)
_TTL_REDUCED_CHANGE: Final = Change(
    "cache-ttl", "A cache TTL changed from 1h to 5m, the only TTL of this model."
)

type Section = Literal["tools", "system", "messages"]


def _split_sections(body: JsonDict) -> dict[Section, list[Any]]:
    """Return the items of a body of any built-in protocol, in the order in which they are cached."""
    turns = as_list(body.get("messages") or body.get("input") or body.get("contents"))
    system_turn_count = next(
        (
            index
            for index, turn in enumerate(turns)
            if as_object(turn).get("role") not in ("system", "developer")
        ),
        len(turns),
    )
    tools = as_list(body.get("tools") or as_object(body.get("toolConfig")).get("tools"))
    system = body.get("system") or as_object(body.get("systemInstruction")).get("parts")
    instructions = [body["instructions"]] if body.get("instructions") else []
    return {
        "tools": [*(as_list(as_object(tool).get("functionDeclarations")) or [tool]) for tool in tools],
        "system": [*instructions, *as_list(system), *turns[:system_turn_count]],
        "messages": turns[system_turn_count:],
    }


def _iter_markers(items: list[Any]) -> Iterator[tuple[JsonDict, str]]:
    """Yield the object and the key of each marker. Tool arguments and schemas are not searched."""
    for item in items:
        if isinstance(item, dict):
            yield from _iter_markers([*as_list(item.get("content")), *as_list(item.get("tool_calls"))])
            yield from ((item, key) for key in _MARKER_KEYS if isinstance(item.get(key), dict))


def _remove_empty_blocks(body: JsonDict) -> None:
    """Remove the empty blocks that remain after Bedrock's markers, which are separate blocks, are deleted."""
    turns = _split_sections(body)["messages"]
    tools = as_object(body.get("toolConfig")).get("tools")
    for blocks in (tools, body.get("system"), *(as_object(turn).get("content") for turn in turns)):
        if isinstance(blocks, list):
            blocks[:] = [block for block in blocks if block != {}]


def resolve_cache_markers(
    body_json: bytes, cache_setting: CacheSetting, supports_long_ttl: bool, changes: list[Change]
) -> bytes:
    """Apply the marker limit, the request's `cache_setting` and the TTL order to `body_json`.

    A marker with a `ttl` is an explicit breakpoint, and takes precedence over automatic markers. A `ttl` of
    `True` is replaced with the TTL of `cache_setting`.
    """
    body = decode_json(body_json)
    marker_locations = list(_iter_markers([*items for items in _split_sections(body).values()]))
    if isinstance(body.get("cache_control"), dict):
        marker_locations.append((body, "cache_control"))
    if (excess_count := len(marker_locations) - MAX_MARKER_COUNT) > 0:
        for marked_object, key in sorted(
            marker_locations, key=lambda location: "ttl" in location[0][location[1]]
        )[:excess_count]:
            if "ttl" in marked_object.pop(key):
                changes.append(_MARKER_LIMIT_CHANGE)
        _remove_empty_blocks(body)
    _assign_ttls(
        [marked_object[key] for marked_object, key in marker_locations if key in marked_object],
        cache_setting,
        supports_long_ttl,
        changes,
    )
    return encode_json(body, changes)


def _assign_ttls(
    markers: list[JsonDict], cache_setting: CacheSetting, supports_long_ttl: bool, changes: list[Change]
) -> None:
    last_long_ttl_index = max(
        (index for index, marker in enumerate(markers) if marker.get("ttl") == "1h"), default=-1
    )
    is_long_ttl = cache_setting == "1h"
    for index, marker in enumerate(markers):
        ttl = marker.pop("ttl", None)
        if ttl == "5m" and index > last_long_ttl_index:
            is_long_ttl = False
            if supports_long_ttl:
                marker["ttl"] = ttl
        elif not (is_long_ttl or index <= last_long_ttl_index):
            continue
        elif not supports_long_ttl:
            changes.append(_TTL_REDUCED_CHANGE)
        else:
            marker["ttl"] = "1h"
            if ttl == "5m":
                changes.append(_TTL_INCREASED_CHANGE)


@frozen
class CacheBreak:
    """The first item of a prompt that changed.

    `section` is `tools`, `system` or `messages`, and `index` is the item's index in that part of the body.
    `previous` and `current` are the item's JSON in each request, or `None` if that request lacks it.
    """

    section: Section
    index: int
    previous: str | None
    current: str | None


def find_cache_break(previous: HttpRequest, current: HttpRequest) -> CacheBreak | None:
    """Compare the prompts of `previous` and `current`, two requests from `llm.prepare`.

    Return the first tool, system entry or message that changed, or `None` if `current` extends `previous`.
    Cache markers are ignored. Raises `InvalidRequest` if an argument is not a prepared request.
    """
    previous_sections, current_sections = _parse_prompt(previous), _parse_prompt(current)
    for section, previous_items in previous_sections.items():
        current_items = current_sections[section]
        item_count = (
            len(previous_items) if section == "messages" else max(len(previous_items), len(current_items))
        )
        for index in range(item_count):
            previous_json, current_json = (
                _format_item(previous_items, index),
                _format_item(current_items, index),
            )
            is_last_message = section == "messages" and index == item_count - 1
            if previous_json != current_json and not (
                is_last_message
                and current_json
                and _is_turn_extension(previous_items[index], current_items[index])
            ):
                return CacheBreak(section, index, previous_json, current_json)
    return None


def _parse_prompt(request: HttpRequest) -> dict[Section, list[Any]]:
    if not isinstance(request, HttpRequest):
        raise InvalidRequest(
            "`previous` and `current` must be results of unwrap(llm.prepare(...)), "
            f"got {type(request).__name__}."
        )
    body = decode_json(request.body)
    items = [*items for items in _split_sections(body).values()]
    for marked_object, key in list(_iter_markers(items)):
        del marked_object[key]
    _remove_empty_blocks(body)
    for item in items:
        # Adding a marker converts Chat content from a string to a list.
        if isinstance(item, dict) and isinstance(item.get("content"), str):
            item["content"] = [{"type": "text", "text": item["content"]}]
    return _split_sections(body)


def _format_item(items: list[Any], index: int) -> str | None:
    return encode_json(items[index]).decode() if index < len(items) else None


def _is_turn_extension(previous_turn: JsonDict, current_turn: JsonDict) -> bool:
    """Return whether `current_turn` only appends blocks to `previous_turn`, as merged user messages do."""
    key = "parts" if "parts" in previous_turn else "content"
    blocks = as_list(previous_turn.get(key))
    return bool(blocks) and encode_json(previous_turn) == encode_json(
        {**current_turn, key: as_list(current_turn.get(key))[: len(blocks)]}
    )
