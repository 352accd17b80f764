"""LangChain's own `langchain-tests` suites, against a loopback server that uses Anthropic's protocol."""

import json
import re
from types import SimpleNamespace

import httpx
import pytest
from langchain_tests.integration_tests import ChatModelIntegrationTests, chat_models
from langchain_tests.unit_tests import ChatModelUnitTests

import modelport as mp
from modelport.integrations.langchain import ChatModelport
from tests.support.any_provider import make_provider_env, make_schema_example
from tests.support.frameworks import CLAUDE_MODEL_NAME, PDF_BYTES, PNG_BYTES
from tests.support.server import Server, respond_with_chunks
from tests.support.streams import anthropic_messages

pytestmark = pytest.mark.anyio

JOKE_OUTPUT = {"setup": "Why do cats purr?", "punchline": "They cannot hum."}


def handle_request(exchange):
    """Validate the request, then call the forced or first tool, or else respond with text."""
    body = exchange.json
    anthropic_messages.validate_request(body)
    prompt = json.dumps(body["messages"][-1], ensure_ascii=False)
    schemas = {tool["name"]: tool["input_schema"] for tool in body.get("tools", ())}
    if schemas and "tool_result" not in prompt:
        tool_name = body.get("tool_choice", {}).get("name") or next(iter(schemas))
        arguments = JOKE_OUTPUT if "joke" in prompt else make_schema_example(schemas[tool_name])
        if tool_name == "magic_function":
            arguments = {"input": 3}
        elif tool_name == "unicode_customer":
            arguments["customer_name"] = re.search("'(.+?)'", prompt)[1]
        frames = anthropic_messages.encode_reply(calls=[("toolu_1", tool_name, [json.dumps(arguments)])])
    else:
        frames = anthropic_messages.encode_reply(
            text=[json.dumps(JOKE_OUTPUT)] if "joke" in prompt else ["Hel", "lo."]
        )
    respond_with_chunks(*frames)(exchange)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def llm():
    with (
        Server(handle_request) as server,
        mp.LLM(mp.layers.isolated(env=make_provider_env(server.url))) as llm,
    ):
        yield llm


@pytest.fixture(autouse=True)
def replace_downloads(monkeypatch):
    """Replace the suite's downloads of sample files with local data."""

    def get_file(url, **_options):
        return httpx.Response(200, content=PDF_BYTES if url.endswith(".pdf") else PNG_BYTES)

    monkeypatch.setattr(chat_models, "httpx", SimpleNamespace(get=get_file))


# The suites request these fixtures of plugins that are disabled.
@pytest.fixture
def benchmark():
    return lambda function: function()


@pytest.fixture
def snapshot():
    return None


@pytest.fixture
def vcr():
    return None


class SuiteSettingsMixin:
    chat_model_class = ChatModelport
    model_override_value = "anthropic/claude-haiku-4-5"
    supports_anthropic_inputs = supports_json_mode = True
    supports_image_inputs = supports_image_urls = supports_image_tool_message = True
    supports_pdf_inputs = supports_pdf_tool_message = True

    @pytest.fixture(autouse=True)
    def bound_llm(self, llm):
        self._llm = llm

    @property
    def chat_model_params(self):
        return {"model": CLAUDE_MODEL_NAME, "llm": self._llm}


class TestUnitSuite(SuiteSettingsMixin, ChatModelUnitTests):
    pass


class TestIntegrationSuite(SuiteSettingsMixin, ChatModelIntegrationTests):
    pass


class TestIntegrationSuiteWithJsonSchema(SuiteSettingsMixin, ChatModelIntegrationTests):
    @property
    def structured_output_kwargs(self):
        return {"method": "json_schema"}
