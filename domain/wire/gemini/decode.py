"""Gemini responses: a stream of chunks, one chunk, or an array of them."""

from binascii import a2b_base64
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final

from msgspec import Struct

from ...events import FinishReason
from ...jsontext import (
    NotObject,
    as_count,
    as_json_text,
    as_object,
    as_objects,
    as_text,
    encode_json,
    make_decoder,
    repair_json_surrogates,
)
from ...jsonvalue import JsonDict
from ...messages import File
from ...usage import Usage, parse_service_tier
from ..draft import CallBlock, Draft
from ..parser import handle_control_frame, handle_unknown_json
from .arguments import ArgumentsJsonWriter

SIGNATURE_FIELD: Final = "thoughtSignature"
_TEXT_FIELD_NAMES: Final = frozenset({"text", "thought", SIGNATURE_FIELD})
_CODE_EXECUTION_TOOL_NAME: Final = "code_execution"


class PartReader:
    """Parser of parts. Gemini has no block end marker, so text continues until a part of another type."""

    __slots__ = ("_draft", "_last_provider_call", "_streamed_call")

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._streamed_call: tuple[CallBlock, ArgumentsJsonWriter] | None = None
        # The latest provider-executed call.
        self._last_provider_call: CallBlock | None = None

    def read_parts(self, parts: list[JsonDict | None]) -> None:
        """Read the `parts` of one chunk."""
        for part in parts:
            if not part:
                continue
            text = part.get("text")
            if text and type(text) is str and len(part) == 1:
                self._draft.running_text().add(text)
            elif text and type(text) is str and len(part) == 2 and part.get("thought"):
                self._draft.running_reasoning().add(text)
            else:
                self._read_part({name: value for name, value in part.items() if value is not None})

    def end_call(self) -> None:
        """Close a call with streamed arguments. A truncated call remains open, and becomes invalid."""
        if self._streamed_call is not None:
            (block, arguments_writer), self._streamed_call = self._streamed_call, None
            if not self._draft.stopped_short:
                block.add(arguments_writer.close_object())
                block.close()

    def _read_part(self, part: JsonDict) -> None:
        if part.keys() <= _TEXT_FIELD_NAMES or part.get("text"):
            self._read_text(part)
        elif "functionCall" in part:
            self._read_call(_require_object(part, "functionCall"), part.get(SIGNATURE_FIELD))
        elif "inlineData" in part and not part.get("thought"):
            self._read_file(part)
        else:
            self._read_native_part(part)

    def _read_text(self, part: JsonDict) -> None:
        draft, text, signature = self._draft, part.get("text", ""), part.get(SIGNATURE_FIELD)
        if not isinstance(text, str):
            raise ValueError(f"A part's `text` must be a string, got {type(text).__name__}.")
        if not text and not signature:
            return
        # A stream sends the signature in a final empty part, which is merged into the preceding text.
        get_current_block = draft.running_reasoning if part.get("thought") else draft.running_text
        block = get_current_block()
        if signature and SIGNATURE_FIELD in block.native:  # A part contains one signature.
            block.close()
            block = get_current_block()
        block.add(text)
        if signature:
            block.native[SIGNATURE_FIELD] = signature

    def _read_call(self, call: JsonDict, signature: Any) -> None:
        name, call_id = as_text(call.get("name")), as_text(call.get("id"))
        if name and not (self._streamed_call and self._streamed_call[0].id == call_id):
            self.end_call()
        elif self._streamed_call is None and not (call.get("args") or call.get("partialArgs")):
            return  # The end marker of a call that has already ended.
        block, arguments_writer = self._streamed_call or (
            self._draft.open_call(call_id, name),
            ArgumentsJsonWriter(),
        )
        if call_id:
            block.native["id"] = call_id
        if signature:
            block.native[SIGNATURE_FIELD] = signature
        complete_arguments, fragments, has_more_fragments = (
            call.get("args"),
            call.get("partialArgs"),
            call.get("willContinue"),
        )
        if not (fragments or has_more_fragments or self._streamed_call) or (
            complete_arguments and not block.has_text
        ):
            self._streamed_call = None
            block.add(as_json_text({} if complete_arguments is None else complete_arguments))
            block.close()
            return
        self._streamed_call = block, arguments_writer
        for fragment in _require_argument_fragments(fragments):
            block.add(arguments_writer.encode_fragment(fragment))
            has_more_fragments = has_more_fragments or fragment.get("willContinue")
        if not has_more_fragments:
            self.end_call()

    def _read_file(self, part: JsonDict) -> None:
        blob = _require_object(part, "inlineData")
        base64_text, media_type = as_text(blob.get("data")), as_text(blob.get("mimeType"))
        # `File` drops media type parameters, and raw audio requires its sample rate.
        if not base64_text or "/" not in media_type or ";" in media_type:
            self._draft.keep(part)
            return
        # Protobuf's JSON allows either alphabet, with or without padding.
        content = a2b_base64(base64_text.replace("-", "+").replace("_", "/") + "==")
        native_fields = {name: value for name, value in part.items() if name != "inlineData"}
        self._draft.add(File(content, media_type, native=repair_json_surrogates(native_fields)))

    def _read_native_part(self, part: JsonDict) -> None:
        if isinstance(code := part.get("executableCode"), dict):
            self._emit_provider_call(code, _CODE_EXECUTION_TOOL_NAME, _omit_id(code))
        elif isinstance(call := part.get("toolCall"), dict):
            self._emit_provider_call(call, _get_tool_name(call), call.get("args"))
        self._draft.keep(part)
        if isinstance(result := part.get("codeExecutionResult"), dict):
            self._emit_provider_result(result, _CODE_EXECUTION_TOOL_NAME, _omit_id(result))
        elif isinstance(response := part.get("toolResponse"), dict):
            self._emit_provider_result(response, _get_tool_name(response), response.get("response"))

    def _emit_provider_call(self, call: JsonDict, name: str, arguments: Any) -> None:
        block = self._last_provider_call = self._draft.open_call(
            as_text(call.get("id")), name, provider_executed=True
        )
        block.add(as_json_text(arguments or {}))
        block.close()

    def _emit_provider_result(self, result: JsonDict, name: str, tool_output: Any) -> None:
        call_id = as_text(result.get("id")) or (
            self._last_provider_call.id if self._last_provider_call else name
        )
        self._draft.provider_result(call_id, repair_json_surrogates(tool_output), name)


