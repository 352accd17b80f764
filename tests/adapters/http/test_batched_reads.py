"""Batched reads of a response, over TLS, where each delta is a separate record."""

from tests.support.backends import HttpTestClient
from tests.support.server import Server, respond_with_chunks


def test_batched_reads_return_every_byte_in_few_reads(client_kind, certificate_authority):
    chunks = [b"%d," % index for index in range(400)]
    script = respond_with_chunks(*[step for chunk in chunks for step in (chunk, 0.0005)])
    with (
        Server(script, tls=certificate_authority.make_server_context()) as server,
        HttpTestClient(client_kind, certificate_authority.env) as client,
    ):
        response = client.send_request(server.url).unwrap()
        response.batch_reads(0.0)
        read_chunks = list(iter(lambda: client.read_chunk(response).unwrap(), b""))
    assert b"".join(read_chunks) == b"".join(chunks)
    assert len(read_chunks) < len(chunks) / 4


def test_batched_read_of_a_fast_response_has_a_bounded_size(client_kind):
    chunks = [bytes(256 * 1024)] * 128
    with Server(respond_with_chunks(*chunks)) as server, HttpTestClient(client_kind) as client:
        response = client.send_request(server.url).unwrap()
        response.batch_reads(0.0)
        read_sizes = [len(chunk) for chunk in iter(lambda: client.read_chunk(response).unwrap(), b"")]
    assert sum(read_sizes) == sum(map(len, chunks))
    assert max(read_sizes) < 2 * 1024 * 1024
