"""The LiteLLM-compatible module, against mock transports and loopback servers."""

import asyncio
import copy
import json
import pickle
import subprocess
import sys

import httpx
import openai
import pydantic
import pytest

import modelport as mp
from modelport.integrations import litellm
from modelport.integrations.litellm import utils
from tests.support.calls import ScriptedTransport
from tests.support.server import STALL_STEP, Server, respond_with_chunks, wait_until
from tests.support.streams import anthropic_messages, openai_chat

CLAUDE_MODEL_NAME = "claude-sonnet-4-5"
USER_MESSAGES = [{"role": "user", "content": "Hello"}]
FUNCTION_TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
THINKING_OPTION = {"type": "enabled", "budget_tokens": 2000}
CLAUDE_TEXT_BODY = b"".join(anthropic_messages.encode_reply(text=["Hel", "lo"]))
CLAUDE_TOOL_CALL_BODY = b"".join(
    anthropic_messages.encode_reply(reasoning=["Hm."], calls=[("call_1", "look", ['{"a"', ": 1}"])])
)
CHAT_TEXT_BODY = b"".join(openai_chat.encode_reply(text=["Hi"]))
API_KEY_ENV = dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GROQ_API_KEY"), "key-from-env")


@pytest.fixture(autouse=True)
def reset_module(monkeypatch):
    monkeypatch.setattr(utils, "_registered_models", {})
    litellm.set_client(mp.LLM(mp.layers.isolated()))
    yield
    litellm.set_client(None)


def install_scripted_transport(*responses, client_class=mp.LLM, env=API_KEY_ENV):
    transport = ScriptedTransport(*responses)
    litellm.set_client(client_class(mp.layers.isolated(env=env, transport=transport)))
    return transport


def make_error_responder(status, message="Rejected."):
    return lambda: httpx.Response(status, json={"error": {"message": message}}, headers={"retry-after": "0"})


def run_async_completion(*arguments, **keywords):
    async def await_completion():
        response = await litellm.acompletion(*arguments, **keywords)
        return [chunk async for chunk in response] if keywords.get("stream") else response

    return asyncio.run(await_completion())


@pytest.fixture(params=[litellm.completion, run_async_completion], ids=["sync", "async"])
def create_completion(request):
    return request.param


@pytest.mark.parametrize("client_class", [mp.LLM, mp.AsyncLLM])
def test_each_client_class_supports_sync_and_async_calls(create_completion, client_class):
    install_scripted_transport(CLAUDE_TEXT_BODY, client_class=client_class)
    response = create_completion(CLAUDE_MODEL_NAME, USER_MESSAGES)
    assert response.choices[0].message.content == response["choices"][0]["message"]["content"] == "Hello"
    expected_cost = sum(litellm.cost_per_token(CLAUDE_MODEL_NAME, usage_object=response.usage))
    assert litellm.completion_cost(response) == pytest.approx(expected_cost) != 0


def test_derived_client_options_apply_to_sync_and_async_calls(create_completion):
    transport = ScriptedTransport(CLAUDE_TEXT_BODY)
    llm = mp.LLM(mp.layers.isolated(transport=transport), f"anthropic/{CLAUDE_MODEL_NAME}")
    litellm.set_client(llm.with_options(api_key="tenant-key"))
    create_completion(CLAUDE_MODEL_NAME, USER_MESSAGES)
    assert transport.requests[0].headers["x-api-key"] == "tenant-key"


