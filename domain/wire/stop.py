"""Client-side stop sequences, for a protocol or a model that does not support them."""

from collections.abc import Sequence

from attrs import evolve

from ..events import Event, ReasoningStart, TextDelta, TextEnd, TextStart, ToolInputStart
from ..jsontext import as_count, as_objects
from ..messages import AssistantMessage, Text


def find_stop_index(text: str, stop_sequences: Sequence[str]) -> int | None:
    """Return the start index of the sequence that ends first in `text`, or `None`."""
    spans = [
        (start_index + len(sequence), start_index)
        for sequence in stop_sequences
        if (start_index := text.find(sequence)) >= 0
    ]
    return min(spans)[1] if spans else None


def _find_partial_stop_index(text: str, stop_sequences: Sequence[str]) -> int:
    """Return the start index of the longest suffix of `text` that a later delta could complete."""
    for start_index in range(max(0, len(text) - max(map(len, stop_sequences)) + 1), len(text)):
        if any(sequence.startswith(text[start_index:]) for sequence in stop_sequences):
            return start_index
    return len(text)


def _truncate_text(part: Text, end_index: int) -> Text:
    """Return `part` up to `end_index`, without the annotations that end after it."""
    native_fields = dict(part.native)
    if annotations := [
        annotation
        for annotation in as_objects(native_fields.pop("annotations", None))
        if as_count(annotation.get("end_index", annotation.get("index"))) <= end_index
    ]:
        native_fields["annotations"] = annotations
    return Text(part.text[:end_index], native_fields)


class StopFilter:
    """Truncates one response's events at the first stop sequence, which may span several deltas."""

    def __init__(self, stop_sequences: Sequence[str]) -> None:
        self._stop_sequences = stop_sequences
        self._buffered_text_by_id: dict[str, str] = {}
        self._started_block_ids: set[str] = set()
        self.is_stopped = False

    def filter_events(self, events: list[Event]) -> list[Event]:
        """Return `events` without the stop sequence, the text after it, and blocks that start after it."""
        output_events: list[Event] = []
        for event in events:
            if self.is_stopped:
                if getattr(event, "id", None) in self._started_block_ids and not isinstance(event, TextDelta):
                    output_events.append(event)
            elif isinstance(event, TextDelta):
                if text := self._filter_delta_text(event):
                    output_events.append(TextDelta(event.id, text))
            else:
                if isinstance(event, (TextStart, ReasoningStart, ToolInputStart)):
                    self._started_block_ids.add(event.id)
                elif isinstance(event, TextEnd) and (text := self._buffered_text_by_id.pop(event.id, "")):
                    output_events.append(TextDelta(event.id, text))
                output_events.append(event)
        return output_events

    def truncate_message(self, message: AssistantMessage) -> AssistantMessage:
        """Return `message` up to its first stop sequence."""
        for index, part in enumerate(message.parts):
            if (
                isinstance(part, Text)
                and (end_index := find_stop_index(part.text, self._stop_sequences)) is not None
            ):
                last_parts = [_truncate_text(part, end_index)] if end_index else []
                return evolve(message, parts=[*message.parts[:index], *last_parts])
        return message

    def _filter_delta_text(self, delta: TextDelta) -> str:
        text = self._buffered_text_by_id.pop(delta.id, "") + delta.text
        end_index = find_stop_index(text, self._stop_sequences)
        if end_index is None:
            end_index = _find_partial_stop_index(text, self._stop_sequences)
            self._buffered_text_by_id[delta.id] = text[end_index:]
        else:
            self.is_stopped = True
        return text[:end_index]
