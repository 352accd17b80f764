"""Concurrent calls against a rate-limited loopback server: `python -m benchmarks.rate_limit`.

Each library runs in a worker process that also runs the server. docs/benchmarks.md describes the method.
"""

import asyncio
import math
import time
from collections import Counter

from .recovery import (
    AGENT_FACTORIES,
    JSON_RESPONSE_HEAD_TEMPLATE,
    REPLY_TEXT,
    encode_completion,
    run_cases,
    start_server,
)

_REQUESTS_PER_WINDOW = 20
_WINDOW_S = 1
_RATE_LIMIT_BODY = (
    b'{"error": {"message": "Rate limit reached.", "type": "requests", "code": "rate_limit_exceeded"}}'
)


class RateLimitedServer:
    """A Chat Completions server with a fixed window and OpenAI's rate limit headers."""

    def __init__(self):
        self._window_end_s = 0
        self._remaining_request_count = 0
        self.rejection_count = 0

    def build_response(self, _body):
        now_s = time.monotonic()
        if now_s >= self._window_end_s:
            self._window_end_s, self._remaining_request_count = now_s + _WINDOW_S, _REQUESTS_PER_WINDOW
        reset_s = self._window_end_s - now_s
        if self._remaining_request_count:
            self._remaining_request_count -= 1
            message = {"role": "assistant", "content": REPLY_TEXT}
            head_lines = ["200 OK"]
            response_body = encode_completion("chat.completion", message=message, finish_reason="stop")
        else:
            self.rejection_count += 1
            head_lines, response_body = (
                ["429 Too Many Requests", f"retry-after: {math.ceil(reset_s)}"],
                _RATE_LIMIT_BODY,
            )
        head_lines += [
            f"x-ratelimit-limit-requests: {_REQUESTS_PER_WINDOW}",
            f"x-ratelimit-remaining-requests: {self._remaining_request_count}",
            f"x-ratelimit-reset-requests: {math.ceil(reset_s * 1000)}ms",
        ]
        return JSON_RESPONSE_HEAD_TEMPLATE % (
            "\r\n".join(head_lines).encode(),
            len(response_body),
        ) + response_body, True


async def measure_rate_limited_calls(library, retry_count, is_warm, call_count):
    """Return the counts of successful calls, 429 responses and errors by type, and the elapsed seconds."""

    async def get_time() -> str:
        """Return the time."""
        return "12:00"

    server = RateLimitedServer()
    listener, url = await start_server(server.build_response)
    call_model = AGENT_FACTORIES[library](url, get_time, 1, is_streaming=False, retry_count=retry_count)
    if is_warm:
        await call_model("Warm-up")
    started_at = time.monotonic()
    calls = (call_model(f"Question {index}") for index in range(call_count))
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    listener.close()
    return {
        "finished": outcomes.count(REPLY_TEXT),
        "rejections": server.rejection_count,
        "elapsed_s": round(time.monotonic() - started_at, 1),
        "errors": Counter(type(outcome).__name__ for outcome in outcomes if outcome != REPLY_TEXT),
    }


if __name__ == "__main__":
    cases = [
        {"retry_count": retry_count, "is_warm": is_warm, "call_count": 200}
        for retry_count in (2, 10)
        for is_warm in (False, True)
    ]
    run_cases(__spec__.name, measure_rate_limited_calls, cases)