def _require_object(part: JsonDict, field_name: str) -> JsonDict:
    value = part[field_name]
    if not isinstance(value, dict):
        raise ValueError(f"A part's `{field_name}` must be an object, got {type(value).__name__}.")
    return value


def _require_argument_fragments(fragments: Any) -> list[JsonDict]:
    if fragments and not (
        isinstance(fragments, list) and all(isinstance(fragment, dict) for fragment in fragments)
    ):
        raise ValueError("A call's `partialArgs` must be a list of objects.")
    return fragments or []


def _omit_id(fields: JsonDict) -> JsonDict:
    return {name: value for name, value in fields.items() if name != "id"}


def _get_tool_name(fields: JsonDict) -> str:
    return as_text(fields.get("toolName")) or as_text(fields.get("toolType")).lower() or "unknown"


class UsageMetadata(Struct, rename="camel", gc=False):
    """Cumulative token counts. The prompt count includes cached tokens; the others do not overlap."""

    prompt_token_count: Any = None
    tool_use_prompt_token_count: Any = None
    cached_content_token_count: Any = None
    candidates_token_count: Any = None
    thoughts_token_count: Any = None
    prompt_tokens_details: Any = None
    cache_tokens_details: Any = None
    candidates_tokens_details: Any = None
    traffic_type: Any = None
    service_tier: Any = None


