"""Properties of the Gemini and Converse decoders and of event stream framing."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, strategies as st

from modelport.domain.messages import Origin
from modelport.domain.wire import bedrock_converse, gemini
from modelport.domain.wire.draft import Draft
from modelport.domain.wire.gemini.arguments import ArgumentsJsonWriter
from tests.support.streams.bedrock_converse import encode_frame, encode_header

SCALAR_STRATEGY = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)
VALUE_FIELD_BY_TYPE = {type(None): "nullValue", bool: "boolValue", int: "numberValue", float: "numberValue"}


def make_nonempty_container_strategy(children):
    """Generate non-empty containers, since Vertex cannot stream an empty array or object."""
    return st.lists(children, min_size=1, max_size=3) | make_object_strategy(children)


def make_object_strategy(children):
    return st.dictionaries(st.text(max_size=3), children, min_size=1, max_size=3)


def iter_leaf_fragments(value, path="$"):
    """Yield, for each leaf, the fragments in which Vertex would stream it."""
    if isinstance(value, (dict, list)):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_leaf_fragments(child, f"{path}[{json.dumps(key)}]")
    elif isinstance(value, str):
        first_fragment = {"jsonPath": path, "stringValue": value[:1], "willContinue": True}
        yield [first_fragment, {"jsonPath": path, "stringValue": value[1:]}]
    else:
        yield [{"jsonPath": path, VALUE_FIELD_BY_TYPE[type(value)]: value}]


@given(
    make_object_strategy(st.recursive(SCALAR_STRATEGY, make_nonempty_container_strategy, max_leaves=8)),
    st.data(),
)
def test_streamed_arguments_reassemble_in_any_order(expected_arguments, data_source):
    ordered_leaves = list(iter_leaf_fragments(expected_arguments))
    for leaves in (ordered_leaves, data_source.draw(st.permutations(ordered_leaves))):
        arguments = ArgumentsJsonWriter()
        arguments_json = (
            "".join([arguments.encode_fragment(fragment) for leaf in leaves for fragment in leaf])
            + arguments.close_object()
        )
        assert json.loads(arguments_json) == expected_arguments


@given(st.lists(st.tuples(st.sampled_from(["a", "bb"]), st.binary(max_size=40))), st.data())
def test_frames_are_independent_of_chunk_boundaries(events, data_source):
    body = b"".join(encode_frame(encode_header(":event-type", name), payload) for name, payload in events)
    split_offsets = sorted(data_source.draw(st.lists(st.integers(0, len(body)))))
    parser = bedrock_converse.CODEC.framer()
    frames = [
        frame
        for start, end in zip([0, *split_offsets], [*split_offsets, len(body)], strict=True)
        for frame in parser.feed(body[start:end])
    ]
    assert frames + parser.flush() == [(name.encode(), payload) for name, payload in events]


def make_json_strategy(vocabulary):
    """Generate JSON from a protocol's field names and values."""
    token_strategy = st.sampled_from(vocabulary.split())
    atom_strategy = token_strategy | st.sampled_from([None, True, 0, 1, -2.5, "", "\ud83d"])
    nested_strategy = st.recursive(
        atom_strategy,
        lambda children: (
            st.lists(children, max_size=2) | st.dictionaries(token_strategy, children, max_size=4)
        ),
        max_leaves=8,
    )
    return st.dictionaries(token_strategy, nested_strategy, max_size=3)


GEMINI_PART_STRATEGY = make_json_strategy(
    "text thought thoughtSignature functionCall name id args partialArgs willContinue jsonPath $.a"
    " stringValue inlineData data mimeType image/png executableCode codeExecutionResult toolCall toolResponse"
)
CONVERSE_BLOCK_STRATEGY = make_json_strategy(
    "text toolUse toolUseId name input type server_tool_use toolResult content reasoningContent reasoningText"
    " signature redactedContent citation citations citationsContent image format source bytes"
)


def assert_decoder_invariants(codec, decode_body):
    """Assert that decoding raises only `ValueError`, and that every started block ends."""
    draft = Draft()
    with suppress(ValueError):
        decode_body(codec.decoder(draft))
    draft.abort()
    draft.to_message(Origin("p", "m", codec.name))
    event_suffixes = [event.type.rpartition("-")[2] for event in draft.events]
    assert event_suffixes.count("start") == event_suffixes.count("end")


@given(st.lists(GEMINI_PART_STRATEGY, max_size=4))
def test_arbitrary_gemini_parts_yield_events_or_value_error(parts):
    body = json.dumps({"candidates": [{"content": {"parts": parts}}]}).encode()
    assert_decoder_invariants(gemini.CODEC, lambda decoder: decoder.whole(body))


@pytest.mark.parametrize("is_streamed", [False, True])
@given(st.lists(CONVERSE_BLOCK_STRATEGY, max_size=4))
def test_arbitrary_converse_blocks_yield_events_or_value_error(is_streamed, blocks):
    def decode_body(decoder):
        if not is_streamed:
            decoder.whole(json.dumps({"output": {"message": {"content": blocks}}}).encode())
            return
        for index, block in enumerate(blocks):
            event_type, key = (b"contentBlockDelta", "delta") if index else (b"contentBlockStart", "start")
            decoder.frame(event_type, json.dumps({key: block}).encode())
        decoder.frame(b"contentBlockStop", b"{}")

    assert_decoder_invariants(bedrock_converse.CODEC, decode_body)
