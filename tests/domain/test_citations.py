"""`Reply.citations`, from the `native` fields that each decoder stores."""

import pytest

import modelport as mp
from modelport.domain.citations import parse_citations
from tests.support.calls import (
    ScriptedTransport,
    call_sync,
    encode_sse,
    make_custom_layer,
    make_stream_response,
)

SOURCE_URL = "https://example.com/oslo"
TEXT_PREFIX = "Én 🌧 dag. "
CITED_TEXT = "It is 4°C."
EXPECTED_CITATION = mp.Citation(SOURCE_URL, "Oslo", CITED_TEXT, 10, 20)
SOURCE_FIELDS = {"url": SOURCE_URL, "title": "Oslo"}


def parse_message_citations(*parts, **native_fields):
    return parse_citations(mp.AssistantMessage(parts, native=native_fields))


def test_gemini_byte_offsets_are_converted_to_character_offsets():
    segment = {"startIndex": len(TEXT_PREFIX.encode()), "endIndex": len((TEXT_PREFIX + CITED_TEXT).encode())}
    metadata = {
        "groundingChunks": [
            {"web": {"uri": SOURCE_URL, "title": "Oslo"}},
            {"web": {"uri": "https://example.org"}},
        ],
        "groundingSupports": [{"segment": segment, "groundingChunkIndices": [0, 7]}],
    }
    content = {"parts": [{"text": TEXT_PREFIX + CITED_TEXT}]}
    chunk = {"candidates": [{"content": content, "finishReason": "STOP", "groundingMetadata": metadata}]}
    layer = make_custom_layer("gemini", ScriptedTransport(make_stream_response(encode_sse(chunk))))
    reply = mp.unwrap(call_sync(layer, mp.Request("Hi"))[1])
    assert reply.citations == (EXPECTED_CITATION, mp.Citation("https://example.org"))


def test_gemini_offsets_relative_to_a_later_part_are_relocated():
    metadata = {
        "groundingChunks": [{"web": {"uri": SOURCE_URL, "title": "Oslo"}}],
        "groundingSupports": [
            {"segment": {"endIndex": 11, "text": CITED_TEXT}, "groundingChunkIndices": [0]}
        ],
    }
    assert parse_message_citations(TEXT_PREFIX, CITED_TEXT, groundingMetadata=metadata) == (
        EXPECTED_CITATION,
    )


@pytest.mark.parametrize(
    ("native_fields", "excerpt"),
    [
        (
            {"annotations": [{"type": "url_citation", **SOURCE_FIELDS, "start_index": 0, "end_index": 10}]},
            None,
        ),
        (
            {"citations": [{"type": "web_search_result_location", **SOURCE_FIELDS, "cited_text": "4°C"}]},
            "4°C",
        ),
        (
            {
                "citations": [
                    {
                        "title": "Oslo",
                        "location": {"web": {"url": SOURCE_URL}},
                        "sourceContent": [{"text": "4°C"}],
                    }
                ]
            },
            "4°C",
        ),
    ],
    ids=["responses", "messages", "bedrock"],
)
def test_part_offsets_are_relative_to_the_reply_text(native_fields, excerpt):
    citations = parse_message_citations(
        TEXT_PREFIX, mp.Reasoning("Check."), mp.Text(CITED_TEXT, native_fields)
    )
    assert citations == (mp.Citation(SOURCE_URL, "Oslo", CITED_TEXT, 10, 20, excerpt),)


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        (10, 20, EXPECTED_CITATION),
        *[(start, end, mp.Citation(SOURCE_URL, "Oslo")) for start, end in [(0, 0), (10, 99), ("1", None)]],
    ],
)
def test_chat_annotation_has_a_span_only_if_it_is_valid(start, end, expected):
    annotation = {
        "type": "url_citation",
        "url_citation": {**SOURCE_FIELDS, "start_index": start, "end_index": end},
    }
    assert parse_message_citations(TEXT_PREFIX + CITED_TEXT, annotations=[annotation, annotation]) == (
        expected,
    )


def test_cohere_citations_of_the_tool_plan_are_omitted():
    citation = {
        "start": 10,
        "end": 20,
        "text": CITED_TEXT,
        "sources": [{"type": "document", "document": SOURCE_FIELDS}],
    }
    plan_citation = {**citation, "start": 0, "text": "Search.", "type": "PLAN"}
    assert parse_message_citations(TEXT_PREFIX + CITED_TEXT, citations=[plan_citation, citation]) == (
        EXPECTED_CITATION,
    )


def test_perplexity_urls_have_no_span():
    assert parse_message_citations("Rain.[1]", citations=[SOURCE_URL]) == (mp.Citation(SOURCE_URL),)


@pytest.mark.parametrize("value", [None, 3, [3, None, {}], {"groundingChunks": [3], "groundingSupports": 3}])
def test_malformed_fields_yield_no_citations(value):
    assert parse_message_citations("Hi", annotations=value, citations=value, groundingMetadata=value) == ()
