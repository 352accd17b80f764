"""Conversion of Vertex's streamed arguments, which are values at JSON paths, to JSON text."""

import json
import re
from typing import Any, Final

from ...jsontext import decode_json
from ...jsonvalue import MAX_JSON_DEPTH, JsonObject

type PathSegment = str | int
type JsonPath = tuple[PathSegment, ...]

# Lone surrogates are preserved, so that `CallBlock` can join a pair split across two fragments.
_encode_json: Final = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_PATH_SEGMENT_PATTERN: Final = re.compile(
    r"""\[(\d{1,9})\]|\['((?:[^'\\]|\\.)*+)'\]|\[("(?:[^"\\]|\\.)*+")\]|\.?([^.\[]+)"""
)
_SCALAR_FIELD_NAMES: Final = ("numberValue", "boolValue")


class ArgumentsJsonWriter:
    """Incremental JSON writer. The results of `encode_fragment` and `close_object` form one JSON object."""

    def __init__(self) -> None:
        # Each value's JSON text, in fragments.
        self._leaf_values: list[tuple[JsonPath, list[str]]] = []
        # The keys already written to each open container, outermost first.
        self._open_container_keys: list[set[PathSegment]] = []
        self._current_path: JsonPath = ()
        self._open_string_path: str | None = None
        self._is_in_document_order = True

    def encode_fragment(self, fragment: JsonObject) -> str:
        """Return the JSON text for `fragment`, one `PartialArg`."""
        json_path, string_value = fragment.get("jsonPath"), fragment.get("stringValue")
        if not isinstance(json_path, str):
            raise ValueError(f"An argument's `jsonPath` must be a string, got {type(json_path).__name__}.")
        json_text = ""
        if json_path != self._open_string_path or not isinstance(string_value, str):
            json_text = self._end_string()
            value_text = '"' if isinstance(string_value, str) else _encode_scalar(fragment)
            if value_text is None:
                return json_text
            json_text += self._begin_value(_parse_path(json_path), value_text)
        if not isinstance(string_value, str):
            return json_text
        self._open_string_path = json_path
        json_text += self._write_text(_encode_json(string_value)[1:-1])
        return json_text if fragment.get("willContinue") else json_text + self._end_string()

    def close_object(self) -> str:
        """Return the JSON text that closes the object."""
        text = self._end_string()
        if not self._leaf_values:
            return "{}"
        text += self._close_containers(1)
        # Emitted text cannot be retracted, but a repeated key overrides the earlier one.
        return text + (
            "}" if self._is_in_document_order else "," + _render_tree(_build_tree(self._leaf_values))[1:]
        )

    def _begin_value(self, path: JsonPath, text: str) -> str:
        self._leaf_values.append((path, []))
        prefix = self._encode_path_transition(path) if self._is_in_document_order else ""
        return prefix + self._write_text(text)

    def _write_text(self, text: str) -> str:
        self._leaf_values[-1][1].append(text)
        return text if self._is_in_document_order else ""

    def _end_string(self) -> str:
        if self._open_string_path is None:
            return ""
        self._open_string_path = None
        return self._write_text('"')

    def _encode_path_transition(self, path: JsonPath) -> str:
        """Return the text that closes and opens containers between the previous path and `path`."""
        previous_path, common_depth = self._current_path, 0
        while (
            common_depth < min(len(previous_path), len(path)) - 1
            and previous_path[common_depth] == path[common_depth]
        ):
            common_depth += 1
        key = path[common_depth]
        if previous_path and not _is_in_order(
            key, previous_path[common_depth], self._open_container_keys[common_depth]
        ):
            self._is_in_document_order = False
            return ""
        text = self._close_containers(common_depth + 1) + "," if previous_path else "{"
        if not previous_path:
            self._open_container_keys.append(set())
        self._open_container_keys[common_depth].add(key)
        text += _format_key(key)
        for nested_key in path[common_depth + 1 :]:
            self._open_container_keys.append({nested_key})
            text += ("[" if isinstance(nested_key, int) else "{") + _format_key(nested_key)
        self._current_path = path
        return text

    def _close_containers(self, depth: int) -> str:
        del self._open_container_keys[depth:]
        return "".join(["]" if isinstance(key, int) else "}" for key in reversed(self._current_path[depth:])])


def _encode_scalar(fragment: JsonObject) -> str | None:
    for name in _SCALAR_FIELD_NAMES:
        if fragment.get(name) is not None:
            return _encode_json(fragment[name])
    return "null" if "nullValue" in fragment else None


def _parse_path(json_path: str) -> JsonPath:
    path = tuple(
        [
            _parse_key(*segment_groups)
            for segment_groups in _PATH_SEGMENT_PATTERN.findall(json_path.removeprefix("$"))
        ]
    )
    if not 0 < len(path) <= MAX_JSON_DEPTH or isinstance(path[0], int):
        raise ValueError(
            f"An argument's `jsonPath` must start with a property name and have at most {MAX_JSON_DEPTH} "
            f"segments, got {json_path!r:.80}."
        )
    return path


def _parse_key(
    array_index: str, single_quoted_key: str, double_quoted_key: str, unquoted_key: str
) -> PathSegment:
    if array_index:
        return int(array_index)
    if single_quoted_key:
        double_quoted_key = '"' + single_quoted_key.replace("\\'", "'").replace('"', '\\"') + '"'
    return str(decode_json(double_quoted_key)) if double_quoted_key else unquoted_key


def _is_in_order(key: PathSegment, previous_key: PathSegment, written_keys: set[PathSegment]) -> bool:
    if isinstance(key, int):
        return isinstance(previous_key, int) and key > previous_key
    return isinstance(previous_key, str) and key not in written_keys


def _format_key(key: PathSegment) -> str:
    return "" if isinstance(key, int) else _encode_json(key) + ":"


def _build_tree(leaf_values: list[tuple[JsonPath, list[str]]]) -> dict[PathSegment, Any]:
    """Build nested dicts, with arrays keyed by index and each leaf as its JSON text."""
    root: dict[PathSegment, Any] = {}
    for path, fragments in leaf_values:
        node = root
        for key in path[:-1]:
            if not isinstance(node.get(key), dict):
                node[key] = {}
            node = node[key]
        node[path[-1]] = "".join(fragments)
    return root


def _render_tree(node: dict[PathSegment, Any] | str) -> str:
    if isinstance(node, str):
        return node
    if all(isinstance(key, int) for key in node):
        return "[" + ",".join([_render_tree(node[key]) for key in sorted(node)]) + "]"
    return "{" + ",".join([_format_key(str(key)) + _render_tree(child) for key, child in node.items()]) + "}"
