"""The correction of defaults that a provider rejects, and the caching of corrections per client."""

import itertools
import json

import attrs
import httpx
import pytest

import modelport as mp
from tests.support.calls import CALL_FUNCTIONS, ScriptedTransport, make_custom_layer
from tests.support.streams import anthropic_messages, openai_chat, openai_responses

CHAT_BODY = b"".join(openai_chat.encode_reply(text=["Hello"]))
MESSAGES_BODY = b"".join(anthropic_messages.encode_reply(text=["Hello"]))
RESPONSES_BODY = b"".join(openai_responses.encode_reply(text=["Hello"]))
CLAUDE_MODEL_NAME = "anthropic/claude-sonnet-4-5"
QWEN_OPTIONS = {"model_id": "qwen3-32b", "model_config": {"temperature": True}}
LARGE_LIMIT_MODEL_CONFIG = {"limit": {"context": 200_000, "output": 32_000}}


@attrs.frozen
class City:
    name: str


def make_rejection_handler(message, status=400, **fields):
    return lambda: httpx.Response(status, json={"error": {"message": message, **fields}})


def make_vendor_layer(transport, **provider_configs):
    env = {"OPENAI_API_KEY": "test-key", "ANTHROPIC_API_KEY": "test-key"}
    return mp.layers.isolated({"provider": provider_configs}, env=env, transport=transport)


def generate_result(layer, **fields):
    with mp.LLM(layer) as llm:
        return llm.generate(mp.Request("Hi", retries=0, **fields))


def list_corrections(reply):
    return [change.detail for change in reply.changes if change.rule == "rejected-default"]


@pytest.mark.parametrize("call_client", CALL_FUNCTIONS)
@pytest.mark.parametrize(
    "rejection_handler",
    [
        make_rejection_handler("Unrecognized request argument supplied: stream_options"),
        make_rejection_handler("Bad request.", param="stream_options.include_usage"),
        make_rejection_handler("Unsupported param: stream_options", 500),
        lambda: httpx.Response(422, json={"detail": [{"loc": ["body", "stream_options"], "msg": "Extra"}]}),
    ],
)
def test_rejected_default_is_omitted_without_consuming_a_retry(call_client, rejection_handler):
    transport = ScriptedTransport(rejection_handler, CHAT_BODY)
    _, result = call_client(make_custom_layer(transport=transport), mp.Request("Hi", retries=0))
    first_body, second_body = transport.bodies
    assert first_body == {**second_body, "stream_options": {"include_usage": True}}
    assert "stream_options" in list_corrections(mp.unwrap(result))[0]


def test_correction_is_cached_per_client_and_overridden_by_explicit_value():
    transport = ScriptedTransport(make_rejection_handler("Unsupported parameter: 'temperature'"), CHAT_BODY)
    layer = make_custom_layer(transport=transport, **QWEN_OPTIONS)
    with mp.LLM(layer) as llm:
        mp.unwrap(llm.generate("Hi"))
        assert list_corrections(mp.unwrap(llm.generate("Hi")))
        mp.unwrap(llm.generate(mp.Request("Hi", temperature=0.55)))
    mp.unwrap(generate_result(layer))
    assert [body.get("temperature") for body in transport.bodies] == [0.55, None, None, 0.55, 0.55]


@pytest.mark.parametrize("value_source", ["request", "agent", "option", "config", "hook"])
def test_caller_value_equal_to_default_is_not_dropped(value_source):
    transport = ScriptedTransport(make_rejection_handler("Unsupported parameter: 'temperature'"), CHAT_BODY)
    model_config = {"temperature": True, "options": {"temperature": 0.55} if value_source == "config" else {}}
    layer = make_custom_layer(transport=transport, model_id="qwen3-32b", model_config=model_config)
    if value_source == "hook":
        hooks = mp.Hooks(params=lambda _context, settings: attrs.evolve(settings, temperature=0.55))
        layer = attrs.evolve(layer, hooks=(hooks,))
    fields_by_source = {
        "request": {"temperature": 0.55},
        "agent": {"agent": mp.Agent(temperature=0.55)},
        "option": {"options": {"temperature": 0.55}},
    }
    assert generate_result(layer, **fields_by_source.get(value_source, {})).failure().status == 400
    assert len(transport.requests) == 1


def test_error_param_removes_only_that_nested_field():
    rejection_handler = make_rejection_handler(
        "Verify to generate reasoning summaries.", param="reasoning.summary"
    )
    transport = ScriptedTransport(rejection_handler, RESPONSES_BODY)
    mp.unwrap(generate_result(make_vendor_layer(transport), model="openai/gpt-5"))
    assert transport.bodies[1]["reasoning"] == {"effort": "medium"}


def test_rejected_store_field_is_not_dropped():
    transport = ScriptedTransport(
        make_rejection_handler("Unsupported parameter: 'store'", param="store"), RESPONSES_BODY
    )
    assert generate_result(make_vendor_layer(transport), model="openai/gpt-5").failure().status == 400
    assert [body["store"] for body in transport.bodies] == [False]


def test_correction_count_is_bounded_for_alternating_rejections():
    field_names = itertools.cycle(["temperature", "top_p", "stream_options", "stream"])
    transport = ScriptedTransport(lambda: make_rejection_handler(f"{next(field_names)} is not supported")())
    error = generate_result(make_custom_layer(transport=transport, **QWEN_OPTIONS)).failure()
    assert len(transport.requests) == 4
    assert "stream is not supported" in error.message