def test_response_round_trips_through_copy_pickle_and_json():
    install_scripted_transport(CLAUDE_TOOL_CALL_BODY)
    response = litellm.completion(CLAUDE_MODEL_NAME, USER_MESSAGES, tools=FUNCTION_TOOLS)
    for clone in (copy.copy(response), copy.deepcopy(response), pickle.loads(pickle.dumps(response))):
        assert (clone, clone._hidden_params) == (response, response._hidden_params)
    assert json.loads(response.model_dump_json()) == response.json() == response.dict()
    restored_response = litellm.ModelResponse(**response.model_dump())
    assert restored_response == response
    assert litellm.completion_cost(restored_response) == response._hidden_params["response_cost"]
    assert "content" not in response.choices[0].message.model_dump(exclude_none=True)
    assert response.model_copy(update={"id": "other"}).id != response.id


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("convert_message", [lambda message: message, dict, litellm.Message.model_dump])
def test_appended_message_preserves_signed_reasoning(create_completion, convert_message, stream):
    install_scripted_transport(CLAUDE_TOOL_CALL_BODY)
    response = create_completion(
        CLAUDE_MODEL_NAME, USER_MESSAGES, tools=FUNCTION_TOOLS, thinking=THINKING_OPTION, stream=stream
    )
    message = (litellm.stream_chunk_builder(response) if stream else response).choices[0].message
    assert json.loads(message.tool_calls[0].function.arguments) == {"a": 1}
    transport = install_scripted_transport(CLAUDE_TEXT_BODY)
    history = [
        *USER_MESSAGES,
        convert_message(message),
        {"role": "tool", "tool_call_id": "call_1", "content": "Done."},
    ]
    create_completion(CLAUDE_MODEL_NAME, history, tools=FUNCTION_TOOLS, thinking=THINKING_OPTION)
    [body] = transport.bodies
    assert body["thinking"] == THINKING_OPTION
    assert body["messages"][1]["content"][0]["signature"] == anthropic_messages.REASONING_SIGNATURE


@pytest.mark.parametrize("include_usage", [False, True])
def test_assembled_stream_matches_usage_and_cost_of_unstreamed_call(create_completion, include_usage):
    install_scripted_transport(CLAUDE_TEXT_BODY)
    expected = create_completion(CLAUDE_MODEL_NAME, USER_MESSAGES)
    chunks = list(
        create_completion(
            CLAUDE_MODEL_NAME, USER_MESSAGES, stream=True, stream_options={"include_usage": include_usage}
        )
    )
    assert hasattr(chunks[-1], "usage") == include_usage
    actual = litellm.stream_chunk_builder(chunks)
    assert (actual.choices[0].message, actual.usage) == (expected.choices[0].message, expected.usage)
    assert litellm.completion_cost(actual) == litellm.completion_cost(expected)


@pytest.mark.parametrize(
    ("model_name", "expected"),
    [
        ("gpt-5", ("gpt-5", "openai")),
        (CLAUDE_MODEL_NAME, (CLAUDE_MODEL_NAME, "anthropic")),
        ("gemini/gemini-2.5-flash", ("gemini-2.5-flash", "gemini")),
        ("us.anthropic.claude-sonnet-4-6", ("us.anthropic.claude-sonnet-4-6", "bedrock")),
        ("openrouter/openai/gpt-5", ("openai/gpt-5", "openrouter")),
    ],
)
def test_model_name_selects_provider_and_catalog_entry(model_name, expected):
    assert litellm.get_llm_provider(model_name)[:2] == expected
    assert litellm.get_model_info(model_name)["litellm_provider"] == expected[1]
    assert litellm.model_cost[model_name]["input_cost_per_token"] > 0
    assert litellm.supports_function_calling(model_name)


def test_unknown_model_has_no_catalog_entry_and_raises_on_use():
    assert "unknown" not in litellm.model_cost
    assert not litellm.supports_vision("openai/unknown")
    with pytest.raises(litellm.BadRequestError, match="custom_llm_provider"):
        litellm.completion("unknown", USER_MESSAGES)
    with pytest.raises(litellm.NotFoundError, match="register_model"):
        litellm.completion_cost(model="openai/unknown", prompt="Hello")


@pytest.mark.parametrize(
    "keywords",
    [
        {"model": "openai/org/m"},
        {"model": "hosted_vllm/org/m"},
        {"model": "org/m", "custom_llm_provider": "openai"},
    ],
)
def test_api_base_selects_chat_completions(create_completion, keywords):
    transport = install_scripted_transport(CHAT_TEXT_BODY)
    keywords |= {"extra_headers": {"x-team": "a"}, "extra_body": {"min_p": 0.5}}
    create_completion(
        messages=USER_MESSAGES, api_base="http://127.0.0.1:9/v1", api_key="call-key", **keywords
    )
    [request], [body] = transport.requests, transport.bodies
    assert str(request.url) == "http://127.0.0.1:9/v1/chat/completions"
    assert (request.headers["authorization"], request.headers["x-team"]) == ("Bearer call-key", "a")
    assert (body["model"], body["min_p"]) == ("org/m", 0.5)


def test_registered_price_applies_to_calls():
    install_scripted_transport(CHAT_TEXT_BODY)
    litellm.register_model({"m": {"input_cost_per_token": 1, "output_cost_per_token": 0}})
    response = litellm.completion("hosted_vllm/m", USER_MESSAGES, api_base="http://127.0.0.1:9/v1")
    assert litellm.completion_cost(response) == response.usage.prompt_tokens > 0


