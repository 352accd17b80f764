"""The workloads of the comparison. Every library sends the same requests, and each reply is checked."""

import socket
from collections import namedtuple
from functools import partial
from time import process_time

from .. import conversation
from ..constants import ALL_PROTOCOLS, MAIN_PROTOCOLS, WARMUP_PROMPT, build_deltas, build_script_url
from ..measurement import start_cpu_timer

_DELTA_COUNT = 10
_CONCURRENT_DELTA_COUNT = 25
_GENERATION_DELTA_COUNT = 200
_WARMUP_REQUEST_COUNT = 12

# `measure_workload` returns CPU seconds per `unit`. `target_speedup` is the minimum ratio of the fastest
# peer's CPU time to modelport's.
Workload = namedtuple("Workload", "measure_workload unit target_speedup protocols", defaults=[ALL_PROTOCOLS])


class WorkloadContext:
    """One library on one protocol. `scale` reduces the number of timed requests."""

    def __init__(self, library_class, caller, server_url, protocol, scale):
        self.caller = caller
        self.build_url = partial(build_script_url, server_url, protocol)
        self._create_library = lambda url: library_class(protocol, url, caller.is_async)
        self._scale = scale

    def create_client(self, script_name, **sizes):
        """Return a client for one server script, and a one-line prompt in its types."""
        client = self._create_library(self.build_url(script_name, **sizes))
        return client, [client.builder.build_user_message(conversation.USER_PROMPT)]

    async def measure_requests(
        self, client, build_messages, tools, *, delta_count, warmup_count, request_count
    ):
        """Return the CPU seconds per request, after a warm-up. `build_messages` accepts the index."""
        request_count = max(1, round(request_count * self._scale))
        replies = [
            await self.caller.collect_deltas(client, build_messages(index), tools)
            for index in range(warmup_count)
        ]
        start_cpu_s = start_cpu_timer()
        replies += [
            await self.caller.collect_deltas(client, build_messages(warmup_count + index), tools)
            for index in range(request_count)
        ]
        elapsed_s = process_time() - start_cpu_s
        check_replies(client, replies, delta_count)
        return elapsed_s / request_count


def check_replies(client, replies, delta_count, join_text=None):
    """Raise `ValueError` unless each reply has the complete text."""
    expected = "".join(build_deltas(delta_count))
    for received_deltas in replies:
        if (text := (join_text or client.join_text)(received_deltas)) != expected:
            raise ValueError(
                f"Expected a reply of {len(expected)} characters, got {len(text)}: {text[:40]!r}"
            )


async def measure_cold_start(context):
    """Return the CPU seconds from the start of the process to the end of its first reply."""
    client, prompt = context.create_client("text", delta_count=_DELTA_COUNT)
    check_replies(client, [await context.caller.collect_deltas(client, prompt, [])], _DELTA_COUNT)
    return process_time()


async def measure_small_request(context):
    client, prompt = context.create_client("text", delta_count=_DELTA_COUNT)
    return await context.measure_requests(
        client,
        lambda _: prompt,
        [],
        delta_count=_DELTA_COUNT,
        warmup_count=_WARMUP_REQUEST_COUNT,
        request_count=40,
    )


async def measure_burst(context, delta_count=5000):
    client, prompt = context.create_client("text", delta_count=delta_count)
    await context.caller.collect_deltas(client, [client.builder.build_user_message(WARMUP_PROMPT)], [])
    return (
        await context.measure_requests(
            client, lambda _: prompt, [], delta_count=delta_count, warmup_count=0, request_count=1
        )
        / delta_count
    )


async def measure_paced_stream(context):
    """Return the CPU seconds per delta of one stream whose deltas arrive in separate reads."""
    client, prompt = context.create_client("generation", delta_count=_GENERATION_DELTA_COUNT)
    await context.caller.collect_deltas(client, [client.builder.build_user_message(WARMUP_PROMPT)], [])
    request_s = await context.measure_requests(
        client, lambda _: prompt, [], delta_count=_GENERATION_DELTA_COUNT, warmup_count=0, request_count=2
    )
    return request_s / _GENERATION_DELTA_COUNT


async def measure_complete_reply(context, request_count=3):
    """Return the CPU seconds per call for a complete reply, which the server generates token by token."""
    client, prompt = context.create_client("generation", delta_count=_GENERATION_DELTA_COUNT)
    for _ in range(_WARMUP_REQUEST_COUNT):
        await context.caller.generate_reply(client, [client.builder.build_user_message(WARMUP_PROMPT)])
    start_cpu_s = start_cpu_timer()
    replies = [await context.caller.generate_reply(client, prompt) for _ in range(request_count)]
    elapsed_s = process_time() - start_cpu_s
    check_replies(
        client, [[client.get_reply_text(reply)] for reply in replies], _GENERATION_DELTA_COUNT, "".join
    )
    return elapsed_s / request_count


