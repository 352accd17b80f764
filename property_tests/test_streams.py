"""Properties of the event stream, for every protocol."""

import json
import random
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings, strategies as st

import modelport as mp
from modelport.domain.wire.sse import SseParser
from tests.support.calls import call_async, call_sync
from tests.support.protocols import STREAM_MODULES, make_protocol_layer

TOOL_REQUEST = mp.Request("Hi", tools=[mp.Tool("read", "Reads.", {"type": "object"})], retries=0)
parametrize_protocols = pytest.mark.parametrize("protocol", STREAM_MODULES)
FRAGMENTS_STRATEGY = st.lists(st.text(min_size=1, max_size=6) | st.just("a\u2028b\x85"), max_size=4)


@st.composite
def draw_reply(draw):
    arguments = [json.dumps({"path": path}) for path in draw(st.lists(st.text(max_size=5), max_size=2))]
    calls = [(f"id{index}", "read", [text[:4], text[4:]]) for index, text in enumerate(arguments)]
    return {"text": ["Hi", *draw(FRAGMENTS_STRATEGY)], "reasoning": draw(FRAGMENTS_STRATEGY), "calls": calls}


def split_body(body, split_offsets):
    return [body[start:end] for start, end in pairwise([0, *sorted(split_offsets), len(body)]) if start < end]


def assert_blocks_end_once(events):
    for block_type in ("text", "reasoning", "tool-input"):
        start_counts, end_counts = (
            Counter(event.id for event in events if event.type == f"{block_type}-{suffix}")
            for suffix in ("start", "end")
        )
        assert start_counts == end_counts
        assert set(start_counts.values()) <= {1}


def assert_reply_matches_events(events, result):
    """Assert that the reply, complete or partial, contains exactly the delivered text."""
    assert_blocks_end_once(events)
    delivered_text = "".join(event.text for event in events if event.type == "text-delta")
    if mp.is_successful(result):
        assert (result.unwrap().text, events[-1].type) == (delivered_text, "finish")
        mp.unwrap(mp.loads(mp.dumps([result.unwrap().message])))
    else:
        error = result.failure()
        assert isinstance(error, mp.ProviderError)
        assert (error.partial.text if error.partial else "") == delivered_text
        assert "finish" not in [event.type for event in events]


@parametrize_protocols
@settings(max_examples=25)
@given(draw_reply(), st.data())
def test_any_chunking_yields_same_events_in_both_clients(protocol, reply, data_source):
    body = b"".join(STREAM_MODULES[protocol].encode_reply(**reply))
    chunks = split_body(body, data_source.draw(st.lists(st.integers(0, len(body)), max_size=30)))
    events, result = call_sync(make_protocol_layer(protocol, body), TOOL_REQUEST)
    assert result.unwrap().text == "".join(reply["text"])
    assert len(result.unwrap().tool_calls) == len(reply["calls"])
    assert_reply_matches_events(events, result)
    assert call_sync(make_protocol_layer(protocol, *chunks), TOOL_REQUEST)[0] == events
    assert call_async(make_protocol_layer(protocol, *chunks), TOOL_REQUEST)[0] == events


@given(st.lists(st.sampled_from([b"data: a", b"data:b", b"event: e", b": c", b"", b"", b"id: 1"])), st.data())
def test_line_endings_and_chunking_do_not_change_events(lines, data_source):
    reference_parser = SseParser()
    expected = reference_parser.feed(b"\n".join(lines)) + reference_parser.flush()
    body = data_source.draw(st.sampled_from([b"", b"\xef\xbb\xbf"])) + data_source.draw(
        st.sampled_from([b"\r", b"\r\n"])
    ).join(lines)
    parser = SseParser()
    chunks = split_body(body, data_source.draw(st.lists(st.integers(0, len(body)))))
    assert [frame for chunk in chunks for frame in parser.feed(chunk)] + parser.flush() == expected


SAMPLE_REPLY = {
    "text": ["Hel", "lo é"],
    "reasoning": ["Hm"],
    "calls": [("id0", "read", ['{"path":', '"a.py"}'])],
}


@parametrize_protocols
def test_truncated_body_returns_error_or_complete_reply(protocol):
    body = b"".join(STREAM_MODULES[protocol].encode_reply(**SAMPLE_REPLY))
    for prefix_length in range(0, len(body), 13):
        events, result = call_sync(make_protocol_layer(protocol, body[:prefix_length]), TOOL_REQUEST)
        assert_reply_matches_events(events, result)
        if mp.is_successful(result):
            assert (result.unwrap().text, result.unwrap().tool_calls[0].input) == (
                "Hello é",
                {"path": "a.py"},
            )
        else:
            assert result.failure().retryable


@parametrize_protocols
def test_corrupt_bytes_yield_only_events_or_typed_error(protocol):
    rng = random.Random(1)
    for _ in range(200):
        body = bytearray(b"".join(STREAM_MODULES[protocol].encode_reply(**SAMPLE_REPLY)))
        for _ in range(rng.randint(1, 3)):
            body[rng.randrange(len(body))] = rng.choice(b'\x00\xff\n\r"{}[]:,0a\\')
        assert_reply_matches_events(*call_sync(make_protocol_layer(protocol, bytes(body)), TOOL_REQUEST))


def inject_wrong_type(node, rng):
    if isinstance(node, (dict, list)) and node and rng.random() < 0.8:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        node[key] = inject_wrong_type(node[key], rng)
        return node
    return rng.choice([None, True, -1, 1e300, 10**30, "", "x", "\ud83d", [], [None], [[]], {}, {"type": []}])


# Converse's binary frames have checksums, so `test_gemini_bedrock.py` covers its wrong types.
@pytest.mark.parametrize("protocol", [name for name in STREAM_MODULES if name != "bedrock-converse"])
def test_wrong_json_types_yield_only_events_or_typed_error(protocol):
    rng = random.Random(2)
    for _ in range(400):
        frames = STREAM_MODULES[protocol].encode_reply(**SAMPLE_REPLY)
        index = rng.choice([index for index, frame in enumerate(frames) if b"{" in frame])
        frame_prefix, _, payload = frames[index].partition(b"data: ")
        frames[index] = (
            frame_prefix
            + b"data: "
            + json.dumps(inject_wrong_type(json.loads(payload), rng)).encode()
            + b"\n\n"
        )
        assert_reply_matches_events(*call_sync(make_protocol_layer(protocol, *frames), TOOL_REQUEST))
