"""Responses API decoding, streaming and non-streaming."""

from collections.abc import Callable, Mapping
from typing import Any, Final, cast

from attrs import define
from msgspec import Struct

from ...events import FinishReason
from ...jsontext import NotObject, as_object, as_objects, as_text, encode_json, is_error_value, make_decoder
from ...jsonvalue import JsonDict, JsonObject
from ..draft import Draft
from ..openai_usage import parse_reported_cost, parse_usage
from ..parser import KEEP_ALIVE_EVENT_TYPES, handle_control_frame, handle_unknown_json
from .items import (
    ARGUMENTS_PART_TYPE,
    OUTPUT_TEXT_PART_TYPE,
    REASONING_TEXT_PART_TYPE,
    REFUSAL_PART_TYPE,
    SUMMARY_PART_TYPE,
    FunctionCallItemParser,
    ItemParser,
    MessageItemParser,
    OpaqueItemParser,
    ReasoningItemParser,
    StreamedItemParser,
    get_part_text,
)


class ResponseObject(Struct, gc=False):
    """A response object: a non-streaming body, or the payload of a stream's first and last events."""

    id: Any = None
    status: Any = None
    output: Any = None
    usage: Any = None
    service_tier: Any = None
    copilot_usage: Any = None
    incomplete_details: Any = None
    error: Any = None
    # Gateways report their errors in these fields.
    message: Any = None
    detail: Any = None


class StreamEvent(Struct, gc=False):
    """Any event of a stream. One struct covers all types, so that a frame is parsed once."""

    type: Any = None
    delta: Any = None
    output_index: Any = None
    item_id: Any = None
    item: Any = None
    part: Any = None
    text: Any = None
    refusal: Any = None
    arguments: Any = None
    annotation: Any = None
    response: ResponseObject | NotObject = None
    copilot_usage: Any = None
    error: Any = None


parse_response: Final = make_decoder(ResponseObject)
parse_event: Final = make_decoder(StreamEvent)


_PARSER_CLASS_BY_ITEM_TYPE: Final = {
    "message": MessageItemParser,
    "reasoning": ReasoningItemParser,
    "function_call": FunctionCallItemParser,
}


@define(eq=False)
class _ItemEntry:
    parser: ItemParser
    item_type: str
    index: int | None
    item_ids: tuple[str, ...]