@pytest.mark.parametrize("keyword", ["n", "frequency_penalty", "misspelled"])
def test_unsupported_keyword_raises_unless_drop_params_is_set(keyword, monkeypatch):
    transport = install_scripted_transport(CLAUDE_TEXT_BODY)
    with pytest.raises(litellm.UnsupportedParamsError, match=f"'{keyword}'"):
        litellm.completion(CLAUDE_MODEL_NAME, USER_MESSAGES, **{keyword: 2})
    litellm.completion(CLAUDE_MODEL_NAME, USER_MESSAGES, drop_params=True, **{keyword: 2})
    monkeypatch.setattr(litellm, "drop_params", True)
    litellm.completion(CLAUDE_MODEL_NAME, USER_MESSAGES, **{keyword: 2})
    assert [keyword in body for body in transport.bodies] == [False, False]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("status", "message", "error_class"),
    [
        (400, "Rejected.", litellm.BadRequestError),
        (400, "prompt is too long: 300000 tokens > 200000 maximum", litellm.ContextWindowExceededError),
        (401, "Rejected.", litellm.AuthenticationError),
        (429, "Rejected.", litellm.RateLimitError),
        (503, "Rejected.", litellm.ServiceUnavailableError),
    ],
)
def test_http_error_is_converted_to_picklable_litellm_error(
    create_completion, stream, status, message, error_class
):
    install_scripted_transport(make_error_responder(status, message))
    with pytest.raises(error_class, match=message) as error_info:
        create_completion(CLAUDE_MODEL_NAME, USER_MESSAGES, num_retries=0, stream=stream)
    error = pickle.loads(pickle.dumps(error_info.value))
    assert (error.status_code, error.llm_provider, error.model) == (status, "anthropic", CLAUDE_MODEL_NAME)
    assert error.response.json()["error"]["message"] == message


def test_malformed_message_raises_bad_request_error(create_completion):
    with pytest.raises(litellm.BadRequestError, match="Message 1"):
        create_completion(CLAUDE_MODEL_NAME, [{"content": "Hello"}])


def test_fallback_runs_after_retries_without_primary_provider_key(create_completion, monkeypatch):
    monkeypatch.setattr(litellm, "api_key", "module-key")
    transport = install_scripted_transport(
        make_error_responder(429), make_error_responder(429), CHAT_TEXT_BODY
    )
    response = create_completion(
        CLAUDE_MODEL_NAME, USER_MESSAGES, num_retries=1, fallbacks=["groq/openai/gpt-oss-120b"]
    )
    assert response._hidden_params["custom_llm_provider"] == "groq"
    assert [request.headers.get("x-api-key") for request in transport.requests] == [*["module-key"] * 2, None]
    assert transport.requests[-1].headers["authorization"] == "Bearer key-from-env"


def test_pydantic_response_format_returns_json_content():
    class City(pydantic.BaseModel):
        name: str

    transport = install_scripted_transport(b"".join(openai_chat.encode_reply(text=['{"name": "Oslo"}'])))
    response = litellm.completion(
        "gpt-4o", USER_MESSAGES, response_format=City, api_base="http://127.0.0.1:9/v1"
    )
    assert City.model_validate_json(response.choices[0].message.content).name == "Oslo"
    assert transport.bodies[0]["response_format"]["json_schema"]["schema"]["required"] == ["name"]


def test_mock_response_sends_no_request(create_completion):
    transport = install_scripted_transport(CLAUDE_TEXT_BODY)
    assert (
        create_completion(CLAUDE_MODEL_NAME, USER_MESSAGES, mock_response="Mock").choices[0].message.content
        == "Mock"
    )
    chunks = create_completion(CLAUDE_MODEL_NAME, USER_MESSAGES, mock_response="Mock", stream=True)
    assert litellm.stream_chunk_builder(chunks).choices[0].message.content == "Mock"
    with pytest.raises(litellm.RateLimitError):
        create_completion(CLAUDE_MODEL_NAME, USER_MESSAGES, mock_response="litellm.RateLimitError")
    assert transport.requests == []


