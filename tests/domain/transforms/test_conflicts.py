import pytest

import modelport as mp
from modelport.domain.transforms.profile import build_profile
from modelport.domain.transforms.settings import resolve_conflicts, resolve_settings
from tests.support.routes import OPENROUTER_PACKAGE, make_route

COMPATIBLE_PACKAGE = "openai-compatible"
HAIKU_ROUTE = make_route("anthropic", "claude-haiku-4-5")
BEDROCK_ROUTE = make_route("amazon-bedrock", "anthropic.claude-haiku-4-5")


def resolve_call_settings(route, tool_choice=None, **request_fields):
    """Return the settings, the tool choice and the rule of each change."""
    changes = []
    settings = mp.unwrap(
        resolve_settings(route, build_profile(route), mp.Request("Hi", **request_fields), changes)
    )
    return *resolve_conflicts(build_profile(route), settings, tool_choice, changes), [
        change.rule for change in changes
    ]


def make_thinking_options(budget_tokens):
    return {"thinking": {"type": "enabled", "budgetTokens": budget_tokens}}


@pytest.mark.parametrize("route", [HAIKU_ROUTE, BEDROCK_ROUTE])
def test_thinking_budget_is_added_to_output_limit_up_to_model_max(route):
    assert resolve_call_settings(route, variant="high")[0].max_output_tokens == 48_000
    assert resolve_call_settings(route, variant="high", max_output_tokens=100)[0].max_output_tokens == 16_100
    assert (
        resolve_call_settings(route, variant="max", max_output_tokens=60_000)[0].max_output_tokens == 64_000
    )


@pytest.mark.parametrize(
    ("requested_tokens", "expected_tokens"), [(10, 1024), (64_000, 32_000), (500_000, 32_000)]
)
def test_out_of_range_budget_is_clamped(requested_tokens, expected_tokens):
    settings, _, change_rules = resolve_call_settings(
        HAIKU_ROUTE, options=make_thinking_options(requested_tokens)
    )
    assert (settings.options, change_rules) == (make_thinking_options(expected_tokens), ["thinking-budget"])
    assert expected_tokens < settings.max_output_tokens <= 64_000


def test_budget_is_read_from_wire_name_and_defaults_to_minimum():
    settings, _, change_rules = resolve_call_settings(
        HAIKU_ROUTE, options={"thinking": {"type": "enabled", "budget_tokens": 2000}}
    )
    assert (settings.options, settings.max_output_tokens, change_rules) == (
        make_thinking_options(2000),
        34_000,
        [],
    )
    assert resolve_call_settings(HAIKU_ROUTE, options={"thinking": {"type": "enabled"}})[
        0
    ].options == make_thinking_options(1024)


def test_thinking_is_disabled_when_limit_is_below_min_budget():
    settings, _, change_rules = resolve_call_settings(
        make_route("anthropic", "claude-x", limit=(0, 1000)), options=make_thinking_options(2000)
    )
    assert (settings.options, settings.max_output_tokens, change_rules) == ({}, 1000, ["thinking-budget"])


def test_bedrock_effort_does_not_increase_output_limit():
    route = make_route("amazon-bedrock", "amazon.nova-2-lite")
    assert resolve_call_settings(route, variant="high")[0].max_output_tokens == 32_000


@pytest.mark.parametrize(
    "route", [HAIKU_ROUTE, BEDROCK_ROUTE, make_route(OPENROUTER_PACKAGE, "anthropic/claude-haiku-4.5")]
)
def test_claude_drops_unsupported_sampling_while_thinking(route):
    settings, _, change_rules = resolve_call_settings(route, variant="high", temperature=0, top_p=0.5)
    assert (settings.temperature, settings.top_p, change_rules) == (None, None, ["sampling", "sampling"])
    assert resolve_call_settings(route, variant="high", temperature=1)[0].temperature == 1
    assert resolve_call_settings(route, variant="high", top_p=0.97)[0].top_p == 0.97


def test_claude_prefers_temperature_over_top_p_and_clamps_to_one():
    settings, _, change_rules = resolve_call_settings(HAIKU_ROUTE, temperature=1.4, top_p=0.5)
    assert (settings.temperature, settings.top_p, change_rules) == (1, None, ["sampling", "sampling"])


