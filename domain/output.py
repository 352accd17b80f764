"""Structured output: its specification, its parsing, and the relay of the output tool as text."""

import re
from collections.abc import Callable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate
from typing import Any, Final

from attrs import evolve, frozen
from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from .errors import InvalidRequest
from .events import (
    Event,
    StepFinish,
    TextDelta,
    TextEnd,
    TextStart,
    ToolInputDelta,
    ToolInputEnd,
    ToolInputStart,
)
from .jsontext import decode_finite_json, decode_json, encode_json, repair_json_surrogates
from .jsonvalue import JsonDict, JsonObject, freeze_value, thaw
from .messages import INVALID_TOOL_NAME, Text, ToolCall, UserMessage, user
from .reply import Reply
from .tools.coercion import coerce_value
from .tools.json_schema import find_schema_error, iter_references, iter_subschemas
from .tools.results import format_exception
from .tools.tool import Tool
from .tools.type_schema import SchemaGenerator, ValueBuilder

OUTPUT_TOOL_NAME: Final = "structured_output"
OUTPUT_INSTRUCTION: Final = (
    f"Give your final answer by calling the {OUTPUT_TOOL_NAME} tool once, not as text."
)
WRAPPER_PROPERTY_NAME: Final = "value"
_COMBINATOR_KEYWORDS: Final = ("anyOf", "oneOf", "allOf")
_MAX_UNION_PROPERTIES: Final = 16
_MAX_OPTIONAL_PROPERTIES: Final = 24
_ROOT_ONLY_KEYWORDS: Final = ("$schema", "$id", "$defs", "definitions")


@frozen(eq=False)
class OutputSpec:
    """A structured output format. `schema` has an object at its root, with only `value` if `is_wrapped`."""

    schema: JsonObject
    build: ValueBuilder
    is_wrapped: bool

    @property
    def tool(self) -> Tool:
        """The tool that returns the output if the protocol has no native structured output."""
        return Tool(OUTPUT_TOOL_NAME, "Give the final answer.", self.schema)

    @property
    def instruction(self) -> str:
        """The prompt for a model that supports neither structured output nor tools."""
        return f"Answer with only JSON, in the form of this JSON Schema:\n{encode_json(self.schema).decode()}"

    @property
    def is_closed(self) -> bool:
        """Whether the schema declares every property and is not recursive.

        Constrained decoding rejects any other schema, or can only produce an empty object.
        """
        nodes = [node for _, node in iter_subschemas(self.schema) if isinstance(node, dict)]
        return not any(map(_is_open_schema, nodes)) and not _is_recursive(self.schema)

    @property
    def exceeds_property_limits(self) -> bool:
        """Whether the schema has more than 16 union properties, or more than 24 optional ones."""
        union_count = optional_count = 0
        for _, node in iter_subschemas(self.schema):
            if isinstance(node, dict) and (properties := node.get("properties")):
                optional_count += len(properties.keys() - set(node.get("required", ())))
                union_count += sum(map(_is_union, properties.values()))
        return union_count > _MAX_UNION_PROPERTIES or optional_count > _MAX_OPTIONAL_PROPERTIES


def _is_union(node: Any) -> bool:
    return isinstance(node, dict) and (
        "anyOf" in node or "oneOf" in node or isinstance(node.get("type"), list | tuple)
    )


def build_output_spec(output: Any) -> OutputSpec:
    """Build the spec of a type or JSON Schema. Raises `InvalidRequest` if `output` is neither."""
    schema, build = (
        (decode_json(encode_json(dict(output))), thaw)
        if isinstance(output, Mapping)
        else _generate_type_schema(output)
    )
    if error_message := find_schema_error(freeze_value(schema)):
        raise InvalidRequest(f"`output` is not valid JSON Schema: {error_message}.")
    if schema and not any(
        key in schema for key in ("type", "properties", "enum", "const", "$ref", *_COMBINATOR_KEYWORDS)
    ):
        raise InvalidRequest("`output` dict is not a JSON Schema. Add a `type` key, or pass a class.")
    is_object = schema.get("type", "object" if "properties" in schema else None) == "object"
    if is_object and not any(key in schema for key in _COMBINATOR_KEYWORDS):
        return OutputSpec(freeze_value({"type": "object", **schema}), build, is_wrapped=False)
    return OutputSpec(freeze_value(_wrap_schema(schema)), build, is_wrapped=True)


