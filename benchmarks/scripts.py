"""Server scripts. Each is a factory that accepts a protocol and sizes, and returns a request handler."""

import asyncio
import json
import re
from functools import cache
from importlib import import_module

from .constants import MODEL_BY_PROTOCOL, RESULT_MARKER, TOOL_MARKER, WARMUP_PROMPT, build_deltas

ACKNOWLEDGEMENT_TIMEOUT_S = 1.0
_FRAGMENT_SIZE_BYTES = 20
_PACED_DELTA_INTERVAL_S = 0.04
_TOKEN_INTERVAL_S = 0.003
_STREAM_FLAG_PATTERN = re.compile(rb'"stream": ?true')
_GOLDEN_RATIO = 0.6180339887


class IncompleteRequestError(Exception):
    """The request has fewer turns or tools than the script requires."""


def load_stream_builders(protocol):
    """Return the test suite's stream builders for `protocol`."""
    return import_module(f"tests.support.streams.{protocol.replace('-', '_')}")


def _encode_http_chunks(protocol, **content):
    """Encode each frame as an HTTP chunk. The model id is real, because peers look it up."""
    model_field = b'"model": "%b"' % MODEL_BY_PROTOCOL[protocol][1].encode()
    frames = (
        frame.replace(b'"model": "m"', model_field)
        for frame in load_stream_builders(protocol).encode_reply(**content)
    )
    return [*(b"%x\r\n%b\r\n" % (len(frame), frame) for frame in frames), b"0\r\n\r\n"]


def _build_write_payloads(protocol, delta_count):
    """Join the chunks so that each write ends with a delta. The final write contains the remainder."""
    write_payloads = [b""]
    for chunk in _encode_http_chunks(protocol, text=build_deltas(delta_count)):
        write_payloads[-1] += chunk
        if b'" w%d"' % (len(write_payloads) - 1) in chunk:
            write_payloads.append(b"")
    return write_payloads


def _split_json(value):
    text = json.dumps(value)
    return [text[index : index + _FRAGMENT_SIZE_BYTES] for index in range(0, len(text), _FRAGMENT_SIZE_BYTES)]


def _make_single_write_handler(chunks):
    full_response = b"".join(chunks)

    async def handle_request(_body, send_bytes):
        send_bytes(full_response)

    return handle_request


def make_text_handler(protocol, delta_count, turn_count=0, tool_count=0):
    """Return a handler that replies in one write. It requires `turn_count` turns and `tool_count` tools."""
    warmup_response, full_response = (
        b"".join(_encode_http_chunks(protocol, text=build_deltas(count))) for count in (1, delta_count)
    )

    async def handle_request(body, send_bytes):
        if body.count(RESULT_MARKER.encode()) < turn_count or body.count(TOOL_MARKER.encode()) < tool_count:
            raise IncompleteRequestError(
                f"The request has fewer than {turn_count} turns or {tool_count} tools."
            )
        send_bytes(warmup_response if WARMUP_PROMPT.encode() in body else full_response)

    return handle_request


def make_paced_stream_handler(protocol, delta_count, concurrent_count=1):
    """Return a handler that sends a delta every 40 ms, staggered, once `concurrent_count` streams open."""
    write_payloads, barrier = _build_write_payloads(protocol, delta_count), asyncio.Barrier(concurrent_count)
    open_stream_count = 0

    async def handle_request(body, send_bytes):
        nonlocal open_stream_count
        if WARMUP_PROMPT.encode() in body:
            send_bytes(write_payloads[0] + write_payloads[-1])
            return
        open_stream_count += 1
        offset_s = open_stream_count * _GOLDEN_RATIO % 1 * _PACED_DELTA_INTERVAL_S
        await asyncio.wait_for(barrier.wait(), 60)
        await asyncio.sleep(offset_s)
        for payload in write_payloads[:-1]:
            send_bytes(payload)
            await asyncio.sleep(_PACED_DELTA_INTERVAL_S)
        send_bytes(write_payloads[-1])

    return handle_request


