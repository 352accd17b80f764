"""The blocking backend on a platform without `select.poll`."""

import select
from types import SimpleNamespace

from modelport.adapters.http.curl import blocking
from tests.support.backends import HttpTestClient
from tests.support.server import Server, respond_with_chunks


def test_stream_is_read_with_select_only(monkeypatch):
    monkeypatch.setattr(blocking, "select", SimpleNamespace(select=select.select))
    with (
        Server(respond_with_chunks(b"first ", 0.02, b"second")) as server,
        HttpTestClient("blocking") as client,
    ):
        for _ in range(2):
            response = client.send_request(server.url, body=b"x" * 4_000_000).unwrap()
            assert b"".join(iter(lambda: client.read_chunk(response).unwrap(), b"")) == b"first second"  # noqa: B023
        assert server.connection_count == 1
