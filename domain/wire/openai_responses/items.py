"""Parsers of the output items of a response: messages, reasoning and tool calls."""

from binascii import a2b_base64
from typing import Final

from ...jsontext import (
    as_json_text,
    as_objects,
    as_text,
    decode_json,
    encode_json,
    repair_json_surrogates,
    repair_surrogates,
)
from ...jsonvalue import JsonDict, JsonObject
from ...messages import File
from ..draft import CallBlock, Draft, TextBlock
from .builtin_tools import SEPARATE_RESULT_ITEM_TYPES, get_call_id, get_tool_name, is_provider_call

OUTPUT_TEXT_PART_TYPE: Final = "output_text"
REFUSAL_PART_TYPE: Final = "refusal"
SUMMARY_PART_TYPE: Final = "summary_text"
REASONING_TEXT_PART_TYPE: Final = "reasoning_text"
ARGUMENTS_PART_TYPE: Final = "arguments"

_TEXT_FIELD_NAMES: Final = frozenset({"text", "refusal"})
_CALL_FIELD_NAMES: Final = frozenset({"type", "call_id", "name", "arguments", "status"})


class ItemParser:
    """Parser of an output item. `initial_fields` is its first form, or empty if a delta preceded it.

    A server may send the content as deltas, at the end of a part, at the end of the item and in the final
    response, and may omit any of these. Each later form adds only what is still missing.
    """

    def __init__(self, draft: Draft, initial_fields: JsonObject) -> None:
        self.draft = draft
        self.is_finished = False

    def read_complete_item(self, item: JsonObject) -> None:
        """Read `item`, the complete form, and mark this item as finished."""
        raise NotImplementedError

    def is_missing_content(self) -> bool:
        """Return whether a later complete form of the item may add content."""
        return not self.is_finished


class StreamedItemParser(ItemParser):
    """Parser of an item with deltas. `part_type` is the type of the part that a delta belongs to."""

    def get_block(self, part_type: str) -> TextBlock | CallBlock:
        """Return the block for the next delta."""
        raise NotImplementedError

    def end_part(self, part_type: str, full_text: str) -> None:
        """Read the complete text of the part that just ended."""
        raise NotImplementedError


class TextItemParser(StreamedItemParser):
    """Parser of an item that contains text, with a block for each of its parts."""

    def __init__(self, draft: Draft, initial_fields: JsonObject) -> None:
        super().__init__(draft, initial_fields)
        self.blocks: list[TextBlock] = []
        self.part_type = ""
        self._last_full_text = ""

    def get_block(self, part_type: str) -> TextBlock:
        """Return the open block. Part indexes are ignored, because servers omit, reuse and skip them."""
        if self.blocks:
            block = self.blocks[-1]
            if not block.is_closed and self.part_type in (part_type, ""):
                self.part_type = part_type
                return block
            block.close()
        self.part_type = part_type
        self.blocks.append(self._open_block(part_type))
        return self.blocks[-1]

    def end_part(self, part_type: str, full_text: str) -> None:
        """Add the missing suffix and close the block. Two events end each part; the second is a no-op."""
        if self.blocks and self.blocks[-1].is_started and not self.blocks[-1].is_closed:
            block = self.blocks[-1]
        elif full_text and full_text != self._last_full_text:
            block = self.get_block(part_type)
        else:
            return
        self._last_full_text = full_text
        block.add(_get_missing_suffix(block.text, full_text))
        block.close()

    def _open_block(self, part_type: str) -> TextBlock:
        raise NotImplementedError

    def _add_missing_text(self, parts: list[tuple[str, str]]) -> None:
        """Add the suffix of `parts` that no delta contained, and close the item."""
        missing_length = len(
            _get_missing_suffix(
                "".join([block.text for block in self.blocks]), "".join([part[1] for part in parts])
            )
        )
        remaining_length = sum([len(text) for _, text in parts])
        for part_type, text in parts:
            remaining_length -= len(text)
            if text and missing_length > remaining_length:
                block = self.get_block(part_type)
                block.add(text[remaining_length - missing_length :])
                block.close()
        if self.blocks:
            self.blocks[-1].close()
        self.is_finished = True


