"""The cost of tiers, special tokens, tool fees and iterations, from each protocol's response."""

from decimal import Decimal

import httpx
import pytest

import modelport as mp

API_KEY_ENV = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"), "test-key") | {
    "AWS_BEARER_TOKEN_BEDROCK": "test-key",
    "AZURE_API_KEY": "test-key",
    "AZURE_RESOURCE_NAME": "test",
}


def generate_reply(model_name, response_body):
    transport = httpx.MockTransport(lambda _: httpx.Response(200, json=response_body))
    with mp.LLM(mp.layers.isolated(env=API_KEY_ENV, transport=transport)) as llm:
        return mp.unwrap(llm.generate(mp.Request("Hi", model=model_name, retries=0)))


def generate_claude_reply(usage, **fields):
    body = {"type": "message", "content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn"}
    return generate_reply(
        "anthropic/claude-sonnet-4-6", {**body, "usage": {"input_tokens": 1000, **usage}, **fields}
    )


@pytest.mark.parametrize(
    ("model_id", "tier", "item_type", "expected_cost"),
    [
        ("gpt-5", "priority", None, "0.0025"),
        ("gpt-5", "flex", None, "0.000625"),
        ("gpt-5-fast", "default", None, "0.00125"),
        ("gpt-5", "scale", None, None),
        ("gpt-5", "default", "web_search_call", "0.01125"),
        ("gpt-5", "default", "code_interpreter_call", None),
    ],
)
def test_openai_cost_reflects_service_tier_and_tool_fees(model_id, tier, item_type, expected_cost):
    output = [{"type": item_type, "id": "a"}] if item_type else []
    body = {"status": "completed", "output": output, "service_tier": tier, "usage": {"input_tokens": 1000}}
    assert generate_reply(f"openai/{model_id}", body).cost == (expected_cost and Decimal(expected_cost))


@pytest.mark.parametrize(
    ("usage", "expected_cost"),
    [
        (
            {"cache_creation_input_tokens": 2000, "cache_creation": {"ephemeral_1h_input_tokens": 1000}},
            "0.01275",
        ),
        ({"server_tool_use": {"web_search_requests": 2, "web_fetch_requests": 1}}, "0.023"),
        ({"inference_geo": "us"}, "0.0033"),
        (
            {"iterations": [{"type": "advisor_message", "model": "claude-opus-4-8", "input_tokens": 1000}]},
            "0.008",
        ),
        ({"iterations": [{"type": "advisor_message", "model": "unlisted", "input_tokens": 1000}]}, None),
    ],
)
def test_anthropic_cost_reflects_cache_ttl_tools_region_and_iterations(usage, expected_cost):
    assert generate_claude_reply(usage).cost == (expected_cost and Decimal(expected_cost))


def test_gemini_cost_includes_audio_tier_and_search():
    usage = {"promptTokenCount": 1000, "promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 1000}]}
    candidate = {"finishReason": "STOP", "groundingMetadata": {"webSearchQueries": ["a", "b"]}}
    body = {"candidates": [candidate], "usageMetadata": usage | {"trafficType": "ON_DEMAND_PRIORITY"}}
    assert generate_reply("google/gemini-3-flash-preview", body).cost == Decimal("0.0298")


def test_usage_sum_adds_details():
    total_usage = mp.Usage(1, details={"web_search": 1}) + mp.Usage(
        2, details={"web_search": 2, "input_audio": 1}
    )
    assert (total_usage.input, total_usage.details) == (3, {"web_search": 3, "input_audio": 1})


def test_context_used_excludes_compaction():
    iterations = [{"type": "compaction", "input_tokens": 150_000}, {"type": "message", "input_tokens": 1000}]
    reply = generate_claude_reply({"iterations": iterations})
    assert (reply.usage.input, reply.context_used) == (151_000, 1000 / reply.model.limit.context)


def test_azure_web_search_uses_azure_fee():
    body = {
        "status": "completed",
        "output": [{"type": "web_search_call", "id": "a"}],
        "usage": {"input_tokens": 1000},
    }
    assert generate_reply("azure/gpt-5", body).cost == Decimal("0.01525")


def build_server_tool_use_block(name):
    return {"toolUse": {"toolUseId": "a", "name": name, "type": "server_tool_use", "input": {}}}


WEB_CITATION_BLOCK = {
    "citationsContent": {"citations": [{"location": {"web": {"url": "https://example.com"}}}]}
}


@pytest.mark.parametrize(
    ("blocks", "expected_fee"),
    [
        ([build_server_tool_use_block("nova_grounding"), WEB_CITATION_BLOCK], "0.03"),
        ([WEB_CITATION_BLOCK, WEB_CITATION_BLOCK], "0.03"),
        ([build_server_tool_use_block("nova_code_interpreter")], None),
    ],
)
def test_nova_cost_includes_system_tools(blocks, expected_fee):
    def compute_cost(extra_blocks):
        message = {"content": [*extra_blocks, {"text": "Hi"}]}
        body = {"output": {"message": message}, "stopReason": "end_turn", "usage": {"inputTokens": 1000}}
        return generate_reply("amazon-bedrock/us.amazon.nova-2-lite-v1:0", body).cost

    assert compute_cost(blocks) == (expected_fee and compute_cost([]) + Decimal(expected_fee))