def _generate_type_schema(output: Any) -> tuple[JsonDict, ValueBuilder]:
    generator = SchemaGenerator()
    try:
        type_schema = generator.generate_schema(output)
    except Exception as error:  # Evaluating an annotation executes the caller's code.
        raise InvalidRequest(
            f"`output` cannot be used: {error}. Pass an attrs class, a dataclass, a pydantic model, "
            "another JSON-serializable type, or a JSON Schema dict."
        ) from error
    return generator.build_document(type_schema), type_schema.build


def _wrap_schema(schema: JsonDict) -> JsonDict:
    for node in iter_references(schema):
        target = node["$ref"]
        if target == "#" or (target.startswith("#/") and target.split("/")[1] not in _ROOT_ONLY_KEYWORDS):
            node["$ref"] = f"#/properties/{WRAPPER_PROPERTY_NAME}{target[1:]}"
    value_schema = {key: value for key, value in schema.items() if key not in _ROOT_ONLY_KEYWORDS}
    wrapper_schema = {
        "type": "object",
        "properties": {WRAPPER_PROPERTY_NAME: value_schema},
        "required": [WRAPPER_PROPERTY_NAME],
    }
    return {
        **wrapper_schema,
        "additionalProperties": False,
        **{key: schema[key] for key in _ROOT_ONLY_KEYWORDS if key in schema},
    }


def _is_open_schema(node: JsonObject) -> bool:
    json_types = node.get("type", ())
    if not json_types and not any(
        key in node for key in ("enum", "const", "$ref", "properties", *_COMBINATOR_KEYWORDS)
    ):
        return True
    additional_properties = node.get("additionalProperties")
    has_no_declared_properties = (
        "object" in json_types and not node.get("properties") and additional_properties is not False
    )
    return (
        has_no_declared_properties
        or additional_properties not in (None, False)
        or "patternProperties" in node
    )


def _is_recursive(schema: JsonObject) -> bool:
    """Return whether the graph from each `$ref` target to the `$ref` targets inside it has a cycle."""
    references = [(path, node["$ref"]) for path, node in iter_subschemas(schema) if _has_reference(node)]
    graph: dict[str, set[str]] = {target: set() for _, target in references}
    for path, target in references:
        for ancestor in accumulate(path.split("/"), "{}/{}".format):
            if ancestor in graph:
                graph[ancestor].add(target)
    try:
        TopologicalSorter(graph).prepare()
    except CycleError:
        return True
    return False


def _has_reference(node: Any) -> bool:
    return isinstance(node, dict) and "$ref" in node


# The prefix of a correction message, which distinguishes it from a user's message.
CORRECTION_MESSAGE_PREFIX: Final = "That answer cannot be used: "

_CODE_FENCE: Final = "```"
_FENCE_LANGUAGE_PATTERN: Final = re.compile(r"^json[c5]?", re.IGNORECASE)
_MAX_ERROR_CHARS: Final = 2000


def parse_output(
    text: str, spec: OutputSpec, validate_value: Callable[[Any], str | None]
) -> Result[Any, str]:
    """Return the value in `text`, or an error message. `validate_value` checks against `spec.schema`."""
    error_message = None
    for document in iter_json_documents(
        text.rpartition("</think>")[2] if text.lstrip().startswith("<think>") else text
    ):
        parse_result = _build_output_value(
            _add_wrapper_object(document) if spec.is_wrapped else document, spec, validate_value
        )
        if is_successful(parse_result):
            return parse_result
        error_message = error_message or parse_result.failure()
    return Failure(error_message or "it is not valid JSON")


def build_correction_message(error_message: str, spec: OutputSpec, tool_name: str | None) -> UserMessage:
    """Return a correction request. Without `tool_name` it repeats the schema, which some servers drop."""
    instruction = (
        f"Call the {tool_name} tool, with arguments that fit its schema." if tool_name else spec.instruction
    )
    return user(f"{CORRECTION_MESSAGE_PREFIX}{error_message}\n{instruction}")