class MessageItemParser(TextItemParser):
    """Parser of reply text. Each block's `native` has the item's `id` and `phase`, and the part's fields."""

    def __init__(self, draft: Draft, initial_fields: JsonObject) -> None:
        super().__init__(draft, initial_fields)
        self._identity_fields = _get_identity_fields(initial_fields)

    def add_annotation(self, annotation: JsonObject) -> None:
        """Add a citation to the latest text."""
        block = self.blocks[-1] if self.blocks else self.get_block(OUTPUT_TEXT_PART_TYPE)
        block.native.setdefault("annotations", []).append(annotation)

    def is_missing_content(self) -> bool:
        """Return whether the text is missing. Some servers send it only in the final response."""
        return not (self.is_finished and self.blocks)

    def read_complete_item(self, item: JsonObject) -> None:
        """Read the text, its citations, and the parts of unmodelled types."""
        content = item.get("content")
        parts = [{"text": content}] if isinstance(content, str) else as_objects(content)
        text_parts = [part for part in parts if get_part_text(part)]
        unmodelled_parts = [part for part in parts if not (_TEXT_FIELD_NAMES & part.keys())]
        if unmodelled_parts and not self.is_finished:
            self.draft.keep({"type": "message", "role": "assistant", "content": unmodelled_parts})
        self._add_missing_text(
            [
                (
                    REFUSAL_PART_TYPE if part.get("type") == REFUSAL_PART_TYPE else OUTPUT_TEXT_PART_TYPE,
                    get_part_text(part),
                )
                for part in text_parts
            ]
        )
        identity_fields = _get_identity_fields(item)
        for block in self.blocks:
            block.native.update(identity_fields)
        for block, part in zip(self.blocks, text_parts, strict=False):
            for name in ("annotations", "logprobs"):
                if values := as_objects(part.get(name)):
                    block.native[name] = values

    def _open_block(self, part_type: str) -> TextBlock:
        block = self.draft.open_text()
        block.native.update(self._identity_fields)
        if part_type == REFUSAL_PART_TYPE:
            block.native["refusal"] = True
            self.draft.refused = True
        return block


class ReasoningItemParser(TextItemParser):
    """Parser of reasoning. The first block's `native` contains `item`, and later blocks set `more`."""

    def __init__(self, draft: Draft, initial_fields: JsonObject) -> None:
        super().__init__(draft, initial_fields)
        # Opened immediately, because hidden reasoning has no deltas but its order must be preserved.
        self.blocks.append(draft.open_reasoning())

    def is_missing_content(self) -> bool:
        """Return whether `encrypted_content` is missing. Some servers send it only in the final response."""
        return not self.blocks[0].native.get("item", {}).get("encrypted_content")

    def read_complete_item(self, item: JsonObject) -> None:
        """Read the summaries and the raw text, and store `item` for replay."""
        summary_parts = [(SUMMARY_PART_TYPE, get_part_text(part)) for part in as_objects(item.get("summary"))]
        reasoning_parts = [
            (REASONING_TEXT_PART_TYPE, get_part_text(part)) for part in as_objects(item.get("content"))
        ]
        if [text for _, text in summary_parts] == [text for _, text in reasoning_parts]:
            reasoning_parts = []
        self._add_missing_text(
            reasoning_parts + summary_parts
            if self.part_type == REASONING_TEXT_PART_TYPE
            else summary_parts + reasoning_parts
        )
        native_fields = self.blocks[0].native
        if "item" not in native_fields or item.get("encrypted_content"):
            native_fields["item"] = item

    def _open_block(self, part_type: str) -> TextBlock:
        block = self.draft.open_reasoning()
        block.native["more"] = True
        return block


class FunctionCallItemParser(StreamedItemParser):
    """Parser of a client-executed call. `native` has its other fields, such as `id` and `namespace`."""

    def __init__(self, draft: Draft, initial_fields: JsonObject) -> None:
        super().__init__(draft, initial_fields)
        self._block = draft.open_call(get_call_id(initial_fields), as_text(initial_fields.get("name")))
        self._store_native_fields(initial_fields)
        # Some servers start with a placeholder such as `{}`, so these are used only if no others arrive.
        self._initial_arguments = as_json_text(initial_fields.get("arguments"))

    def get_block(self, part_type: str) -> CallBlock:
        """Return the call's block."""
        return self._block

    def end_part(self, part_type: str, full_text: str) -> None:
        """Set the complete arguments. The call remains open, because only its item reports truncation."""
        block = self._block
        streamed_text = block.text
        if full_text.startswith(streamed_text):
            block.add(full_text[len(streamed_text) :])
        elif full_text not in ("", "{}"):
            block.replace_arguments(full_text)

    def read_complete_item(self, item: JsonObject) -> None:
        """Read the final id, name and arguments from `item`, and close the call."""
        block = self._block
        if not block.is_started:
            block.id = get_call_id(item) or block.id
            block.set_name(as_text(item.get("name")))
        self._store_native_fields(item)
        self.end_part(
            ARGUMENTS_PART_TYPE, as_json_text(item.get("arguments")) or block.text or self._initial_arguments
        )
        if item.get("status") == "incomplete":
            block.finalize_call(is_truncated=True)
        else:
            block.close()
        self.is_finished = True

    def _store_native_fields(self, item: JsonObject) -> None:
        for name, value in item.items():
            if value is not None and name not in _CALL_FIELD_NAMES:
                self._block.native[name] = value


