import pytest

from tests.support.oauth import OAuthServer, make_auth_store


@pytest.fixture
def issuer():
    with OAuthServer() as server:
        yield server


@pytest.fixture
def auth_store(tmp_path):
    return make_auth_store(tmp_path)
