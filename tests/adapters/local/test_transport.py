"""The local transport under both clients, with a scripted engine."""

import asyncio
import threading

import attrs
import pytest

import modelport as mp
from modelport.adapters.local.transport import KEEP_ALIVE_FRAME, LocalTransport
from modelport.adapters.plugins.fixed import FixedPlugins
from modelport.domain.wire.sse import DONE_EVENT
from tests.support.calls import encode_sse, make_custom_layer, parametrize_clients

TEXT_FRAME = encode_sse({"choices": [{"delta": {"content": "Hi"}}]})
FINISH_FRAME = encode_sse({"choices": [{"delta": {}, "finish_reason": "stop"}]}) + DONE_EVENT


def make_local_layer(generate_frames, **options):
    return make_custom_layer(transport=LocalTransport({}, generate_frames), **options)


class InfiniteFrameGenerator:
    def __init__(self):
        self.close_event = threading.Event()

    def __call__(self, _body, _env, stop_event):
        try:
            while True:
                yield TEXT_FRAME
                stop_event.wait(0.01)
        finally:
            self.close_event.set()


@parametrize_clients
def test_download_is_exempt_from_header_and_chunk_timeouts(call_client):
    def generate_delayed_frames(_body, _env, stop_event):
        stop_event.wait(1.1)
        yield from (TEXT_FRAME, FINISH_FRAME)

    assert (
        mp.unwrap(
            call_client(make_local_layer(generate_delayed_frames, headerTimeout=100, chunkTimeout=300))[1]
        ).text
        == "Hi"
    )


@parametrize_clients
def test_stalled_engine_times_out_after_load(call_client):
    def simulate_stall(_body, _env, stop_event):
        yield KEEP_ALIVE_FRAME
        stop_event.wait()

    error = call_client(make_local_layer(simulate_stall, chunkTimeout=150), mp.Request("Hello", retries=0))[
        1
    ].failure()
    assert isinstance(error, mp.Timeout)


@parametrize_clients
def test_abort_during_download_ends_call_and_notifies_worker(call_client):
    abort, worker_stopped_event = mp.Abort(), threading.Event()

    def simulate_download(_body, _env, stop_event):
        abort.abort()
        stop_event.wait()
        worker_stopped_event.set()
        yield TEXT_FRAME

    assert call_client(make_local_layer(simulate_download), abort=abort)[1].failure().kind == "aborted"
    assert worker_stopped_event.wait(10)


@parametrize_clients
def test_typed_error_preserves_kind_and_partial_text(call_client):
    def generate_frame_then_raise(_body, _env, _stop_event):
        yield TEXT_FRAME
        raise mp.ContextOverflow("Context exceeded.")

    error = call_client(make_local_layer(generate_frame_then_raise))[1].failure()
    assert (error.kind, str(error), error.partial.text) == ("context_overflow", "Context exceeded.", "Hi")


def test_early_stream_exit_stops_engine():
    engine = InfiniteFrameGenerator()
    with mp.LLM(make_local_layer(engine)) as llm:
        with llm.stream("Hello") as stream:
            assert next(stream.text()) == "Hi"
        assert engine.close_event.wait(10)


def test_task_cancellation_stops_engine():
    engine = InfiniteFrameGenerator()

    async def main():
        async with mp.AsyncLLM(make_local_layer(engine)) as llm:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(llm.generate("Hello"), 0.5)
            return await asyncio.to_thread(engine.close_event.wait, 10)

    assert asyncio.run(main())


def test_engine_does_not_block_event_loop():
    async def main():
        loop, release_event = asyncio.get_running_loop(), threading.Event()

        def generate_frames_after_event(_body, _env, _stop_event):
            loop.call_soon_threadsafe(release_event.set)
            assert release_event.wait(10)
            yield from (TEXT_FRAME, FINISH_FRAME)

        async with mp.AsyncLLM(make_local_layer(generate_frames_after_event)) as llm:
            return await llm.generate("Hello")

    assert mp.unwrap(asyncio.run(main())).text == "Hi"


@parametrize_clients
def test_client_mounts_transport_and_unknown_option_error_lists_valid_options(call_client):
    layer = attrs.evolve(mp.layers.isolated(), plugins=FixedPlugins(local_model=True))
    error = call_client(layer, mp.Request("Hello", options={"mirostat": 2}))[1].failure()
    assert error.kind == "invalid_request"
    assert "`mirostat`" in str(error)
    assert "repetition_penalty" in str(error)


def test_missing_extra_error_includes_install_hint():
    with mp.LLM(mp.layers.isolated()) as llm:
        error = llm.generate(mp.Request("Hello", model="local/some/model")).failure()
    assert error.kind == "init_error"
    assert "`local` extra" in str(error) and '"mistralrs>=' in str(error)
