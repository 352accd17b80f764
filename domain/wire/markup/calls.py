"""The tool call markup of each open-weight model family, as its chat template defines it."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final

from attrs import frozen

from ...jsontext import as_object, as_objects, decode_finite_json
from ...jsonvalue import JsonObject

# The parameter schema of each declared tool, by name.
type ToolSchemas = Mapping[str, JsonObject]


@frozen
class MarkupCall:
    """A parsed call. `arguments` is JSON text, and `id` is set only if the markup contains one."""

    name: str
    arguments: str
    id: str | None = None


@frozen
class CallFormat:
    """Markup from `opener` to `closer`, or to the end of the text if `closer` is empty.

    The body starts with one of `prefixes`, in which `%s` is a tool name. `parse_body` raises `ValueError`
    for a malformed body. `requires_closer` is set if a truncated body could parse.
    """

    opener: str
    closer: str
    prefixes: tuple[str, ...]
    parse_body: Callable[[str, ToolSchemas], list[MarkupCall]]
    requires_closer: bool = False


def _split_elements(text: str, opener: str, closer: str) -> Iterator[str]:
    """Yield the text between each `opener` and `closer`. Raise `ValueError` for text outside of them."""
    *elements, remainder = text.split(closer)
    if remainder.strip():
        raise ValueError(f"Expected {closer!r} after {remainder!r:.40}.")
    for element in elements:
        yield _remove_prefix(element, opener)


def _remove_prefix(text: str, prefix: str) -> str:
    if not (text := text.lstrip()).startswith(prefix):
        raise ValueError(f"Expected the prefix {prefix!r}, got {text!r:.40}.")
    return text[len(prefix) :]


def _build_call(name: object, arguments: object, call_id: str | None = None) -> MarkupCall:
    if isinstance(arguments, str):
        arguments = decode_finite_json(arguments.strip() or "{}")
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("A call's `name` must be a string, and its `arguments` an object.")
    return MarkupCall(name.strip(), json.dumps(arguments, ensure_ascii=False), call_id)


def _collect_json_types(schema: JsonObject, root_schema: JsonObject, depth: int = 0) -> set[str]:
    """Return the JSON types that `schema` declares, including those of unions and local references."""
    type_field = schema.get("type")
    json_types = {
        str(name) for name in (type_field if isinstance(type_field, (list, tuple)) else [type_field]) if name
    }
    if any(isinstance(value, str) for value in (*(schema.get("enum") or ()), schema.get("const"))):
        json_types.add("string")
    branches = [branch for key in ("anyOf", "oneOf", "allOf") for branch in schema.get(key) or ()]
    if isinstance(reference := schema.get("$ref"), str):
        referenced_schema = root_schema
        for segment in reference.split("/")[1:]:
            referenced_schema = as_object(referenced_schema.get(segment))
        branches.append(referenced_schema)
    for branch in branches if depth < 4 else ():
        json_types |= _collect_json_types(as_object(branch), root_schema, depth + 1)
    return json_types


def _parse_argument_value(text: str, schema: JsonObject, parameter_name: str) -> Any:
    """Convert the unquoted `text` to the type that `schema` declares for the parameter `parameter_name`."""
    json_types = _collect_json_types(
        as_object(as_object(schema.get("properties")).get(parameter_name)), schema
    )
    # Some templates render values with Python's `str`.
    literal = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
    if "string" in json_types and not ("null" in json_types and literal == "null"):
        return text
    try:
        return decode_finite_json(literal)
    except ValueError:
        return text


def _parse_json_calls(body: str, _schemas: ToolSchemas) -> list[MarkupCall]:
    parsed_body = decode_finite_json(body)
    return [
        _build_call(entry.get("name"), entry.get("arguments", entry.get("parameters", {})))
        for entry in as_objects(parsed_body if isinstance(parsed_body, list) else [parsed_body])
    ]


def _parse_qwen_function(body: str, schemas: ToolSchemas) -> list[MarkupCall]:
    name, _, parameters = body.partition(">")
    arguments = {}
    for element in _split_elements(parameters, "<parameter=", "</parameter>"):
        key, _, text = element.partition(">")
        text = text.removeprefix("\n").removesuffix("\n")
        arguments[key] = _parse_argument_value(text, schemas.get(name, {}), key)
    return [_build_call(name, arguments)]


def _parse_hermes_or_qwen_calls(body: str, schemas: ToolSchemas) -> list[MarkupCall]:
    if body.lstrip().startswith("{"):
        return _parse_json_calls(body, schemas)
    functions = _split_elements(body, "<function=", "</function>")
    return [call for function in functions for call in _parse_qwen_function(function, schemas)]


def _parse_glm_call(body: str, schemas: ToolSchemas) -> list[MarkupCall]:
    name, separator, pairs = body.partition("<arg_key>")
    name, arguments = name.strip(), {}
    for element in _split_elements(separator + pairs, "<arg_key>", "</arg_value>"):
        key, _, text = element.partition("</arg_key>")
        arguments[key] = _parse_argument_value(
            _remove_prefix(text, "<arg_value>"), schemas.get(name, {}), key
        )
    return [_build_call(name, arguments)]


def _parse_kimi_calls(body: str, _schemas: ToolSchemas) -> list[MarkupCall]:
    calls = []
    for element in _split_elements(body, "<|tool_call_begin|>", "<|tool_call_end|>"):
        call_id, _, arguments = element.partition("<|tool_call_argument_begin|>")
        call_id = call_id.strip()
        calls.append(_build_call(call_id.removeprefix("functions.").rsplit(":", 1)[0], arguments, call_id))
    return calls


def _parse_deepseek_calls(body: str, _schemas: ToolSchemas) -> list[MarkupCall]:
    calls = []
    for element in _split_elements(body, "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"):
        name, _, arguments = element.partition("<｜tool▁sep｜>")
        if name == "function" and "\n```json" in arguments:  # V3 and R1.
            name, _, arguments = arguments.rstrip().removesuffix("```").partition("\n```json")
        calls.append(_build_call(name, arguments))
    return calls


def _parse_dsml_calls(body: str, _schemas: ToolSchemas) -> list[MarkupCall]:
    calls = []
    for element in _split_elements(body, '<｜DSML｜invoke name="', "</｜DSML｜invoke>"):
        name, _, parameters = element.partition('">')
        arguments = {}
        for parameter in _split_elements(parameters, '<｜DSML｜parameter name="', "</｜DSML｜parameter>"):
            attributes, _, text = parameter.partition('">')
            key, _, string_attribute = attributes.partition('" string="')
            arguments[key] = _parse_argument_value(text, {}, key) if string_attribute == "false" else text
        calls.append(_build_call(name, arguments))
    return calls


def _parse_mistral_calls(body: str, schemas: ToolSchemas) -> list[MarkupCall]:
    if body.lstrip().startswith("["):
        return _parse_json_calls(body, schemas)
    name, brace, arguments = body.partition("{")
    return [_build_call(name.partition("[")[0], decode_finite_json(brace + arguments))]


_HERMES_FORMAT: Final = CallFormat(
    "<tool_call>", "</tool_call>", ("{", "<function=%s>"), _parse_hermes_or_qwen_calls
)
_FORMATS_BY_FAMILY: Final[Mapping[str, tuple[CallFormat, ...]]] = {
    "hermes": (_HERMES_FORMAT,),
    # Qwen3-Coder often omits the opening `<tool_call>`.
    "qwen|qwq": (
        _HERMES_FORMAT,
        CallFormat("<function=", "</function>", ("%s>",), _parse_qwen_function, True),
    ),
    "glm": (CallFormat("<tool_call>", "</tool_call>", ("%s<", "%s\n"), _parse_glm_call, True),),
    "kimi": (
        CallFormat(
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
            ("<|tool_call_begin|>",),
            _parse_kimi_calls,
        ),
    ),
    "deepseek": (
        CallFormat(
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁calls▁end｜>",
            ("<｜tool▁call▁begin｜>",),
            _parse_deepseek_calls,
        ),
        *(
            CallFormat(
                f"<｜DSML｜{tag}>", f"</｜DSML｜{tag}>", ('<｜DSML｜invoke name="%s"',), _parse_dsml_calls
            )
            for tag in ("tool_calls", "function_calls")
        ),
    ),
    "(?:mi[sx]|devs|codes|magis|minis|pix)tral": (
        CallFormat("[TOOL_CALLS]", "", ("[", "%s[", "%s{"), _parse_mistral_calls),
    ),
}


def select_call_formats(model_name: str) -> tuple[CallFormat, ...]:
    """Return the formats of every family in the lowercase `model_name`. A distilled model matches two."""
    family_formats = (
        formats for pattern, formats in _FORMATS_BY_FAMILY.items() if re.search(pattern, model_name)
    )
    return tuple(dict.fromkeys(call_format for formats in family_formats for call_format in formats))