class CandidateContent(Struct, gc=False):
    """A candidate's content. Parts are untyped dicts, so that unmodelled ones are replayed unchanged."""

    parts: list[dict[str, Any] | None] | None = None


class Candidate(Struct, rename="camel", gc=False):
    """One generated response candidate."""

    content: CandidateContent | None = None
    index: Any = None
    finish_reason: Any = None
    finish_message: Any = None
    grounding_metadata: Any = None
    citation_metadata: Any = None
    url_context_metadata: Any = None


class ResponseChunk(Struct, rename="camel", gc=False):
    """One stream event, or a non-streaming response."""

    candidates: list[Candidate] | None = None
    usage_metadata: UsageMetadata | NotObject = None
    prompt_feedback: Any = None
    response_id: Any = None
    error: Any = None


_FINISH_REASONS: Final[Mapping[str, FinishReason]] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    "SAFETY": "content-filter",
    "RECITATION": "content-filter",
    "BLOCKLIST": "content-filter",
    "PROHIBITED_CONTENT": "content-filter",
    "SPII": "content-filter",
    "IMAGE_SAFETY": "content-filter",
    "IMAGE_PROHIBITED_CONTENT": "content-filter",
    "IMAGE_RECITATION": "content-filter",
    "MODEL_ARMOR": "content-filter",
    "ESCALATION": "content-filter",
    "PUP_LIMITED_DISABLED": "content-filter",
    "MALFORMED_FUNCTION_CALL": "error",
    "MALFORMED_RESPONSE": "error",
    "MISSING_THOUGHT_SIGNATURE": "error",
    "TOO_MANY_TOOL_CALLS": "error",
    "UNEXPECTED_TOOL_CALL": "error",
}

_parse_chunk: Final = make_decoder(ResponseChunk)
_parse_chunks: Final[Callable[[bytes], ResponseChunk | list[ResponseChunk]]] = make_decoder(
    ResponseChunk | list[ResponseChunk]  # type: ignore[arg-type]
)


class GeminiDecoder:
    """Gemini decoder. Grounding, citations and abnormal finish reasons are stored in `native`."""

    __slots__ = ("_draft", "_part_reader")

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._part_reader = PartReader(draft)

    def frame(self, name: bytes, data: bytes) -> None:
        """Decode one stream event. Some gateways end the stream with `[DONE]`."""
        draft = self._draft
        try:
            chunk = _parse_chunk(data)
        except ValueError:
            if not handle_control_frame(
                draft, name, data, known_types=(), is_recognized=bool(draft.finish) or not draft.is_empty
            ):
                raise
            if draft.ended:
                self._part_reader.end_call()
            return
        if _has_response_fields(chunk):
            self._read_chunk(chunk)
        else:
            handle_unknown_json(draft, name, data)

    def whole(self, body: bytes) -> None:
        """Decode `body`: one chunk, or the array that a server sends when it ignores `alt=sse`."""
        document = _parse_chunks(body)
        chunks = document if isinstance(document, list) else [document]
        if not any(map(_has_response_fields, chunks)):
            raise ValueError("The body has no `candidates`, so it is not a Gemini response.")
        for chunk in chunks:
            self._read_chunk(chunk)
            if self._draft.failure is not None:
                return
        self._part_reader.end_call()

    def _read_chunk(self, chunk: ResponseChunk) -> None:
        draft = self._draft
        for candidate in chunk.candidates or ():
            if not candidate.index or candidate.index == "0":
                self._read_candidate(candidate)
        if chunk.error:
            draft.failure = encode_json({"error": chunk.error})
        if chunk.prompt_feedback:
            self._read_prompt_feedback(chunk.prompt_feedback)
        if draft.response_id is None and type(chunk.response_id) is str:
            draft.response_id = chunk.response_id
        usage_metadata = chunk.usage_metadata
        if type(usage_metadata) is UsageMetadata and (
            usage_metadata.prompt_token_count or usage_metadata.candidates_token_count
        ):
            draft.usage = partial(_parse_usage, usage_metadata, draft.native)

    def _read_candidate(self, candidate: Candidate) -> None:
        reason = candidate.finish_reason
        # Read the finish reason first: it determines whether a call that ends in this chunk is complete.
        is_finished = reason and self._read_finish_reason(str(reason), candidate.finish_message)
        content = candidate.content
        if content is not None and content.parts:
            self._part_reader.read_parts(content.parts)
        if is_finished:
            self._part_reader.end_call()
        if candidate.grounding_metadata or candidate.citation_metadata or candidate.url_context_metadata:
            _merge_metadata(self._draft.native, "groundingMetadata", candidate.grounding_metadata)
            _merge_metadata(self._draft.native, "citationMetadata", candidate.citation_metadata)
            _merge_metadata(self._draft.native, "urlContextMetadata", candidate.url_context_metadata)

    def _read_finish_reason(self, reason: str, message: Any) -> bool:
        if reason == "FINISH_REASON_UNSPECIFIED":
            return False
        draft = self._draft
        draft.finish = _FINISH_REASONS.get(reason.upper(), "other")
        if draft.finish not in ("stop", "length"):
            draft.native["finishReason"] = reason
            if message:
                draft.native["finishMessage"] = message
        return True

    def _read_prompt_feedback(self, feedback: Any) -> None:
        reason = feedback.get("blockReason") if isinstance(feedback, dict) else None
        if reason and not str(reason).endswith("_UNSPECIFIED"):
            self._draft.finish = "content-filter"
            self._draft.native["promptFeedback"] = feedback


