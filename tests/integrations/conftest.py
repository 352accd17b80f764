"""A loopback Claude server, and a client of each class for it."""

import asyncio
from contextlib import ExitStack

import pytest

import modelport as mp
from tests.support.any_provider import make_provider_env
from tests.support.server import Server


def pytest_configure(config):
    for name in ("benchmark", "vcr"):
        config.addinivalue_line("markers", f"{name}: used by langchain-tests, for a plugin that is disabled")


@pytest.fixture(params=[mp.LLM, mp.AsyncLLM])
def start_provider(request):
    """Return a function that starts a server with the given responses, and returns it with a client."""
    with ExitStack() as stack:

        def start_server(*responses):
            server = stack.enter_context(Server(*responses))
            llm = request.param(mp.layers.isolated(env=make_provider_env(server.url)))
            stack.callback(llm.close if isinstance(llm, mp.LLM) else lambda: asyncio.run(llm.aclose()))
            return server, llm

        yield start_server