class OutputItemRegistry:
    """The output items of one response, indexed by id, by output index and by order.

    No single key suffices: Copilot assigns every event a new item id, llama.cpp sends no index, and some
    proxies assign all items the same id or index.
    """

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._entries: list[_ItemEntry] = []
        self._entries_by_id: dict[tuple[str, str], _ItemEntry] = {}
        self._entries_by_index: dict[tuple[str, int | None], _ItemEntry] = {}
        self._latest_entry_by_type: dict[str, _ItemEntry] = {}
        self._pending_call_ids: dict[str, str] = {}

    def begin_item(self, index: int | None, item_fields: JsonObject) -> None:
        """Register an item from its `added` event, unless the event is a duplicate."""
        item_type, item_ids = _get_item_type(item_fields), _get_item_ids(item_fields)
        existing_entry = self._find_entry(item_type, index, item_ids)
        if (
            existing_entry is None
            or existing_entry.parser.is_finished
            or not _is_duplicate(existing_entry, index, item_ids)
        ):
            self._add_entry(item_type, index, item_ids, item_fields)

    def get_streamed_parser(self, item_type: str, index: int | None, item_id: str) -> StreamedItemParser:
        """Return the parser for a delta or a part's end, creating it if the item had no `added` event."""
        item_ids = (item_id,) if item_id else ()
        entry = self._find_entry(item_type, index, item_ids) or self._add_entry(
            item_type, index, item_ids, {}
        )
        return cast(StreamedItemParser, entry.parser)

    def end_item(self, index: int | None, item_fields: JsonObject) -> None:
        """Finish an item from its `done` event."""
        item_type, item_ids = _get_item_type(item_fields), _get_item_ids(item_fields)
        entry = self._find_entry(item_type, index, item_ids)
        if entry is None or (entry.parser.is_finished and not _is_duplicate(entry, index, item_ids)):
            entry = self._add_entry(item_type, index, item_ids, item_fields)
        if not entry.parser.is_finished:
            entry.item_ids = item_ids or entry.item_ids
            entry.parser.read_complete_item(item_fields)

    def reconcile_output(self, output: list[JsonDict]) -> None:
        """Read the content that the events omitted from the final response's `output`."""
        for item_fields, entry in zip(output, self._match_entries(output), strict=True):
            parser = (
                entry
                or self._add_entry(_get_item_type(item_fields), None, _get_item_ids(item_fields), item_fields)
            ).parser
            if parser.is_missing_content():
                parser.read_complete_item(item_fields)

    def _match_entries(self, output: list[JsonDict]) -> list[_ItemEntry | None]:
        """Match each item of `output` to an entry by id, or else by order within its type."""
        entries_by_id = {
            (entry.item_type, item_id): entry
            for entry in reversed(self._entries)
            for item_id in entry.item_ids
        }
        unmatched_entries = dict.fromkeys(self._entries)
        matched_entries: list[_ItemEntry | None] = []
        for item_fields in output:
            candidates = (
                entries_by_id.get((_get_item_type(item_fields), item_id))
                for item_id in _get_item_ids(item_fields)
            )
            matched_entries.append(
                entry := next((candidate for candidate in candidates if candidate in unmatched_entries), None)
            )
            if entry is not None:
                del unmatched_entries[entry]
        unmatched_by_type: dict[str, list[_ItemEntry]] = {}
        for entry in reversed(unmatched_entries):
            unmatched_by_type.setdefault(entry.item_type, []).append(entry)
        for output_index, item_fields in enumerate(output):
            if matched_entries[output_index] is None and (
                entries := unmatched_by_type.get(_get_item_type(item_fields))
            ):
                matched_entries[output_index] = entries.pop()
        return matched_entries

    def _find_entry(self, item_type: str, index: int | None, item_ids: tuple[str, ...]) -> _ItemEntry | None:
        entry_by_index = None if index is None else self._entries_by_index.get((item_type, index))
        for item_id in item_ids:
            entry_by_id = self._entries_by_id.get((item_type, item_id))
            if entry_by_id is not None and (
                entry_by_id.index in (index, None) or not (entry_by_index or entry_by_id.parser.is_finished)
            ):
                return entry_by_id
        if entry_by_index is not None:
            return entry_by_index
        latest_entry = self._latest_entry_by_type.get(item_type)
        if latest_entry is None or latest_entry.parser.is_finished or None not in (index, latest_entry.index):
            return None
        return latest_entry

    def _add_entry(
        self, item_type: str, index: int | None, item_ids: tuple[str, ...], item_fields: JsonObject
    ) -> _ItemEntry:
        parser_class = _PARSER_CLASS_BY_ITEM_TYPE.get(item_type)
        parser = (
            parser_class(self._draft, item_fields)
            if parser_class
            else OpaqueItemParser(self._draft, item_fields, self._pending_call_ids)
        )
        entry = self._latest_entry_by_type[item_type] = self._entries_by_index[item_type, index] = _ItemEntry(
            parser, item_type, index, item_ids
        )
        self._entries.append(entry)
        for item_id in item_ids:
            self._entries_by_id[item_type, item_id] = entry
        return entry


def _get_item_type(item_fields: JsonObject) -> str:
    return as_text(item_fields.get("type")) or "message"


def _get_item_ids(item_fields: JsonObject) -> tuple[str, ...]:
    return tuple([item_id for key in ("call_id", "id") if (item_id := as_text(item_fields.get(key)))])


def _is_duplicate(entry: _ItemEntry, index: int | None, item_ids: tuple[str, ...]) -> bool:
    return entry.index == index and entry.item_ids == item_ids and (bool(item_ids) or index is not None)


