import contextlib
import hashlib
import select
import socket

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization

from modelport.adapters.http.environment import select_proxy
from modelport.adapters.http.url import parse_url
from modelport.domain.errors import InitError
from tests.support.backends import HttpTestClient
from tests.support.server import Server, respond_with_body

OK_HANDLER = respond_with_body(b"ok")
PROXY_URL = "http://127.0.0.1:3128"
# Only a proxy on loopback receives this name, so it is never resolved.
REMOTE_URL = "http://model.test"


def handle_connect_tunnel(exchange):
    """Handle a CONNECT request as a proxy, tunnelling only to loopback."""
    with socket.create_connection(("127.0.0.1", int(exchange.path.rpartition(":")[2]))) as upstream_socket:
        exchange.write_headers(200, {"x-proxy": "1"})
        peer_by_socket = {upstream_socket: exchange.socket, exchange.socket: upstream_socket}
        with contextlib.suppress(OSError):
            while chunk := (ready_socket := select.select(peer_by_socket, [], [])[0][0]).recv(65536):
                peer_by_socket[ready_socket].sendall(chunk)
    raise ConnectionAbortedError


def fetch_url(client_kind, env, url, **request_fields):
    with HttpTestClient(client_kind, env) as client:
        return client.fetch_response(url, **request_fields)


def test_untrusted_ca_is_rejected_with_hint(client_kind, certificate_authority):
    with Server(OK_HANDLER, tls=certificate_authority.make_server_context()) as server:
        error = fetch_url(client_kind, {}, server.url).failure()
    assert "SSL_CERT_FILE" in str(error)
    assert (error.retryable, server.requests) == (False, [])


def test_certificate_hostname_mismatch_is_rejected(client_kind, certificate_authority):
    with Server(OK_HANDLER, tls=certificate_authority.make_server_context("other.test")) as server:
        assert "verification failed" in str(
            fetch_url(client_kind, certificate_authority.env, server.url).failure()
        )


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_private_ca_is_trusted_from_file(client_kind, certificate_authority, variable):
    with Server(OK_HANDLER, tls=certificate_authority.make_server_context()) as server:
        assert (
            fetch_url(client_kind, {variable: certificate_authority.env["SSL_CERT_FILE"]}, server.url)
            .unwrap()
            .body
            == b"ok"
        )


@pytest.mark.parametrize("variable", ["SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"])
def test_private_ca_is_trusted_from_hashed_directory(client_kind, certificate_authority, tmp_path, variable):
    # OpenSSL names the file after the SHA-1 of the subject's fields, in lower case.
    subject = x509.load_pem_x509_certificate(certificate_authority.ca.cert_pem.bytes()).subject
    lowercase_subject = x509.Name(
        [x509.NameAttribute(component.oid, component.value.lower()) for component in subject]
    )
    digest = hashlib.sha1(lowercase_subject.public_bytes()[2:]).digest()
    certificate_authority.ca.cert_pem.write_to_path(tmp_path / f"{digest[3::-1].hex()}.0")
    with Server(OK_HANDLER, tls=certificate_authority.make_server_context()) as server:
        assert fetch_url(client_kind, {variable: str(tmp_path)}, server.url).unwrap().body == b"ok"


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "MODELPORT_CLIENT_CERT"])
@pytest.mark.parametrize("file_name", ["missing.pem", "invalid.pem"])
def test_missing_or_invalid_file_error_includes_env_var(
    client_kind, certificate_authority, tmp_path, variable, file_name
):
    (tmp_path / "invalid.pem").write_text("not a certificate")
    with Server(OK_HANDLER, tls=certificate_authority.make_server_context()) as server:
        error = fetch_url(
            client_kind, {**certificate_authority.env, variable: str(tmp_path / file_name)}, server.url
        ).failure()
    assert isinstance(error, InitError)
    assert variable in str(error)


def test_client_certificate_loads_from_single_file_or_encrypted_key(
    client_kind, certificate_authority, tmp_path
):
    client_cert = certificate_authority.ca.issue_cert("client.test")
    client_cert.private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    client_cert.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    private_key = serialization.load_pem_private_key(client_cert.private_key_pem.bytes(), None)
    key_format = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8)
    (tmp_path / "key.pem").write_bytes(
        private_key.private_bytes(*key_format, serialization.BestAvailableEncryption(b"pw"))
    )
    combined_pem_env = {**certificate_authority.env, "MODELPORT_CLIENT_CERT": str(tmp_path / "both.pem")}
    separate_key_env = {
        **combined_pem_env,
        "MODELPORT_CLIENT_CERT": f"{tmp_path}/cert.pem",
        "MODELPORT_CLIENT_KEY": f"{tmp_path}/key.pem",
    }
    with Server(
        OK_HANDLER, tls=certificate_authority.make_server_context(requires_client_cert=True)
    ) as server:
        assert fetch_url(client_kind, combined_pem_env, server.url).unwrap().body == b"ok"
        assert (
            fetch_url(client_kind, {**separate_key_env, "MODELPORT_CLIENT_KEY_PASSWORD": "pw"}, server.url)
            .unwrap()
            .body
            == b"ok"
        )
        assert "MODELPORT_CLIENT_KEY_PASSWORD" in str(
            fetch_url(client_kind, separate_key_env, server.url).failure()
        )
        assert f"127.0.0.1:{server.port}" in str(
            fetch_url(client_kind, certificate_authority.env, server.url).failure()
        )
    assert len(server.requests) == 2


