"""Fixtures for the servers of `scripts/servers/run.py`. With MODELPORT_TEST_STRICT, a skip is a failure."""

import os

import pytest

from tests.support.calls import CALL_FUNCTIONS


def require_env_variable(variable_suffix, skip_reason):
    value = os.environ.get(f"MODELPORT_TEST_{variable_suffix}")
    if not value:
        (pytest.fail if os.environ.get("MODELPORT_TEST_STRICT") else pytest.skip)(skip_reason)
    return value


def make_server_fixture(server_name, fixture_name):
    @pytest.fixture(name=fixture_name)
    def get_server_location():
        skip_reason = f"Requires {server_name}: run the tests through scripts/servers/run.py."
        return require_env_variable(server_name.upper(), skip_reason)

    return get_server_location


llama_url = make_server_fixture("llama", "llama_url")
aimock_url = make_server_fixture("aimock", "aimock_url")
litellm_url = make_server_fixture("litellm", "litellm_url")
npm_directory = make_server_fixture("ai", "npm_directory")
mini_swe_agent_directory = make_server_fixture("mini_swe_agent", "mini_swe_agent_directory")


@pytest.fixture
def local_engine():
    require_env_variable(
        "LOCAL", "Downloads a model: install the extra `local`, and set MODELPORT_TEST_LOCAL=1."
    )


@pytest.fixture(params=CALL_FUNCTIONS)
def call_model(request):
    return request.param