async def measure_history(context, turn_count, request_count, is_stored=False):
    """Return the CPU seconds per request with a growing history, or with `is_stored` one loaded from JSON."""
    client, prompt = context.create_client(
        "text", delta_count=_DELTA_COUNT, turn_count=turn_count, tool_count=conversation.TOOL_COUNT
    )
    builder, warmup_count = client.builder, 2 if turn_count < 1000 else 1
    tools = [
        builder.build_tool(conversation.build_tool_spec(index)) for index in range(conversation.TOOL_COUNT)
    ]
    tool_turns = [
        conversation.build_turn(index) for index in range(turn_count + warmup_count + request_count)
    ]
    messages = prompt + [
        message for turn in tool_turns[: turn_count - 1] for message in builder.build_turn(turn)
    ]

    def extend_history(index):
        messages.extend(builder.build_turn(tool_turns[turn_count - 1 + index]))
        return messages

    def serialize_history(index):
        """Return a serialized history that shares no message with other histories, as for distinct users."""
        first_turn_index = (index + 1) * 10 * turn_count
        history = [builder.build_user_message(f"{conversation.USER_PROMPT} Ticket {index}.")]
        for turn_index in range(first_turn_index, first_turn_index + turn_count):
            history += builder.build_turn(conversation.build_turn(turn_index))
        return client.dump_history(history)

    stored_histories = (
        [serialize_history(index) for index in range(warmup_count + request_count)] if is_stored else []
    )
    build_messages = (
        (lambda index: client.load_history(stored_histories[index])) if is_stored else extend_history
    )
    return await context.measure_requests(
        client,
        build_messages,
        tools,
        delta_count=_DELTA_COUNT,
        warmup_count=warmup_count,
        request_count=request_count,
    )


async def measure_concurrent_streams(context, stream_count=300):
    """Return the CPU seconds per delta of `stream_count` concurrent streams, including connection setup."""
    client, prompt = context.create_client("paced_stream", delta_count=_CONCURRENT_DELTA_COUNT)
    await context.caller.collect_deltas(client, [client.builder.build_user_message(WARMUP_PROMPT)], [])
    start_cpu_s = start_cpu_timer()
    replies = await context.caller.call_concurrently(client, prompt, stream_count)
    elapsed_s = process_time() - start_cpu_s
    check_replies(client, replies, _CONCURRENT_DELTA_COUNT)
    return elapsed_s / stream_count / _CONCURRENT_DELTA_COUNT


async def check_unbuffered_streaming(context, delta_count=5):
    """Return 1 if each delta was yielded before the next was sent, else 0."""
    client, messages = context.create_client("lockstep_stream", delta_count=delta_count)
    _, _, address, path = context.build_url("acknowledgement", delta_count=1).split("/", 3)
    host, port = address.split(":")

    def acknowledge_delta(delta):
        if client.join_text([delta]):
            with socket.create_connection((host, int(port))) as connection:
                connection.sendall(f"GET /{path} HTTP/1.1\r\n\r\n".encode())
                connection.recv(1024)
        return delta

    return int(
        client.join_text(await context.caller.call_with_callback(client, messages, acknowledge_delta))
        == "".join(build_deltas(delta_count))
    )


# In execution order.
COMPARISON_WORKLOADS = {
    "cold": Workload(measure_cold_start, "ms", 1.2),
    "small": Workload(measure_small_request, "µs a request", 2),
    "generate": Workload(measure_complete_reply, "µs a request", 2, MAIN_PROTOCOLS),
    "paced": Workload(measure_paced_stream, "µs a delta", 1.25, MAIN_PROTOCOLS),
    "burst": Workload(measure_burst, "µs a delta", 4),
    "history": Workload(partial(measure_history, turn_count=100, request_count=10), "µs a request", 4),
    "stored": Workload(
        partial(measure_history, turn_count=100, request_count=6, is_stored=True), "µs a request", 2
    ),
    "history-1000": Workload(partial(measure_history, turn_count=1000, request_count=2), "µs a request", 4),
    "concurrent": Workload(measure_concurrent_streams, "µs a delta", 2),
    "unbuffered": Workload(check_unbuffered_streaming, None, None),
}
