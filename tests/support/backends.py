"""A blocking wrapper for each Http service, so that one test covers all of them."""

import asyncio
import sys
import time

from modelport.adapters.http.client import AsyncHttp, BlockingHttp
from modelport.adapters.runtime.workers import run_sync
from modelport.domain.http import HttpRequest
from modelport.effects.fetch import fetch_response


class LoopWithoutReaders(asyncio.SelectorEventLoop):
    """An event loop without `add_reader`, like the default loop on Windows."""

    def add_reader(self, *_):
        raise NotImplementedError

    add_writer = remove_reader = remove_writer = add_reader


LOOP_FACTORIES = {
    "blocking": None,
    "async": asyncio.SelectorEventLoop,
    "async-without-readers": LoopWithoutReaders,
}
if sys.platform != "win32":
    import uvloop

    LOOP_FACTORIES["uvloop"] = uvloop.new_event_loop


class HttpTestClient:
    """A blocking HTTP client. `loop_name` is a key of `LOOP_FACTORIES`."""

    def __init__(self, loop_name, env=None, transport=None, mounts=None):
        self.loop = LOOP_FACTORIES[loop_name] and LOOP_FACTORIES[loop_name]()
        self.http = (AsyncHttp if self.loop else BlockingHttp)(transport, env or {}, mounts or {})
        self.run = self.loop.run_until_complete if self.loop else run_sync

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run(self.http.aclose())
        if self.loop:
            self.loop.close()

    def send_request(self, url, timeout_s=5, abort=None, **fields):
        return self.run(self.http.send(HttpRequest(url, **fields), timeout_s=timeout_s, abort=abort))

    def fetch_response(self, url, timeout_s=5, abort=None, **fields):
        return self.run(fetch_response(self.http, HttpRequest(url, **fields), timeout_s, abort))

    def read_chunk(self, response, timeout_s=5):
        return self.run(response.read(timeout_s))

    def sleep_in_loop(self, duration_s):
        """Sleep for `duration_s`, running the event loop if there is one."""
        if self.loop:
            self.run(asyncio.sleep(duration_s))
        else:
            time.sleep(duration_s)