@pytest.mark.parametrize("stream", [False, True])
def test_stalled_call_raises_timeout(create_completion, stream):
    with Server(respond_with_chunks(*openai_chat.encode_reply(text=["a", "b"])[:2], STALL_STEP)) as server:
        keywords = {"api_base": server.url, "timeout": 0.2, "num_retries": 0, "stream": stream}
        with pytest.raises(litellm.Timeout):
            list(create_completion("hosted_vllm/m", USER_MESSAGES, **keywords))


def test_closing_a_stream_closes_the_connection():
    with Server(respond_with_chunks(*openai_chat.encode_reply(text=["a", "b"])[:2], STALL_STEP)) as server:
        with litellm.completion("hosted_vllm/m", USER_MESSAGES, api_base=server.url, stream=True) as stream:
            assert next(stream).choices[0].delta.content == "a"
        wait_until(lambda: not server.open_connections)


def test_embedding_has_vectors_usage_and_cost():
    embedding_items = [{"index": index, "embedding": [0.5, float(index)]} for index in range(2)]
    transport = install_scripted_transport(
        {"data": embedding_items, "usage": {"prompt_tokens": 4, "total_tokens": 4}}
    )
    arguments = ("text-embedding-3-small", ["a", "b"])
    response = litellm.embedding(*arguments, dimensions=2, num_retries=0)
    assert [item["embedding"] for item in response.data] == [[0.5, 0], [0.5, 1]]
    assert (response.usage.prompt_tokens, transport.bodies[0]["dimensions"]) == (4, 2)
    assert litellm.completion_cost(response) > 0
    assert asyncio.run(litellm.aembedding(*arguments)) == response


def test_token_count_increases_with_messages_and_tools():
    text_token_count = litellm.token_counter(CLAUDE_MODEL_NAME, text="Hello")
    message_token_count = litellm.token_counter(CLAUDE_MODEL_NAME, messages=USER_MESSAGES)
    assert (
        0
        < text_token_count
        < message_token_count
        < litellm.token_counter(CLAUDE_MODEL_NAME, messages=USER_MESSAGES, tools=FUNCTION_TOOLS)
    )


def test_alias_supports_submodule_imports_without_importing_pydantic_or_openai():
    source = """if True:
        import sys
        from modelport.integrations import litellm
        litellm.install_alias()
        from litellm.exceptions import RateLimitError
        from litellm.types.utils import Message
        from litellm.utils import CustomStreamWrapper, ModelResponse
        assert (RateLimitError, Message) == (litellm.RateLimitError, litellm.Message)
        assert not {"pydantic", "openai"} & set(sys.modules)
    """
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0


def test_assembled_stream_includes_generated_images(create_completion):
    images = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}]
    choice = {"index": 0, "delta": {"content": "Done.", "images": images}, "finish_reason": "stop"}
    body = f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n".encode()
    install_scripted_transport(body)
    chunks = create_completion("groq/openai/gpt-oss-120b", USER_MESSAGES, stream=True)
    assert litellm.stream_chunk_builder(chunks).choices[0].message.images == images


@pytest.mark.parametrize("stream_timeout", [0.2, "0.2", httpx.Timeout(0.2)], ids=repr)
def test_stream_timeout_accepts_same_types_as_timeout(stream_timeout):
    with Server(respond_with_chunks(*openai_chat.encode_reply(text=["a", "b"])[:2], STALL_STEP)) as server:
        keywords = {"api_base": server.url, "stream_timeout": stream_timeout, "num_retries": 0}
        with pytest.raises(litellm.Timeout):
            list(litellm.completion("hosted_vllm/m", USER_MESSAGES, stream=True, **keywords))


@pytest.mark.parametrize(
    ("status", "error_class", "sdk_class"),
    [
        (429, litellm.RateLimitError, openai.RateLimitError),
        (408, litellm.Timeout, openai.APITimeoutError),
        (400, litellm.BadRequestError, openai.BadRequestError),
        (503, litellm.ServiceUnavailableError, openai.APIStatusError),
        (418, litellm.APIError, openai.APIError),
    ],
)
def test_errors_derive_from_imported_sdk_classes(create_completion, status, error_class, sdk_class):
    install_scripted_transport(make_error_responder(status))
    with pytest.raises(sdk_class, match="Rejected") as error_info:
        create_completion(CLAUDE_MODEL_NAME, USER_MESSAGES, num_retries=0)
    restored_error = pickle.loads(pickle.dumps(error_info.value))
    assert (type(restored_error), restored_error.status_code) == (error_class, status)


