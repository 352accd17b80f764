import ssl

import pytest
import trustme

from tests.support.backends import LOOP_FACTORIES, HttpTestClient


@pytest.fixture(params=LOOP_FACTORIES)
def client_kind(request):
    return request.param


@pytest.fixture
def client(client_kind):
    with HttpTestClient(client_kind) as client:
        yield client


class CertificateAuthority:
    """A private certificate authority. `env` sets `SSL_CERT_FILE` to its certificate."""

    def __init__(self, directory):
        self.ca = trustme.CA()
        self.ca.cert_pem.write_to_path(directory / "ca.pem")
        self.env = {"SSL_CERT_FILE": str(directory / "ca.pem")}

    def make_server_context(self, hostname="127.0.0.1", requires_client_cert=False):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.ca.issue_cert(hostname).configure_cert(context)
        if requires_client_cert:
            self.ca.configure_trust(context)
            context.verify_mode = ssl.CERT_REQUIRED
        return context


@pytest.fixture(scope="session")
def certificate_authority(tmp_path_factory):
    return CertificateAuthority(tmp_path_factory.mktemp("authority"))
