import pytest

from modelport.domain.transforms.family import parse_claude_version, parse_gpt_version
from modelport.domain.transforms.variants import build_variants
from tests.support.routes import OPENROUTER_PACKAGE, make_model


@pytest.mark.parametrize(
    ("package", "wire_id", "expected_variants"),
    [
        ("openai", "gpt-5", "minimal low medium high"),
        ("openai", "gpt-5.1", "none low medium high"),
        ("openai", "gpt-5.2", "none low medium high xhigh"),
        ("openai", "gpt-5-pro", "high"),
        ("openai", "gpt-5.2-pro", "medium high xhigh"),
        ("openai", "gpt-5-codex", "low medium high"),
        ("openai", "gpt-5.1-codex-max", "low medium high xhigh"),
        ("openai", "gpt-5.3-codex", "none low medium high xhigh"),
        ("openai", "gpt-5-chat-latest", ""),
        ("openai", "o3-deep-research", "medium"),
        ("azure", "o1-mini", ""),
        ("anthropic", "claude-sonnet-4-20250514", "high max"),
        ("anthropic", "claude-opus-4-5", "low medium high"),
        ("anthropic", "claude-sonnet-4-6", "low medium high max"),
        ("anthropic", "claude-opus-latest", "low medium high xhigh max"),
        ("anthropic", "kimi-k2.5", "low medium high xhigh max"),
        ("amazon-bedrock", "us.anthropic.claude-3-7-sonnet-20250219-v1:0", "high max"),
        ("amazon-bedrock", "amazon.nova-2-lite-v1:0", "low medium high"),
        ("google", "gemini-2.5-pro", "high max"),
        ("google", "gemini-3-flash-preview", "minimal low medium high"),
        ("google", "gemini-3-pro-image", "high"),
        ("google", "gemma-4-31b", "minimal high"),
        (OPENROUTER_PACKAGE, "openai/gpt-oss-120b", "none minimal low medium high xhigh"),
        (OPENROUTER_PACKAGE, "z-ai/glm-5.2", "high xhigh"),
        ("gateway", "google/gemini-3-flash", "low high"),
        ("github-copilot", "gemini-3-pro", ""),
        ("github-copilot", "gpt-5.2", "low medium high xhigh"),
        ("openai-compatible", "deepseek-v4-pro", "low medium high max"),
        ("openai-compatible", "deepseek-r1", ""),
        ("openai-compatible", "MiniMax-M3", "none thinking"),
        ("xai", "grok-3-mini", "low high"),
        ("groq", "openai/gpt-oss-120b", "none low medium high"),
        ("mistral", "mistral-small-latest", "high"),
        ("cohere", "command-a-reasoning", ""),
    ],
)
def test_rules_define_variants_per_model(package, wire_id, expected_variants):
    assert list(make_model(package, wire_id).variants) == expected_variants.split()


def test_non_reasoning_model_has_no_variants():
    assert make_model("openai", "gpt-4.1", reasoning=False).variants == {}


def test_newer_openai_models_have_none_and_xhigh_variants():
    model = make_model("openai", "o9", release_date="2026-01-01")
    assert list(model.variants) == ["none", "low", "medium", "high", "xhigh"]


def test_claude_budgets_are_below_output_limit():
    variants = make_model("anthropic", "claude-opus-4-1", limit=(200_000, 32_000)).variants
    assert [variant["thinking"]["budgetTokens"] for variant in variants.values()] == [15_999, 31_999]


def test_deployment_inherits_base_model_variants():
    arn = "arn:aws:bedrock:us-east-1:1:application-inference-profile/abc"
    variants = make_model("amazon-bedrock", arn, local_id="claude-sonnet-4-6").variants
    assert variants["max"] == {"reasoningConfig": {"type": "adaptive", "maxReasoningEffort": "max"}}


def test_catalog_efforts_override_rules_and_budget():
    reasoning_options = [{"type": "budget_tokens"}, {"type": "effort", "values": [None, "max"]}]
    assert build_variants(make_model(OPENROUTER_PACKAGE, "m"), reasoning_options) == {
        "none": {"reasoning": {"effort": "none"}},
        "max": {"reasoning": {"effort": "max"}},
    }


def test_catalog_budget_is_within_min_and_max():
    reasoning_options = [{"type": "budget_tokens", "min": 6000, "max": 10_000}]
    variants = build_variants(make_model("google", "gemini-2.5-flash"), reasoning_options)
    assert [variant["thinkingConfig"]["thinkingBudget"] for variant in variants.values()] == [6000, 10_000]


def test_toggle_yields_variants_only_for_supporting_packages():
    toggle_options = [{"type": "toggle"}]
    assert build_variants(make_model("alibaba", "qwen3"), toggle_options) == {
        "none": {"enableThinking": False},
        "high": {"enableThinking": True},
    }
    assert build_variants(make_model("openai-compatible", "qwen3"), toggle_options) == {}


def test_empty_reasoning_options_yield_no_variants():
    assert build_variants(make_model("openai", "gpt-5"), []) == {}


def test_invalid_catalog_entries_are_skipped():
    model = make_model("anthropic", "claude-haiku-4-5")
    assert list(build_variants(model, [7, {"type": []}, {"type": "budget_tokens", "max": "x"}])) == [
        "high",
        "max",
    ]
    assert list(build_variants(model, [{"type": "effort", "values": [3, {}, "low"]}])) == ["low"]


@pytest.mark.parametrize(
    ("model_name", "expected_version"),
    [
        ("claude-3-5-haiku-20241022", (3, 5)),
        ("claude-sonnet-4-20250514", (4, 0)),
        ("anthropic/claude-opus-4.7", (4, 7)),
        ("anthropic--claude-4.6-opus", (4, 6)),
        ("claude-opus-4-5@20251101", (4, 5)),
        ("claude-opus-41", (4, 1)),
        ("gpt-5", None),
    ],
)
def test_date_is_not_parsed_as_claude_minor_version(model_name, expected_version):
    assert parse_claude_version(model_name) == expected_version


@pytest.mark.parametrize(
    ("model_name", "expected_version"),
    [("gpt-5-2025-08-07", (5, 0)), ("gpt-5.2", (5, 2)), ("gpt-35-turbo", (3, 5)), ("gpt-oss-120b", (0, 0))],
)
def test_gpt_version_is_parsed_from_id(model_name, expected_version):
    assert parse_gpt_version(model_name) == expected_version
