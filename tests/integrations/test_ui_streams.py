"""The browser encoders, on both clients. `tests/integration/test_browser.py` has the real readers."""

import asyncio
import json

import pytest

import modelport as mp
from modelport.integrations import ag_ui, vercel_ui
from modelport.testing import Call, HttpError, Output, ScriptedModel
from tests.support.ui_streams import open_approval_stream, open_failing_stream, open_tool_stream

parametrize_encoders = pytest.mark.parametrize(
    "encode_stream", [vercel_ui.encode_stream, ag_ui.encode_stream]
)


def parse_frames(frames):
    return [json.loads(frame.removeprefix("data: ")) for frame in frames if frame != "data: [DONE]\n\n"]


@parametrize_encoders
def test_async_and_sync_streams_encode_same_event_types(encode_stream):
    async def read_frames():
        return [frame async for frame in encode_stream(open_tool_stream(mp.AsyncLLM))]

    sync_frames, async_frames = list(encode_stream(open_tool_stream())), asyncio.run(read_frames())
    assert [record["type"] for record in parse_frames(sync_frames)] == [
        record["type"] for record in parse_frames(async_frames)
    ]
    assert all(frame.count("\n") == 2 and "\r" not in frame for frame in async_frames)


@parametrize_encoders
@pytest.mark.parametrize(
    ("open_stream", "error_detail"), [(open_failing_stream, "Cluster 7"), (open_tool_stream, "/srv/private")]
)
def test_error_text_is_sent_only_with_format_error(encode_stream, open_stream, error_detail):
    assert error_detail not in "".join(encode_stream(open_stream()))
    assert error_detail in "".join(encode_stream(open_stream(), format_error=str))


@parametrize_encoders
def test_closing_the_generator_closes_the_stream(encode_stream):
    stream = open_tool_stream()
    frames = encode_stream(stream)
    next(frames), next(frames)
    frames.close()
    assert isinstance(stream.result().failure(), mp.Aborted)

    async def close_after_two_frames():
        stream = open_tool_stream(mp.AsyncLLM)
        frames = encode_stream(stream)
        await anext(frames), await anext(frames)
        await frames.aclose()
        return await stream.result()

    assert isinstance(asyncio.run(close_after_two_frames()).failure(), mp.Aborted)


def test_only_deferred_calls_interrupt_an_ag_ui_run():
    stream = open_approval_stream()
    outcome = parse_frames(ag_ui.encode_stream(stream))[-1]["outcome"]
    assert [call.name for call in stream.deferred_calls] == ["get_weather"]
    assert [interrupt["toolCallId"] for interrupt in outcome["interrupts"]] == [stream.deferred_calls[0].id]


@parametrize_encoders
def test_compaction_is_sent_without_its_summary(encode_stream, monkeypatch):
    event = mp.Compacted(900, 100, "Private summary", mp.Usage(), None)
    monkeypatch.setattr(mp.Stream, "__iter__", lambda _: iter([event]))
    text = "".join(encode_stream(open_tool_stream()))
    assert '{"tokensBefore":900,"tokensAfter":100}' in text and "Private" not in text


@parametrize_encoders
def test_non_stream_argument_is_rejected(encode_stream):
    with pytest.raises(mp.InvalidRequest, match="got list"):
        encode_stream([])


@pytest.mark.parametrize("model", ["deepseek/deepseek-chat", "openai/gpt-5"])
def test_block_ids_are_unique_across_steps_and_restarts(model):
    failing_turn = [mp.Reasoning("Hmm."), "Discarded", HttpError(529, "Busy")]
    invalid_output = (
        Call("structured_output", {"value": "x"}, id="call_0") if model != "openai/gpt-5" else "x"
    )
    scripted_model = ScriptedModel(
        failing_turn, failing_turn, invalid_output, failing_turn, invalid_output, Output(1)
    )
    stream = mp.LLM(scripted_model.layer()).stream(mp.Request("Hi", model=model, output=int), restart=True)
    block_ids = [event.id for event in stream if event.type in ("text-start", "reasoning-start")]
    assert len(set(block_ids)) == len(block_ids) == 9
