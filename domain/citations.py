"""Citations in a normalized format, parsed on demand from the `native` fields of an assistant message."""

from collections.abc import Iterator
from typing import Any, Final

from attrs import frozen

from .jsontext import as_list, as_object, as_objects, as_text
from .jsonvalue import JsonObject
from .messages import AssistantMessage, Native, Text

type _TextSpan = tuple[int, int] | None

# The names that the protocols use for each field of a source, in order of precedence.
_URL_KEYS: Final = ("url", "uri", "source")
_TITLE_KEYS: Final = ("title", "document_title", "filename")
_EXCERPT_KEYS: Final = ("cited_text", "content", "snippet", "text")


@frozen
class Citation:
    """A source that a reply cites.

    Attributes:
        url: The URL of the source, or `None` if it has none, like an attached document.
        title: The title or file name of the source, or `None`.
        text: The span of the reply that the citation belongs to: `reply.text[start:end]`, or empty.
        start: The character offset of that span in `reply.text`, or `None` if the provider reports none.
        end: The exclusive end offset, or `None`.
        excerpt: The passage of the source that the provider quotes, or `None`.
    """

    url: str | None = None
    title: str | None = None
    text: str = ""
    start: int | None = None
    end: int | None = None
    excerpt: str | None = None


def parse_citations(message: AssistantMessage) -> tuple[Citation, ...]:
    """Return the distinct citations of `message`, in the provider's order."""
    text, native_fields = message.text, message.native
    cited_sources = (
        *_parse_part_citations(message),
        *_parse_annotations(native_fields, 0, len(text)),
        *_parse_gemini_citations(native_fields, text),
        *_parse_message_citations(native_fields, text),
    )
    return tuple(dict.fromkeys(_build_citation(source, span, text) for source, span in cited_sources))


def _build_citation(source: JsonObject, span: _TextSpan, text: str) -> Citation:
    url, title, excerpt = (
        next(filter(None, [as_text(source.get(key)) for key in keys]), None)
        for keys in (_URL_KEYS, _TITLE_KEYS, _EXCERPT_KEYS)
    )
    if span is None:
        return Citation(url, title, excerpt=excerpt)
    return Citation(url, title, text[span[0] : span[1]], *span, excerpt)


def _parse_span(start: Any, end: Any, text_length: int, offset: int = 0) -> _TextSpan:
    """Return the span shifted by `offset`, or `None` if it is invalid or the placeholder `(0, 0)`."""
    is_valid = type(start) is int and type(end) is int and 0 <= start <= end <= text_length and end > 0
    return (offset + start, offset + end) if is_valid else None


def _locate_quote(quote: str, span: _TextSpan, text: str) -> _TextSpan:
    """Return `span`, or the position of `quote` if the provider's offsets refer to other text."""
    if not quote or (span and text[span[0] : span[1]] == quote):
        return span
    start = text.find(quote)
    return (start, start + len(quote)) if start >= 0 else None


def _parse_part_citations(message: AssistantMessage) -> Iterator[tuple[JsonObject, _TextSpan]]:
    """Parse Responses annotations, and the block-level citations of Messages and Bedrock."""
    offset = 0
    for part in message.parts:
        if isinstance(part, Text):
            text_length = len(part.text)
            yield from _parse_annotations(part.native, offset, text_length)
            for source in _parse_block_sources(part.native):
                yield source, _parse_span(0, text_length, text_length, offset)
            offset += text_length
        elif isinstance(part, Native):
            for source in _parse_block_sources(as_object(part.block.get("citationsContent"))):
                yield source, None


def _parse_block_sources(block: JsonObject) -> Iterator[JsonObject]:
    for citation in as_objects(block.get("citations")):
        excerpt = "".join(
            [as_text(content.get("text")) for content in as_objects(citation.get("sourceContent"))]
        )
        yield {"text": excerpt, **citation, **as_object(as_object(citation.get("location")).get("web"))}


def _parse_annotations(
    native_fields: JsonObject, offset: int, text_length: int
) -> Iterator[tuple[JsonObject, _TextSpan]]:
    """Parse OpenAI's annotations. Chat nests the fields under the annotation's type."""
    for annotation in as_objects(native_fields.get("annotations")):
        annotation_type = as_text(annotation.get("type"))
        if annotation_type.endswith("citation"):
            source = as_object(annotation.get(annotation_type)) or annotation
            start, end = (source.get(key, source.get("index")) for key in ("start_index", "end_index"))
            yield source, _parse_span(start, end, text_length, offset)


def _parse_gemini_citations(native_fields: JsonObject, text: str) -> Iterator[tuple[JsonObject, _TextSpan]]:
    """Parse grounding supports, then the sources that no support refers to, then recitations."""
    utf8_text = text.encode(errors="surrogatepass")
    grounding = as_object(native_fields.get("groundingMetadata"))
    # A chunk has one key, which is the type of its source, such as `web` or `retrievedContext`.
    sources = [
        next(iter(as_objects(list(chunk.values()))), {})
        for chunk in as_objects(grounding.get("groundingChunks"))
    ]
    cited_indexes = set()
    for support in as_objects(grounding.get("groundingSupports")):
        segment = as_object(support.get("segment"))
        span = _locate_quote(as_text(segment.get("text")), _convert_byte_span(segment, utf8_text), text)
        for index in as_list(support.get("groundingChunkIndices")):
            if type(index) is int and 0 <= index < len(sources):
                cited_indexes.add(index)
                yield sources[index], span
    yield from (
        (source, None) for index, source in enumerate(sources) if source and index not in cited_indexes
    )
    metadata = as_object(native_fields.get("citationMetadata"))
    for source in as_objects(metadata.get("citationSources") or metadata.get("citations")):
        yield source, _convert_byte_span(source, utf8_text)


def _convert_byte_span(segment: JsonObject, utf8_text: bytes) -> _TextSpan:
    """Convert the UTF-8 offsets of `segment` to character offsets. Gemini omits an offset of 0."""
    span = _parse_span(segment.get("startIndex", 0), segment.get("endIndex"), len(utf8_text))
    if span is None:
        return None
    start, end = (len(utf8_text[:index].decode(errors="ignore")) for index in span)
    return start, end


def _parse_message_citations(native_fields: JsonObject, text: str) -> Iterator[tuple[JsonObject, _TextSpan]]:
    """Parse Perplexity's list of URLs, and Cohere's spans with their documents or tool outputs."""
    for entry in as_list(native_fields.get("citations")):
        if isinstance(entry, str):
            yield {"url": entry}, None
        elif (citation := as_object(entry)).get("type") in (None, "TEXT_CONTENT"):
            span = _parse_span(citation.get("start"), citation.get("end"), len(text))
            span = _locate_quote(as_text(citation.get("text")), span, text)
            for source in as_objects(citation.get("sources")):
                yield as_object(source.get("document") or source.get("tool_output")), span