def test_fallback_inherits_neither_custom_prices_nor_module_headers(create_completion, monkeypatch):
    monkeypatch.setattr(litellm, "headers", {"x-gateway-key": "secret"})
    transport = install_scripted_transport(make_error_responder(400), CLAUDE_TEXT_BODY)
    response = create_completion(
        "groq/openai/gpt-oss-120b", USER_MESSAGES, input_cost_per_token=1, fallbacks=CLAUDE_MODEL_NAME
    )
    assert [request.headers.get("x-gateway-key") for request in transport.requests] == ["secret", None]
    expected_cost = sum(litellm.cost_per_token(CLAUDE_MODEL_NAME, usage_object=response.usage))
    assert litellm.completion_cost(response) == pytest.approx(expected_cost)


def test_custom_cost_is_retained_in_dumped_response(create_completion):
    install_scripted_transport(CLAUDE_TEXT_BODY)
    response = create_completion(
        CLAUDE_MODEL_NAME, USER_MESSAGES, input_cost_per_token=1, output_cost_per_token=1
    )
    assert (
        litellm.completion_cost(response.model_dump()) == response.usage.cost == response.usage.total_tokens
    )


def test_registered_prices_merge_with_catalog_prices():
    cache_read_price = litellm.get_model_info(CLAUDE_MODEL_NAME)["cache_read_input_token_cost"]
    litellm.register_model({CLAUDE_MODEL_NAME: {"input_cost_per_token": 1}})
    input_cost, _ = litellm.cost_per_token(CLAUDE_MODEL_NAME, 1000, cache_read_input_tokens=1000)
    assert input_cost == pytest.approx(1000 * cache_read_price)
    litellm.model_cost["gpt-5"]["cache_read_input_token_cost"] = 2
    assert litellm.cost_per_token("gpt-5", 10, cache_read_input_tokens=10) == (20, 0)


@pytest.mark.parametrize("model", ["gpt-5", CLAUDE_MODEL_NAME])
def test_reasoning_summary_is_sent_only_to_responses_api(model):
    transport = install_scripted_transport(make_error_responder(400))
    with pytest.raises(litellm.BadRequestError):
        litellm.completion(model, USER_MESSAGES, reasoning_effort={"effort": "low", "summary": "detailed"})
    assert ("detailed" in json.dumps(transport.bodies[0])) == (model == "gpt-5")


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("model", [CLAUDE_MODEL_NAME]),
        ("custom_llm_provider", 1),
        ("api_key", ["secret"]),
        ("aws_region_name", ["us-east-1"]),
        ("extra_headers", "authorization: secret"),
        ("extra_body", [1]),
        ("fallbacks", 1),
        ("context_window_fallback_dict", "gpt-5"),
        ("additional_drop_params", True),
        ("stream_timeout", "short"),
        ("input_cost_per_token", "free"),
        ("mock_tool_calls", ["look"]),
    ],
)
@pytest.mark.parametrize("is_fallback_keyword", [False, True])
def test_wrongly_typed_keyword_raises_bad_request_error_before_sending(
    create_completion, keyword, value, is_fallback_keyword
):
    transport = install_scripted_transport(CLAUDE_TEXT_BODY)
    keywords = {"fallbacks": [{keyword: value}]} if is_fallback_keyword else {keyword: value}
    with pytest.raises(litellm.BadRequestError, match=f"`{keyword}` must be") as error_info:
        create_completion(
            **{"model": CLAUDE_MODEL_NAME, "messages": USER_MESSAGES, "stream": True, **keywords}
        )
    assert "secret" not in str(error_info.value)
    assert transport.requests == []


@pytest.mark.parametrize(
    ("function", "arguments", "parameter_name"),
    [
        (litellm.embedding, {"model": "gpt-5", "input": "a", "mock_response": 1}, "mock_response"),
        (litellm.cost_per_token, {"model": "gpt-5", "prompt_tokens": "10"}, "prompt_tokens"),
        (litellm.cost_per_token, {"model": "gpt-5", "custom_cost_per_token": 1}, "custom_cost_per_token"),
        (litellm.completion_cost, {"completion_response": "Hello"}, "completion_response"),
        (litellm.token_counter, {"text": [1, 2]}, "text"),
        (litellm.get_model_info, {"model": ["gpt-5"]}, "model"),
        (litellm.register_model, {"model_cost": {"m": {"input_cost_per_token": -1}}}, "input_cost_per_token"),
        (litellm.stream_chunk_builder, {"chunks": ["Hello"]}, "chunks"),
    ],
)
def test_wrongly_typed_utility_argument_raises_bad_request_error(function, arguments, parameter_name):
    with pytest.raises(litellm.BadRequestError, match=f"`{parameter_name}` must"):
        function(**arguments)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("timeout", [float("inf"), "1e2", httpx.Timeout(None)], ids=repr)
