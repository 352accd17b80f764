"""The lower bound: bare libcurl posts the JSON and returns bytes, with no validation, signing or decoding."""

import re

import msgspec
import pycurl

from .base import LibraryAdapter

_DELTA_TEXT_PATTERN = re.compile(rb" w\d+")


class CurlBaselineAdapter(LibraryAdapter):
    def create_client(self, url, is_async):
        self._url = f"{url}/floor"
        self._idle_handles = []
        self._is_streaming = True
        return _AsyncMulti() if is_async else None

    def iter_deltas(self, messages, tools):
        chunks = []
        curl = self._configure_handle(messages, tools, chunks.append)
        curl.perform()
        self._idle_handles.append(curl)
        return chunks

    async def iter_deltas_async(self, messages, tools):
        queue = self.client.create_queue()
        curl = self._configure_handle(messages, tools, queue.put_nowait)
        self.client.start_transfer(curl, queue)
        while chunk := await queue.get():
            yield chunk
        self._idle_handles.append(curl)

    def generate_reply(self, messages):
        self._is_streaming = False
        return self.iter_deltas(messages, []) if self.client is None else self._collect_chunks(messages)

    async def _collect_chunks(self, messages):
        return [chunk async for chunk in self.iter_deltas_async(messages, [])]

    def get_reply_text(self, chunks):
        return self.join_text(chunks)

    def join_text(self, received_deltas):
        # The Responses protocol repeats the text in its final events.
        body = b"".join(received_deltas).partition(b"response.output_text.done")[0]
        return b"".join(_DELTA_TEXT_PATTERN.findall(body)).decode()

    def _configure_handle(self, messages, tools, write_callback):
        try:
            curl = self._idle_handles.pop()
        except IndexError:
            curl = pycurl.Curl()
            curl.setopt(pycurl.URL, self._url)
            curl.setopt(pycurl.HTTPHEADER, ["content-type: application/json", "expect:"])
        body = {"messages": messages, "tools": tools, "stream": self._is_streaming}
        curl.setopt(pycurl.POSTFIELDS, msgspec.json.encode(body))
        curl.setopt(pycurl.WRITEFUNCTION, write_callback)
        return curl


class _AsyncMulti:
    """libcurl's multi interface on the running event loop."""

    def __init__(self):
        import asyncio

        self.create_queue = asyncio.Queue
        self._loop = asyncio.get_running_loop()
        self._queues = {}
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._update_watchers)

    def start_transfer(self, curl, queue):
        self._queues[curl] = queue
        self._multi.add_handle(curl)
        self._process_socket(pycurl.SOCKET_TIMEOUT)

    def _process_socket(self, fd):
        if self._multi.socket_action(fd, 0)[1] < len(self._queues):
            _, completed_handles, failures = self._multi.info_read()
            for curl in [*completed_handles, *(failure[0] for failure in failures)]:
                self._multi.remove_handle(curl)
                self._queues.pop(curl).put_nowait(b"")
        if self._multi.timeout() == 0:
            self._loop.call_soon(self._process_socket, pycurl.SOCKET_TIMEOUT)

    def _update_watchers(self, event, fd, *_):
        self._loop.remove_reader(fd)
        self._loop.remove_writer(fd)
        if event in (pycurl.POLL_IN, pycurl.POLL_INOUT):
            self._loop.add_reader(fd, self._process_socket, fd)
        if event in (pycurl.POLL_OUT, pycurl.POLL_INOUT):
            self._loop.add_writer(fd, self._process_socket, fd)