@pytest.mark.parametrize(
    ("route", "variant", "expected_temperature"),
    [
        (make_route("openai", "gpt-5", temperature=False), None, None),
        (make_route("openai", "o3", temperature=False), None, None),
        (make_route("openai", "gpt-5.2"), None, None),
        (make_route("openai", "gpt-5.2"), "none", 0.3),
        (make_route("openai", "gpt-4.1", reasoning=False), None, 0.3),
        (make_route("groq", "openai/gpt-oss-120b"), "high", 0.3),
        (make_route("anthropic", "claude-opus-4-7", temperature=False), None, None),
        (make_route(COMPATIBLE_PACKAGE, "kimi-k2.6", provider="moonshotai", temperature=False), None, None),
        (make_route(COMPATIBLE_PACKAGE, "my-model", temperature=False), None, 0.3),
    ],
)
def test_explicit_temperature_is_sent_unless_unsupported(route, variant, expected_temperature):
    settings, _, change_rules = resolve_call_settings(route, variant=variant, temperature=0.3)
    assert (settings.temperature, change_rules) == (
        expected_temperature,
        [] if expected_temperature else ["sampling"],
    )


@pytest.mark.parametrize("route", [HAIKU_ROUTE, BEDROCK_ROUTE])
def test_forced_tool_disables_budget_thinking(route):
    settings, tool_choice, change_rules = resolve_call_settings(route, "read", variant="high", temperature=0)
    assert (settings.options, settings.temperature, settings.max_output_tokens) == ({}, 0, 32_000)
    assert (tool_choice, change_rules) == ("read", ["forced-tool"])


def test_thinking_overrides_structured_output_tool_choice():
    thinking_settings, default_settings = (
        resolve_call_settings(HAIKU_ROUTE, variant="high")[0],
        resolve_call_settings(HAIKU_ROUTE)[0],
    )
    settings, tool_choice = resolve_conflicts(
        build_profile(HAIKU_ROUTE), thinking_settings, "output", [], is_soft_choice=True
    )
    assert (settings.options, tool_choice) == (make_thinking_options(16_000), "auto")
    assert (
        resolve_conflicts(build_profile(HAIKU_ROUTE), default_settings, "output", [], is_soft_choice=True)[1]
        == "output"
    )


def test_adaptive_thinking_is_kept_with_forced_tool():
    settings, tool_choice, change_rules = resolve_call_settings(
        make_route("anthropic", "claude-sonnet-4-6"), "required", variant="high"
    )
    assert (settings.options["thinking"], tool_choice, change_rules) == ({"type": "adaptive"}, "required", [])


@pytest.mark.parametrize(
    "route",
    [
        make_route("anthropic", "claude-opus-5-5"),
        make_route("amazon-bedrock", "anthropic.claude-fable-5-1"),
        make_route(COMPATIBLE_PACKAGE, "deepseek-v4-pro", provider="deepseek"),
    ],
)
def test_unsupported_forced_tool_choice_falls_back_to_auto(route):
    assert resolve_call_settings(route, "required")[1:] == ("auto", ["forced-tool"])
    assert resolve_call_settings(route, "none")[1:] == ("none", [])


def test_deepseek_allows_forced_tool_with_thinking_disabled():
    route = make_route(COMPATIBLE_PACKAGE, "deepseek-v4-pro", provider="deepseek")
    assert resolve_call_settings(route, "required", options={"thinking": {"type": "disabled"}})[1:] == (
        "required",
        [],
    )


@pytest.mark.parametrize(
    ("route", "requested_tokens", "expected_tokens"),
    [
        (HAIKU_ROUTE, 100_000, 64_000),
        (make_route("openai", "gpt-5"), 1, 16),
        (HAIKU_ROUTE, 1, 1),
        (HAIKU_ROUTE, 50_000, 50_000),
    ],
)
def test_explicit_output_limit_is_adjusted_only_when_invalid(route, requested_tokens, expected_tokens):
    settings, _, change_rules = resolve_call_settings(route, max_output_tokens=requested_tokens)
    assert (settings.max_output_tokens, change_rules) == (
        expected_tokens,
        [] if expected_tokens == requested_tokens else ["output-limit"],
    )


@pytest.mark.parametrize(
    ("package", "wire_id", "expected_tokens"),
    [("anthropic", "m", 32_000), ("anthropic", "claude-3-haiku", 4096), ("google", "m", None)],
)
def test_unknown_output_limit_is_defaulted_only_on_messages_protocol(package, wire_id, expected_tokens):
    assert (
        resolve_call_settings(make_route(package, wire_id, limit=(0, 0)))[0].max_output_tokens
        == expected_tokens
    )


def test_custom_include_preserves_encrypted_reasoning():
    settings = resolve_call_settings(
        make_route("openai", "gpt-5"), options={"include": ["file_search_call.results"]}
    )[0]
    assert settings.options["include"] == ["file_search_call.results", "reasoning.encrypted_content"]


def test_gemini_omits_include_thoughts_when_thinking_is_disabled():
    disabled_options = {"thinkingConfig": {"thinkingBudget": 0}}
    assert (
        resolve_call_settings(make_route("google", "gemini-2.5-flash"), options=disabled_options)[0].options
        == disabled_options
    )