def test_infinite_timeout_and_numeric_strings_are_accepted(timeout, stream):
    install_scripted_transport(CLAUDE_TEXT_BODY)
    response = litellm.completion(
        CLAUDE_MODEL_NAME, USER_MESSAGES, timeout=timeout, input_cost_per_token="1e-6", stream=stream
    )
    response = litellm.stream_chunk_builder(response) if stream else response
    assert response.choices[0].message.content == "Hello"


@pytest.mark.parametrize("is_async", [False, True])
def test_embedding_sends_module_headers_and_extra_headers(is_async, monkeypatch):
    monkeypatch.setattr(litellm, "headers", {"x-gateway-key": "secret", "x-team": "a"})
    transport = install_scripted_transport({"data": [{"index": 0, "embedding": [0.5]}]})
    arguments = {"model": "text-embedding-3-small", "input": "a", "extra_headers": {"x-team": "b"}}
    if is_async:
        asyncio.run(litellm.aembedding(**arguments))
    else:
        litellm.embedding(**arguments)
    [request] = transport.requests
    assert (request.headers["x-gateway-key"], request.headers["x-team"]) == ("secret", "b")


def test_embedding_rejects_header_value_with_line_break():
    transport = install_scripted_transport({"data": [{"index": 0, "embedding": [0.5]}]})
    with pytest.raises(litellm.BadRequestError, match="x-team"):
        litellm.embedding("text-embedding-3-small", "a", extra_headers={"x-team": "a\r\nx-other: b"})
    assert transport.requests == []


@pytest.mark.parametrize(
    ("model", "service_tier", "price_factor"),
    [
        ("gpt-5", "flex", 0.5),
        ("gpt-5", "auto", 1),
        ("gpt-5.4", "priority", 2),
        ("gemini/gemini-2.5-flash", "priority", 1.8),
    ],
)
def test_service_tier_scales_token_costs(model, service_tier, price_factor):
    expected_costs = [cost * price_factor for cost in litellm.cost_per_token(model, 1000, 100)]
    assert litellm.cost_per_token(model, 1000, 100, service_tier=service_tier) == pytest.approx(
        expected_costs
    )
    response = {"model": model, "usage": {"prompt_tokens": 1000, "completion_tokens": 100}}
    expected_total = pytest.approx(sum(expected_costs))
    assert litellm.completion_cost(response, service_tier=service_tier) == expected_total
    assert litellm.completion_cost(response | {"service_tier": service_tier}) == expected_total


def test_service_tier_without_price_raises_until_registered():
    with pytest.raises(litellm.NotFoundError, match="no price for service_tier='priority'"):
        litellm.cost_per_token(CLAUDE_MODEL_NAME, 10, 1, service_tier="priority")
    standard_costs = litellm.cost_per_token(CLAUDE_MODEL_NAME, 10, 1)
    litellm.register_model(
        {CLAUDE_MODEL_NAME: {"input_cost_per_token_priority": 2, "output_cost_per_token_priority": 3}}
    )
    assert litellm.cost_per_token(CLAUDE_MODEL_NAME, 10, 1, service_tier="priority") == (20, 3)
    assert litellm.cost_per_token(CLAUDE_MODEL_NAME, 10, 1) == standard_costs


def test_response_cost_uses_registered_price_of_reported_tier():
    choice = {"index": 0, "delta": {"content": "Hi"}, "finish_reason": "stop"}
    chunk = {
        "choices": [choice],
        "service_tier": "flex",
        "usage": {"prompt_tokens": 10, "completion_tokens": 0},
    }
    install_scripted_transport(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())
    litellm.register_model({"m": {"input_cost_per_token": 2, "input_cost_per_token_flex": 1}})
    response = litellm.completion("hosted_vllm/m", USER_MESSAGES, api_base="http://127.0.0.1:9/v1")
    assert litellm.completion_cost(response) == 10