def get_part_text(part: JsonObject) -> str:
    """Return the text of a content part or a summary part."""
    return as_text(part.get("text")) or as_text(part.get("refusal"))


def _get_missing_suffix(streamed_text: str, full_text: str) -> str:
    """Return the suffix that `full_text` adds to `streamed_text`, or an empty string if they diverge."""
    if len(full_text) <= len(streamed_text):
        return ""
    return full_text[len(streamed_text) :] if repair_surrogates(full_text).startswith(streamed_text) else ""


def _get_identity_fields(item: JsonObject) -> JsonDict:
    return {name: value for name in ("id", "phase") if (value := as_text(item.get(name)))}


_INPUT_FIELD_NAMES: Final = ("action", "code", "input", "queries", "revised_prompt")
_NON_RESULT_FIELD_NAMES: Final = frozenset(
    {"type", "id", "call_id", "name", "arguments", "fingerprint", *_INPUT_FIELD_NAMES}
)
_MEDIA_SUBTYPE_BY_OUTPUT_FORMAT: Final = {"": "png", "svg": "svg+xml"}


class OpaqueItemParser(ItemParser):
    """Parser of an unmodelled item, which it stores unchanged. A provider-executed call also emits events.

    `pending_call_ids` is shared by a response's items, and has each tool's last unfinished call, because
    a tool search and its result have no id in common.
    """

    def __init__(self, draft: Draft, initial_fields: JsonObject, pending_call_ids: dict[str, str]) -> None:
        super().__init__(draft, initial_fields)
        self._pending_call_ids = pending_call_ids
        self._call = self._open_call(initial_fields)

    def read_complete_item(self, item: JsonObject) -> None:
        """Store the item, and emit the call or the result that it contains."""
        self.is_finished = True
        item = repair_json_surrogates(item)
        call = self._call or self._open_call(item)
        if (image := _parse_image(item)) is not None:
            self.draft.add(image)
            item = image.native["item"]
        else:
            self.draft.keep(item)
        item_type, name = as_text(item.get("type")), get_tool_name(item)
        result = {key: value for key, value in item.items() if key not in _NON_RESULT_FIELD_NAMES}
        if call is not None:
            call.add(encode_json(_get_call_input(item)).decode())
            call.close()
            if item_type in SEPARATE_RESULT_ITEM_TYPES:
                self._pending_call_ids[name] = call.id
            else:
                self.draft.provider_result(call.id, result)
        elif item_type.endswith("_output"):
            call_id = as_text(item.get("call_id")) or self._pending_call_ids.get(name) or get_call_id(item)
            self.draft.provider_result(call_id, result, name)

    def _open_call(self, item: JsonObject) -> CallBlock | None:
        if not is_provider_call(item):
            return None
        return self.draft.open_call(get_call_id(item), get_tool_name(item), provider_executed=True)


def _get_call_input(item: JsonObject) -> JsonObject:
    arguments = item.get("arguments")
    if arguments and isinstance(arguments, str):
        try:
            arguments = decode_json(arguments)
        except ValueError:
            return {"arguments": arguments}
    if isinstance(arguments, dict):
        return arguments
    return {name: item[name] for name in _INPUT_FIELD_NAMES if item.get(name) is not None}


def _parse_image(item: JsonObject) -> File | None:
    """Return the generated image, if any. Its `native` item omits the bytes, so they are stored once."""
    if item.get("type") != "image_generation_call" or not as_text(item.get("result")):
        return None
    try:
        image_bytes = a2b_base64(item["result"], strict_mode=True)
    except ValueError:
        return None
    output_format = as_text(item.get("output_format"))
    item_without_result = {name: value for name, value in item.items() if name != "result"}
    return File(
        image_bytes,
        f"image/{_MEDIA_SUBTYPE_BY_OUTPUT_FORMAT.get(output_format, output_format)}",
        native={"item": item_without_result},
    )