# The item type that contains each part type.
_ITEM_TYPE_BY_PART_TYPE: Final = {
    OUTPUT_TEXT_PART_TYPE: "message",
    REFUSAL_PART_TYPE: "message",
    SUMMARY_PART_TYPE: "reasoning",
    REASONING_TEXT_PART_TYPE: "reasoning",
    ARGUMENTS_PART_TYPE: "function_call",
}
_PART_TYPE_BY_EVENT_PREFIX: Final = {
    "response.output_text": OUTPUT_TEXT_PART_TYPE,
    "response.refusal": REFUSAL_PART_TYPE,
    "response.reasoning_summary_text": SUMMARY_PART_TYPE,
    "response.reasoning_text": REASONING_TEXT_PART_TYPE,
    "response.reasoning": REASONING_TEXT_PART_TYPE,
    "response.function_call_arguments": ARGUMENTS_PART_TYPE,
}
_PART_TYPE_BY_DELTA_EVENT: Final = {
    f"{prefix}.delta": part_type for prefix, part_type in _PART_TYPE_BY_EVENT_PREFIX.items()
} | {"response.content_part.delta": OUTPUT_TEXT_PART_TYPE}
_PART_TYPE_BY_DONE_EVENT: Final = {
    f"{prefix}.done": part_type for prefix, part_type in _PART_TYPE_BY_EVENT_PREFIX.items()
}
_FINISH_REASON_BY_INCOMPLETE_REASON: Final[Mapping[str, FinishReason]] = {
    "max_output_tokens": "length",
    "max_tokens": "length",
    "length": "length",
    "content_filter": "content-filter",
}
_FAILURE_STATUSES: Final = ("failed", "cancelled")
_UNFINISHED_STATUSES: Final = (*_FAILURE_STATUSES, "queued", "in_progress")
_NO_EVENT_TYPE = sentinel("_NO_EVENT_TYPE")


class ResponsesDecoder:
    """Decoder for every Responses dialect. `ItemParser` describes how repeated content is merged."""

    __slots__ = (
        "_append_text",
        "_draft",
        "_is_protocol_recognized",
        "_item_registry",
        "_last_event_type",
        "_last_index",
        "_last_item_id",
    )

    _append_text: Callable[[str], None]

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._item_registry = OutputItemRegistry(draft)
        self._is_protocol_recognized = False
        # The destination of the last delta, cached because the next one nearly always shares it.
        self._last_event_type: object = _NO_EVENT_TYPE
        self._last_index: object = None
        self._last_item_id: object = None

    def frame(self, name: bytes, data: bytes) -> None:
        """Decode one stream event from its `name` and JSON `data`."""
        try:
            event = parse_event(data)
        except ValueError:
            if handle_control_frame(
                self._draft,
                name,
                data,
                known_types=_KNOWN_EVENT_TYPES,
                is_recognized=self._is_protocol_recognized,
            ):
                return
            raise
        if (
            event.type == self._last_event_type
            and event.item_id == self._last_item_id
            and event.output_index == self._last_index
            and type(event.delta) is str
        ):
            self._append_text(event.delta)
        else:
            self._last_event_type = _NO_EVENT_TYPE
            self._dispatch_event(as_text(event.type) or name.decode("utf-8", "replace"), event, data)

    def whole(self, body: bytes) -> None:
        """Decode `body`, a non-streaming response."""
        response = parse_response(body)
        if isinstance(response.output, list) or response.status in _UNFINISHED_STATUSES:
            self._finalize_response(response, as_text(response.status), response.copilot_usage)
        elif response.error or response.message or response.detail:
            self._draft.failure = body
        else:
            raise ValueError("The body has no `output`, so it is not from the Responses API.")

    def _dispatch_event(self, event_type: str, event: StreamEvent, data: bytes) -> None:
        if (part_type := _PART_TYPE_BY_DELTA_EVENT.get(event_type)) is not None:
            self._read_delta(part_type, event)
        elif (part_type := _PART_TYPE_BY_DONE_EVENT.get(event_type)) is not None:
            full_text = as_text(event.text) or as_text(event.refusal) or as_text(event.arguments)
            self._get_item_parser(part_type, event).end_part(part_type, full_text)
        elif (handler := _EVENT_HANDLERS.get(event_type)) is not None:
            handler(self, event_type, event)
        elif event_type in ("error", "response.error"):
            self._draft.failure = data
        elif event_type in ("", "message"):
            handle_unknown_json(self._draft, b"", data)
            return
        else:
            self._draft.keep_alive_count += event_type.removeprefix("response.") in KEEP_ALIVE_EVENT_TYPES
            return
        self._is_protocol_recognized = True

    def _get_item_parser(self, part_type: str, event: StreamEvent) -> StreamedItemParser:
        return self._item_registry.get_streamed_parser(
            _ITEM_TYPE_BY_PART_TYPE[part_type], _get_output_index(event), as_text(event.item_id)
        )

    def _read_delta(self, part_type: str, event: StreamEvent) -> None:
        if not event.delta:
            return
        if not isinstance(event.delta, str):
            raise ValueError(f"An event's `delta` must be a string, got {type(event.delta).__name__}.")
        self._append_text = self._get_item_parser(part_type, event).get_block(part_type).add
        self._append_text(event.delta)
        if event.type:
            self._last_event_type, self._last_index, self._last_item_id = (
                event.type,
                event.output_index,
                event.item_id,
            )

    def _on_progress(self, event_type: str, event: StreamEvent) -> None:
        self._draft.keep_alive_count += event_type != "response.created"
        if isinstance(event.response, ResponseObject):
            self._draft.response_id = as_text(event.response.id) or self._draft.response_id

    def _on_item_added(self, _event_type: str, event: StreamEvent) -> None:
        if item := as_object(event.item):
            self._item_registry.begin_item(_get_output_index(event), item)

    def _on_item_done(self, _event_type: str, event: StreamEvent) -> None:
        if item := as_object(event.item):
            self._item_registry.end_item(_get_output_index(event), item)

    def _on_part_done(self, _event_type: str, event: StreamEvent) -> None:
        part = as_object(event.part)
        if (part_type := as_text(part.get("type"))) in _ITEM_TYPE_BY_PART_TYPE:
            self._get_item_parser(part_type, event).end_part(part_type, get_part_text(part))

    def _on_annotation(self, _event_type: str, event: StreamEvent) -> None:
        if isinstance(event.annotation, dict) and isinstance(
            parser := self._get_item_parser(OUTPUT_TEXT_PART_TYPE, event), MessageItemParser
        ):
            parser.add_annotation(event.annotation)

    def _on_final_event(self, event_type: str, event: StreamEvent) -> None:
        response = event.response if isinstance(event.response, ResponseObject) else ResponseObject()
        response.error = response.error or event.error
        status = as_text(response.status)
        if event_type in ("response.failed", "response.cancelled", "response.incomplete"):
            status = event_type.removeprefix("response.")
        elif status != "incomplete" and status not in _FAILURE_STATUSES:
            status = "completed"
        self._finalize_response(response, status, event.copilot_usage or response.copilot_usage)

    def _finalize_response(self, response: ResponseObject, status: str, copilot_usage: Any) -> None:
        draft = self._draft
        draft.response_id = as_text(response.id) or draft.response_id
        if usage := as_object(response.usage):
            draft.usage = parse_usage(usage, response.service_tier, as_objects(response.output))
        draft.cost = parse_reported_cost(usage, copilot_usage)
        if status in _UNFINISHED_STATUSES or is_error_value(response.error):
            error = (
                response.error
                if is_error_value(response.error)
                else {"message": f"The response is {status}."}
            )
            draft.failure = encode_json({"error": error})
            return
        output = as_objects(response.output)
        is_truncated = status == "incomplete"
        # The last item is the truncated one, regardless of its own `status`.
        if is_truncated and output and output[-1].get("type") == "function_call":
            output[-1]["status"] = "incomplete"
        self._item_registry.reconcile_output(output)
        reason = as_text(as_object(response.incomplete_details).get("reason"))
        draft.finish = _FINISH_REASON_BY_INCOMPLETE_REASON.get(reason, "other") if is_truncated else "stop"
        # llama.cpp reports `completed` even when the output limit truncated the reply.
        if draft.finish == "stop" and draft.usage is not None and draft.usage.output == draft.output_limit:
            draft.finish = "length"
        draft.ended = True