def _build_output_value(
    value: Any, spec: OutputSpec, validate_value: Callable[[Any], str | None]
) -> Result[Any, str]:
    if validate_value(value) and (error_message := validate_value(value := coerce_value(value, spec.schema))):
        return Failure(error_message)
    try:
        return Success(spec.build(value[WRAPPER_PROPERTY_NAME] if spec.is_wrapped else value))
    except Exception as error:  # The class's validators may raise any exception.
        return Failure(format_exception(error)[:_MAX_ERROR_CHARS])


def _add_wrapper_object(document: Any) -> Any:
    """Add the wrapper object, which a model that responds in text often omits."""
    is_wrapper = isinstance(document, dict) and document.keys() == {WRAPPER_PROPERTY_NAME}
    return document if is_wrapper else {WRAPPER_PROPERTY_NAME: document}


def iter_json_documents(text: str) -> Iterator[Any]:
    """Yield `text` parsed as JSON, or else each JSON document embedded in it, last first."""
    parsed_values = _parse_optional_json(text)
    if parsed_values:
        yield from parsed_values
        return
    for code_block in reversed(text.split(_CODE_FENCE)[1::2]):
        yield from _parse_optional_json(code_block) or _parse_optional_json(
            _FENCE_LANGUAGE_PATTERN.sub("", code_block)
        )
    start_indexes = [index for index in (text.find("{"), text.find("[")) if index >= 0]
    if start_indexes:
        start = min(start_indexes)
        yield from _parse_optional_json(text[start : text.rfind("}" if text[start] == "{" else "]") + 1])


def _parse_optional_json(text: str) -> list[Any]:
    try:
        return [repair_json_surrogates(freeze_value(decode_finite_json(text.strip().removeprefix("\ufeff"))))]
    except ValueError, InvalidRequest:
        return []


class OutputToolConverter:
    """Converts output tool calls to text for one step, hiding them from the caller and the history."""

    def __init__(self, is_output_tool: Callable[[str], bool], block_id_suffix: str) -> None:
        self._block_id_suffix = block_id_suffix
        self._is_output_tool = is_output_tool
        self._fragments: dict[str, list[str]] = {}
        self._has_other_calls = False
        # The JSON of each call of the output tool, in order.
        self.output_texts: list[str] = []

    def convert_events(self, events: list[Event]) -> list[Event]:
        """Return `events` with the output tool's events converted to text events."""
        return [*self._convert_event(event) for event in events]

    def convert_reply(self, reply: Reply[Any]) -> Reply[Any]:
        """Return `reply` with each output tool call converted to text."""
        if not self._fragments:
            return reply
        parts = [
            Text("".join(self._fragments[part.id]))
            if isinstance(part, ToolCall) and part.id in self._fragments
            else part
            for part in reply.message.parts
        ]
        message = evolve(reply.message, parts=parts)
        is_complete = reply.finish == "tool-calls" and not message.tool_calls
        return evolve(reply, message=message, finish="stop" if is_complete else reply.finish)

    def _convert_event(self, event: Event) -> list[Event]:
        match event:
            case ToolInputStart() if self._is_output_tool(event.name):
                self._fragments[event.id] = []
                return [TextStart(event.id + self._block_id_suffix)]
            case ToolInputDelta() if event.id in self._fragments:
                self._fragments[event.id].append(event.text)
                return [TextDelta(event.id + self._block_id_suffix, event.text)]
            case ToolInputEnd() if event.id in self._fragments:
                return []  # The text ends at the `ToolCall`, which shows whether empty arguments are valid.
            case ToolCall() if event.id in self._fragments:
                is_invalid = event.name == INVALID_TOOL_NAME
                self.output_texts.append("" if is_invalid else encode_json(event.input).decode())
                text_id, fragments = event.id + self._block_id_suffix, self._fragments[event.id]
                if is_invalid or fragments:
                    return [TextEnd(text_id)]
                fragments.append(self.output_texts[-1])  # An empty object may arrive with no delta.
                return [TextDelta(text_id, fragments[0]), TextEnd(text_id)]
            case ToolCall() if not event.provider_executed:
                self._has_other_calls = True
            case StepFinish(reason="tool-calls") if not self._has_other_calls:
                return [evolve(event, reason="stop")]
        return [event]