def test_unsuccessful_correction_is_not_cached():
    transport = ScriptedTransport(make_rejection_handler("stream_options is not supported"))
    with mp.LLM(make_custom_layer(transport=transport)) as llm:
        llm.generate("Hi")
        llm.generate("Hi")
    assert ["stream_options" in body for body in transport.bodies] == [True, False, True, False]


@pytest.mark.parametrize(
    ("protocol", "message", "expected_max_tokens"),
    [
        ("openai-chat", "Range of max_tokens should be [1, 8192]", [8192, 8192]),
        ("openai-chat", "Too large on tokens per minute (TPM): Limit 8000, Requested 32020", [None, None]),
        (
            "openai-chat",
            "This model's maximum context length is 32768 tokens. However, you requested 34000 tokens "
            "(2000 in the messages, 32000 in the completion).",
            [None, 32_000],
        ),
        ("anthropic-messages", "max_tokens: 32000 > 8,192, the maximum for claude-20241022", [8192, 8192]),
        (
            "anthropic-messages",
            "input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000",
            [10_000, 32_000],
        ),
        ("anthropic-messages", "Invalid max_tokens in request: the input must be at most 8192", [8192, 8192]),
    ],
)
def test_rejected_default_output_limit_is_decreased(protocol, message, expected_max_tokens):
    transport = ScriptedTransport(
        make_rejection_handler(message), CHAT_BODY if protocol == "openai-chat" else MESSAGES_BODY
    )
    with mp.LLM(make_custom_layer(protocol, transport, model_config=LARGE_LIMIT_MODEL_CONFIG)) as llm:
        mp.unwrap(llm.generate("Hi"))
        mp.unwrap(llm.generate("Hi"))
    assert [body.get("max_tokens") for body in transport.bodies] == [32_000, *expected_max_tokens]


def test_explicit_output_limit_is_renamed_but_not_decreased():
    transport = ScriptedTransport(
        make_rejection_handler("'max_tokens' is not supported. Use 'max_completion_tokens' instead."),
        make_rejection_handler("max_completion_tokens must be at most 4096"),
    )
    result = generate_result(make_custom_layer(transport=transport), max_output_tokens=9000)
    assert "4096" in result.failure().message
    assert [body.get("max_completion_tokens") for body in transport.bodies] == [None, 9000]


@pytest.mark.parametrize("beta_flag", ["own-2027-01-01", "interleaved-thinking-2025-05-14"])
def test_configured_beta_flag_is_preserved_when_default_flags_are_omitted(beta_flag):
    transport = ScriptedTransport(make_rejection_handler("invalid beta flag"), MESSAGES_BODY)
    layer = make_vendor_layer(transport, anthropic={"options": {"headers": {"Anthropic-Beta": beta_flag}}})
    mp.unwrap(generate_result(layer, model=CLAUDE_MODEL_NAME))
    assert transport.requests[1].headers["anthropic-beta"] == beta_flag


@pytest.mark.parametrize(
    "cache_request", [mp.Request("Hi", cache="1h"), mp.Request([mp.user(mp.Text("Hi", cache=True))])]
)
def test_explicit_cache_setting_preserves_rejected_markers(cache_request):
    rejection_handler = make_rejection_handler(
        "messages.0.content.0.cache_control: Extra inputs are not permitted"
    )
    transport = ScriptedTransport(rejection_handler, rejection_handler, MESSAGES_BODY, rejection_handler)
    with mp.LLM(make_vendor_layer(transport), model=CLAUDE_MODEL_NAME) as llm:
        assert llm.generate(cache_request).failure().status == 400
        mp.unwrap(llm.generate("Hi"))
        assert llm.generate(cache_request).failure().status == 400
    assert [b"cache_control" in request.content for request in transport.requests] == [
        True,
        True,
        False,
        True,
    ]


def test_structured_output_falls_back_to_next_method_after_each_rejection():
    transport = ScriptedTransport(
        make_rejection_handler("Unsupported parameter", param="text.format"),
        make_rejection_handler("tool_choice 'required' is not supported"),
        make_rejection_handler("This model does not support tools"),
        b"".join(openai_responses.encode_reply(text=[json.dumps({"name": "Oslo"})])),
    )
    reply = mp.unwrap(generate_result(make_vendor_layer(transport), model="openai/gpt-4.1", output=City))
    assert reply.output == City("Oslo")
    tool_choices = [body.get("tool_choice") for body in transport.bodies]
    assert tool_choices == [None, {"type": "function", "name": "structured_output"}, "auto", None]


def test_caller_tools_and_tool_choice_are_not_dropped():
    transport = ScriptedTransport(make_rejection_handler("This model does not support tools or tool_choice"))
    tool = mp.Tool("read", "Read.", {"type": "object", "properties": {}})
    result = generate_result(make_custom_layer(transport=transport), tools=[tool], tool_choice="required")
    assert (result.failure().status, len(transport.requests)) == (400, 1)


@pytest.mark.parametrize(("stream", "expected_stream_flags"), [(None, [True, False]), (True, [True])])
def test_rejected_streaming_is_disabled_unless_set_explicitly(stream, expected_stream_flags):
    completion = {"choices": [{"message": {"content": "Hello"}, "finish_reason": "stop"}]}
    transport = ScriptedTransport(
        make_rejection_handler("Streaming is not supported for this model."), completion
    )
    generate_result(make_custom_layer(transport=transport), stream=stream)
    assert [body["stream"] for body in transport.bodies] == expected_stream_flags