@pytest.mark.parametrize("is_tls_proxy", [False, True])
def test_https_tunnel_separates_proxy_and_server_credentials(
    client_kind, certificate_authority, is_tls_proxy
):
    proxy = Server(
        handle_connect_tunnel, tls=certificate_authority.make_server_context() if is_tls_proxy else None
    )
    with (
        proxy,
        Server(
            respond_with_body(b"ok", 201), tls=certificate_authority.make_server_context("model.test")
        ) as server,
    ):
        env = {**certificate_authority.env, "HTTPS_PROXY": proxy.url.replace("//", "//me:p%40ss@")}
        response = fetch_url(
            client_kind, env, f"https://model.test:{server.port}", headers={"x-key": "k"}
        ).unwrap()
    assert (response.status, response.headers, response.body) == (201, {"content-length": "2"}, b"ok")
    assert proxy.requests[0].headers["proxy-authorization"] == "Basic bWU6cEBzcw=="
    assert "x-key" not in proxy.requests[0].headers
    assert "proxy-authorization" not in server.requests[0].headers


def test_unencrypted_http_uses_proxy_unless_host_is_loopback(client_kind):
    with (
        Server(respond_with_body(b"proxied")) as proxy,
        Server(OK_HANDLER) as server,
        HttpTestClient(client_kind, {"http_proxy": proxy.url}) as client,
    ):
        bodies = [client.fetch_response(url).unwrap().body for url in (REMOTE_URL, server.url, REMOTE_URL)]
    assert bodies == [b"proxied", b"ok", b"proxied"]
    assert proxy.requests[0].path == f"{REMOTE_URL}/"


def test_proxy_rejection_error_includes_proxy_without_password(client_kind):
    with Server(respond_with_body(b"", 407)) as proxy:
        env = {"ALL_PROXY": proxy.url.replace("//", "//me:se/c@ret#@")}
        error = fetch_url(client_kind, env, "https://model.test").failure()
    assert all(component in str(error) for component in ("407", proxy.url, "ALL_PROXY"))
    assert "ret#" not in repr(error)
    assert not error.retryable


def test_only_supplied_environment_is_read(client_kind, certificate_authority, monkeypatch):
    with (
        Server(respond_with_body(b"proxied")) as proxy,
        Server(OK_HANDLER) as http_server,
        Server(OK_HANDLER, tls=certificate_authority.make_server_context()) as https_server,
    ):
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("SSL_CERT_FILE", certificate_authority.env["SSL_CERT_FILE"])
        monkeypatch.setenv("no_proxy", "")
        assert fetch_url(client_kind, {}, http_server.url).unwrap().body == b"ok"
        assert "verification failed" in str(fetch_url(client_kind, {}, https_server.url).failure())
        monkeypatch.setenv("no_proxy", "*")
        assert fetch_url(client_kind, {"HTTP_PROXY": proxy.url}, REMOTE_URL).unwrap().body == b"proxied"


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_exempt"),
    [
        ("*", "a.test", True),
        ("x.test, A.TEST", "api.a.test", True),
        (".a.test", "a.test", True),
        ("*.a.test", "api.a.test", True),
        ("a.test", "nota.test", False),
        ("a.test:443", "a.test", True),
        ("a.test:8443", "a.test", False),
        ("192.0.2.0/24", "192.0.2.9", True),
        ("127.0.0.0/8", "a.test", False),
        ("2001:db8::1", "[2001:db8::1]", True),
        ("[2001:db8::1]:443", "[2001:db8::1]", True),
        (",,[,:,.", "a.test", False),
    ],
)
def test_no_proxy_matches_domains_ports_and_networks(no_proxy, host, is_exempt):
    proxy = select_proxy(parse_url(f"https://{host}"), {"HTTPS_PROXY": PROXY_URL, "NO_PROXY": no_proxy})
    assert (proxy is None) == is_exempt


@pytest.mark.parametrize(
    ("env", "url"),
    [
        ({"HTTP_PROXY": "127.0.0.1:3128"}, PROXY_URL),
        ({"http_proxy": PROXY_URL, "HTTP_PROXY": "other.test"}, PROXY_URL),
        ({"HTTP_PROXY": PROXY_URL, "ALL_PROXY": "other.test"}, PROXY_URL),
        ({"all_proxy": "SOCKS5H://p.test/"}, "socks5h://p.test:1080"),
        ({"HTTPS_PROXY": PROXY_URL}, None),
        ({"HTTP_PROXY": PROXY_URL, "REQUEST_METHOD": "GET"}, None),
    ],
)
def test_proxy_env_vars_follow_standard_precedence(env, url):
    proxy = select_proxy(parse_url("http://a.test"), env)
    assert (proxy and proxy.url) == url


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy", "ALL_PROXY"])
def test_only_loopback_hosts_bypass_the_proxy(variable):
    loopback_hosts = [
        "localhost",
        "LocalHost.",
        "api.localhost",
        "127.0.0.1",
        "127.9.8.7",
        "127.1",
        "0.0.0.0",
    ]
    loopback_hosts += ["[::1]", "[::]", "[::ffff:127.0.0.1]"]
    remote_hosts = ["localhost.test", "notlocalhost", "127.0.0.1.test", "192.0.2.1", "[2001:db8::1]"]
    hosts = loopback_hosts + remote_hosts
    assert [
        host for host in hosts if select_proxy(parse_url(f"https://{host}"), {variable: PROXY_URL})
    ] == remote_hosts


def test_malformed_proxy_error_includes_env_var_without_value():
    with pytest.raises(InitError) as exc_info:
        select_proxy(parse_url("http://a.test"), {"HTTP_PROXY": "ftp://me:secret@p.test"})
    error = exc_info.value
    assert "HTTP_PROXY" in str(error)
    assert "secret" not in str(error)