def _get_output_index(event: StreamEvent) -> int | None:
    return event.output_index if isinstance(event.output_index, int) else None


_EVENT_HANDLERS: Final[Mapping[str, Callable[[ResponsesDecoder, str, StreamEvent], None]]] = {
    "response.created": ResponsesDecoder._on_progress,
    "response.queued": ResponsesDecoder._on_progress,
    "response.in_progress": ResponsesDecoder._on_progress,
    "response.output_item.added": ResponsesDecoder._on_item_added,
    "response.output_item.done": ResponsesDecoder._on_item_done,
    "response.content_part.done": ResponsesDecoder._on_part_done,
    "response.reasoning_summary_part.done": ResponsesDecoder._on_part_done,
    "response.output_text.annotation.added": ResponsesDecoder._on_annotation,
    "response.completed": ResponsesDecoder._on_final_event,
    "response.done": ResponsesDecoder._on_final_event,
    "response.incomplete": ResponsesDecoder._on_final_event,
    "response.failed": ResponsesDecoder._on_final_event,
    "response.cancelled": ResponsesDecoder._on_final_event,
}
_KNOWN_EVENT_TYPES: Final = frozenset(
    {*_PART_TYPE_BY_DELTA_EVENT, *_PART_TYPE_BY_DONE_EVENT, *_EVENT_HANDLERS}
)