def _has_response_fields(chunk: ResponseChunk) -> bool:
    return bool(chunk.candidates or chunk.prompt_feedback or chunk.usage_metadata or chunk.error)


def _count_modality_tokens(details: Any, modality: str) -> int:
    return sum(
        as_count(detail.get("tokenCount"))
        for detail in as_objects(details)
        if detail.get("modality") == modality
    )


def _parse_usage(usage_metadata: UsageMetadata, native_fields: JsonDict) -> Usage:
    grounding = as_object(native_fields.get("groundingMetadata"))
    queries = grounding.get("webSearchQueries")
    cached_audio_tokens = _count_modality_tokens(usage_metadata.cache_tokens_details, "AUDIO")
    details = {
        "input_audio": _count_modality_tokens(usage_metadata.prompt_tokens_details, "AUDIO")
        - cached_audio_tokens,
        "cache_read_audio": cached_audio_tokens,
        "output_audio": _count_modality_tokens(usage_metadata.candidates_tokens_details, "AUDIO"),
        "output_image": _count_modality_tokens(usage_metadata.candidates_tokens_details, "IMAGE"),
        "web_search": len({str(query) for query in queries if query}) if isinstance(queries, list) else 0,
        "maps_search": int(any("maps" in chunk for chunk in as_objects(grounding.get("groundingChunks")))),
    }
    reasoning_tokens = as_count(usage_metadata.thoughts_token_count)
    return Usage(
        as_count(usage_metadata.prompt_token_count) + as_count(usage_metadata.tool_use_prompt_token_count),
        as_count(usage_metadata.candidates_token_count) + reasoning_tokens,
        reasoning_tokens,
        as_count(usage_metadata.cached_content_token_count),
        details=details,
        service_tier=parse_service_tier(usage_metadata.traffic_type)
        or parse_service_tier(usage_metadata.service_tier),
    )


def _merge_metadata(native_fields: JsonDict, metadata_key: str, fields: Any) -> None:
    """Merge `fields` into `native_fields[metadata_key]`. Source lists are incremental or cumulative."""
    if not fields or not isinstance(fields, dict):
        return
    metadata = native_fields.setdefault(metadata_key, {})
    for key, value in fields.items():
        previous_value = metadata.get(key)
        if (
            isinstance(previous_value, list)
            and isinstance(value, list)
            and value[: len(previous_value)] != previous_value
        ):
            previous_value += value
        else:
            metadata[key] = value