def _encode_non_streaming_response(protocol, text):
    """Return the non-streaming response for `text`, as HTTP chunks."""
    builders, model_id = load_stream_builders(protocol), MODEL_BY_PROTOCOL[protocol][1]
    if protocol == "openai-chat":
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        fields = {"object": "chat.completion", "choices": [choice], "usage": builders.SAMPLE_USAGE}
        document = builders.CHUNK_ENVELOPE | fields
    else:
        fields = {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}
        document = builders.MESSAGE_START_EVENT["message"] | fields
    body = json.dumps(document | {"model": model_id}).encode()
    return b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)


def make_generation_handler(protocol, delta_count):
    """Return a handler that generates a delta every 3 ms, and streams only if the request sets `stream`."""
    write_payloads = _build_write_payloads(protocol, delta_count)
    non_streaming_response = _encode_non_streaming_response(protocol, "".join(build_deltas(delta_count)))

    async def handle_request(body, send_bytes):
        interval_s = 0 if WARMUP_PROMPT.encode() in body else _TOKEN_INTERVAL_S
        if not _STREAM_FLAG_PATTERN.search(body):
            await asyncio.sleep(interval_s * delta_count)
            send_bytes(non_streaming_response, "application/json")
            return
        for payload in write_payloads[:-1]:
            send_bytes(payload)
            await asyncio.sleep(interval_s)
        send_bytes(write_payloads[-1])

    return handle_request


@cache
def _get_acknowledgement_queue():
    return asyncio.Queue()


def make_lockstep_stream_handler(protocol, delta_count):
    """Return a handler that awaits an acknowledgement of each delta. A timeout truncates the reply."""
    write_payloads = _build_write_payloads(protocol, delta_count)

    async def handle_request(_body, send_bytes):
        _get_acknowledgement_queue.cache_clear()
        acknowledgements = _get_acknowledgement_queue()
        try:
            for payload in write_payloads[:-2]:
                send_bytes(payload)
                await asyncio.wait_for(acknowledgements.get(), ACKNOWLEDGEMENT_TIMEOUT_S)
            send_bytes(write_payloads[-2])
        except TimeoutError:
            pass
        send_bytes(write_payloads[-1])

    return handle_request


def make_acknowledgement_handler(_protocol, **_sizes):
    """Return a handler that records that a client has yielded a delta of the `lockstep_stream` script."""

    async def handle_request(_body, send_bytes):
        _get_acknowledgement_queue().put_nowait(None)
        send_bytes(b"0\r\n\r\n")

    return handle_request


def make_arguments_handler(protocol, path_length):
    """Return a handler that sends, in fragments, a tool call whose `path` has `path_length` characters."""
    path = ('print("héllo")\n' * path_length)[:path_length]
    return _make_single_write_handler(
        _encode_http_chunks(protocol, calls=[("call_1", "tool_0", _split_json({"path": path}))])
    )


def make_rows_handler(protocol, row_count):
    """Return a handler that sends a JSON document with `row_count` rows, as text in fragments."""
    document = {
        "rows": [
            {"name": f"row {index}", "price": index / 4, "tags": ["a", "b"]} for index in range(row_count)
        ]
    }
    return _make_single_write_handler(_encode_http_chunks(protocol, text=_split_json(document)))


def make_loop_handler(protocol, step_count):
    """Return a handler that sends a tool call until the history has `step_count - 1` results."""

    async def handle_request(body, send_bytes):
        result_count = body.count(RESULT_MARKER.encode())
        calls = (
            [(f"call_{result_count}", "read_file", _split_json({"path": f"src/{result_count}.py"}))]
            if result_count < step_count - 1
            else []
        )
        send_bytes(b"".join(_encode_http_chunks(protocol, text=build_deltas(5), calls=calls)))

    return handle_request


SERVER_SCRIPTS = {
    factory.__name__.removeprefix("make_").removesuffix("_handler"): factory
    for factory in (
        make_text_handler,
        make_paced_stream_handler,
        make_generation_handler,
        make_lockstep_stream_handler,
        make_acknowledgement_handler,
        make_arguments_handler,
        make_rows_handler,
        make_loop_handler,
    )
}
