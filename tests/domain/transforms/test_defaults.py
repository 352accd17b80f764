import pytest

import modelport as mp
from modelport.domain.transforms.profile import build_profile
from modelport.domain.transforms.settings import resolve_settings
from tests.support.routes import OPENROUTER_PACKAGE, make_route

COMPATIBLE_PACKAGE = "openai-compatible"
ENCRYPTED_REASONING_INCLUDE = ["reasoning.encrypted_content"]


def resolve_request_settings(route, changes=None, **request_fields):
    return mp.unwrap(
        resolve_settings(
            route,
            build_profile(route),
            mp.Request("Hi", **request_fields),
            [] if changes is None else changes,
        )
    )


@pytest.mark.parametrize(
    ("package", "wire_id", "expected_sampling"),
    [
        (COMPATIBLE_PACKAGE, "Qwen/Qwen3-32B", (0.55, 1, None)),
        ("anthropic", "claude-sonnet-4-5", (None, None, None)),
        ("google", "gemini-2.5-flash", (1, 0.95, 64)),
        ("google", "gemini-2.0-flash", (1, None, None)),
        (COMPATIBLE_PACKAGE, "gemini-2.5-flash", (1, 0.95, None)),
        (OPENROUTER_PACKAGE, "minimax/minimax-m2.1", (1, 0.95, 40)),
        (COMPATIBLE_PACKAGE, "kimi-k2-0905", (0.6, None, None)),
        (COMPATIBLE_PACKAGE, "kimi-k2-thinking", (1, None, None)),
        (COMPATIBLE_PACKAGE, "kimi-k2.5", (1, 0.95, None)),
        (COMPATIBLE_PACKAGE, "llama-3.3", (None, None, None)),
    ],
)
def test_sampling_defaults_match_vendor_recommendation(package, wire_id, expected_sampling):
    settings = resolve_request_settings(make_route(package, wire_id))
    assert (settings.temperature, settings.top_p, settings.top_k) == expected_sampling


def test_only_default_temperature_requires_capability():
    route = make_route(COMPATIBLE_PACKAGE, "qwen3", temperature=False)
    assert resolve_request_settings(route).temperature is None
    assert resolve_request_settings(route, temperature=0).temperature == 0


def test_request_overrides_agent_and_agent_overrides_default():
    agent = mp.Agent(temperature=0.2, top_p=0.3)
    settings = resolve_request_settings(make_route(COMPATIBLE_PACKAGE, "qwen3"), agent=agent, temperature=0)
    assert (settings.temperature, settings.top_p) == (0, 0.3)


def test_options_merge_from_model_to_agent_to_variant_to_request():
    route = make_route(
        COMPATIBLE_PACKAGE, "gpt-5", options={"a": "model", "b": "model", "reasoningEffort": "minimal"}
    )
    agent = mp.Agent(options={"b": "agent", "c": "agent", "reasoningEffort": "low"})
    options = resolve_request_settings(route, agent=agent, variant="high", options={"c": "request"}).options
    assert options == {"a": "model", "b": "agent", "c": "request", "reasoningEffort": "high"}
    assert (
        resolve_request_settings(route, variant="high", options={"reasoningEffort": "x"}).options[
            "reasoningEffort"
        ]
        == "x"
    )


@pytest.mark.parametrize(
    ("limit", "expected_limit"), [((200_000, 64_000), 32_000), ((0, 4096), 4096), ((0, 0), None)]
)
def test_default_output_limit_is_model_limit_capped_at_32000(limit, expected_limit):
    assert (
        resolve_request_settings(make_route(COMPATIBLE_PACKAGE, "m", limit=limit)).max_output_tokens
        == expected_limit
    )


@pytest.mark.parametrize(("package", "expected_limit"), [(COMPATIBLE_PACKAGE, None), ("anthropic", 4096)])
def test_default_output_limit_is_below_context_window(package, expected_limit):
    route, changes = make_route(package, "m", limit=(8192, 8192)), []
    assert resolve_request_settings(route, changes, max_output_tokens=100).max_output_tokens == 100
    assert changes == []
    assert resolve_request_settings(route, changes).max_output_tokens == expected_limit
    assert [change.rule for change in changes] == ["output-limit"]


@pytest.mark.parametrize(
    ("route", "expected_options"),
    [
        (make_route(COMPATIBLE_PACKAGE, "llama"), {}),
        (make_route("openai", "gpt-4.1", reasoning=False), {"store": False}),
        (
            make_route("openai", "gpt-5.2"),
            {
                "store": False,
                "include": ENCRYPTED_REASONING_INCLUDE,
                "reasoningEffort": "medium",
                "reasoningSummary": "auto",
            },
        ),
        (make_route("openai", "gpt-5-pro"), {"store": False, "include": ENCRYPTED_REASONING_INCLUDE}),
        (make_route("azure", "gpt-5.5", protocol="openai-chat"), {"store": False}),
        (make_route(OPENROUTER_PACKAGE, "openai/gpt-5"), {"usage": {"include": True}}),
        (
            make_route("google", "gemini-3-pro"),
            {"thinkingConfig": {"includeThoughts": True, "thinkingLevel": "high"}},
        ),
        (
            make_route(COMPATIBLE_PACKAGE, "glm-4.7", provider="zai"),
            {"thinking": {"type": "enabled", "clear_thinking": False}},
        ),
        (make_route("anthropic", "MiniMax-M3"), {"toolStreaming": False, "thinking": {"type": "adaptive"}}),
        (make_route("gateway", "m"), {"providerOptions": {"gateway": {"caching": "auto"}}}),
    ],
)
def test_default_options_include_only_those_the_host_supports(route, expected_options):
    assert resolve_request_settings(route).options == expected_options


@pytest.mark.parametrize(
    ("package", "provider_options", "expected_key"),
    [
        ("openai", None, "s1"),
        ("openai", {"setCacheKey": False}, None),
        (COMPATIBLE_PACKAGE, None, None),
        (COMPATIBLE_PACKAGE, {"setCacheKey": True}, "s1"),
        ("anthropic", {"setCacheKey": True}, None),
    ],
)
def test_session_id_is_cache_key_where_supported(package, provider_options, expected_key):
    assert (
        resolve_request_settings(
            make_route(package, "m", provider_options=provider_options), session_id="s1"
        ).options.get("promptCacheKey")
        == expected_key
    )


def test_long_session_id_is_hashed_to_unique_cache_key():
    route = make_route("openai", "m")
    keys = {
        resolve_request_settings(route, session_id="s" * 80 + suffix).options["promptCacheKey"]
        for suffix in "ab"
    }
    assert [len(key) for key in keys] == [64, 64]


@pytest.mark.parametrize(
    ("route", "expected_options"),
    [
        (
            make_route("openai", "gpt-5"),
            {"store": False, "include": ENCRYPTED_REASONING_INCLUDE, "reasoningEffort": "minimal"},
        ),
        (make_route("anthropic", "claude-haiku-4-5"), {}),
        (make_route("anthropic", "claude-sonnet-4-6"), {"effort": "low"}),
        (make_route("google", "gemini-2.5-flash"), {"thinkingConfig": {"thinkingBudget": 0}}),
        (make_route("google", "gemini-2.5-pro"), {"thinkingConfig": {"thinkingBudget": 128}}),
        (make_route(COMPATIBLE_PACKAGE, "glm-4.7", provider="zai"), {"thinking": {"type": "disabled"}}),
    ],
)
def test_small_request_minimizes_reasoning(route, expected_options):
    changes = []
    assert resolve_request_settings(route, changes, small=True, variant="high").options == expected_options
    assert [change.rule for change in changes] == ["small-call"]


def test_unknown_variant_error_lists_valid_variants():
    with pytest.raises(mp.InvalidRequest, match=r"no variant 'hihg'\. Choose one of: high, max\."):
        resolve_request_settings(make_route("anthropic", "claude-haiku-4-5"), variant="hihg")
    with pytest.raises(mp.InvalidRequest, match="It has none"):
        resolve_request_settings(make_route(COMPATIBLE_PACKAGE, "m", reasoning=False), variant="high")


@pytest.mark.parametrize(
    ("field_name", "value"),
    [
        *[("temperature", value) for value in (float("nan"), float("inf"), -0.1, "0.5", True)],
        *[("top_p", value) for value in (float("nan"), 1.5, -1)],
        *[("max_output_tokens", value) for value in (0, -5, 1.5, "9", 10**30)],
    ],
)
def test_invalid_number_error_includes_field_name(field_name, value):
    with pytest.raises(mp.InvalidRequest, match=f"^`{field_name}` must be .* got "):
        resolve_request_settings(make_route(COMPATIBLE_PACKAGE, "m"), **{field_name: value})


def test_request_accepts_options_for_multiple_providers():
    options = {"c": 1, "bedrock": {"a": 1, "c": 2}, "mine": {"a": 3}, "openai": {"b": 4}}
    changes = []
    route = make_route("amazon-bedrock", "m", provider="mine")
    assert resolve_request_settings(route, changes, options=options).options == {"c": 2, "a": 3}
    assert [(change.rule, "'openai'" in change.detail) for change in changes] == [("foreign-option", True)]


def test_other_protocol_option_is_dropped_and_unknown_option_passes_through():
    changes = []
    options = {"thinkingConfig": {"thinkingBudget": 1}, "metadata": {"a": "b"}}
    assert resolve_request_settings(
        make_route(COMPATIBLE_PACKAGE, "m"), changes, options=options
    ).options == {"metadata": {"a": "b"}}
    assert [change.rule for change in changes] == ["foreign-option"]


def test_reasoning_effort_selects_matching_variant_on_other_protocols():
    options = resolve_request_settings(
        make_route("anthropic", "claude-sonnet-4-6"), options={"reasoningEffort": "low"}
    ).options
    assert options == {"thinking": {"type": "adaptive"}, "effort": "low"}


def test_vercel_routing_options_merge_with_defaults():
    options = resolve_request_settings(
        make_route("gateway", "m"), options={"gateway": {"order": ["a"]}}
    ).options
    assert options == {"providerOptions": {"gateway": {"caching": "auto", "order": ["a"]}}}


def test_none_removes_default_and_wire_name_overrides_it():
    route = make_route(COMPATIBLE_PACKAGE, "gpt-5")
    assert resolve_request_settings(route, options={"reasoningEffort": None}).options == {}
    assert resolve_request_settings(route, options={"reasoning_effort": "low"}).options == {
        "reasoningEffort": "low"
    }


def test_overriding_option_clears_conflicting_fields():
    disabled_options = {"thinking": {"type": "disabled"}}
    assert (
        resolve_request_settings(
            make_route("anthropic", "claude-haiku-4-5"), variant="high", options=disabled_options
        ).options
        == disabled_options
    )
    gemini_settings = resolve_request_settings(
        make_route("google", "gemini-3-pro"), options={"thinkingConfig": {"thinkingBudget": 9}}
    )
    assert gemini_settings.options == {"thinkingConfig": {"includeThoughts": True, "thinkingBudget": 9}}


def test_top_k_is_read_from_options():
    settings = resolve_request_settings(make_route(COMPATIBLE_PACKAGE, "m"), options={"top_k": 20})
    assert (settings.top_k, settings.options) == (20, {})


def test_request_fields_override_numeric_options():
    route = make_route(
        COMPATIBLE_PACKAGE, "qwen3", options={"temperature": 0.7, "top_p": 0.8, "max_tokens": 50}
    )
    settings = resolve_request_settings(route, temperature=0)
    assert (settings.temperature, settings.top_p, settings.max_output_tokens) == (0, 0.8, 50)
    assert settings.options == {}


def test_max_completion_tokens_replaces_default_limit():
    settings = resolve_request_settings(
        make_route(COMPATIBLE_PACKAGE, "m"), options={"max_completion_tokens": 50}
    )
    assert (settings.max_output_tokens, settings.options) == (None, {"max_completion_tokens": 50})


def test_openrouter_effort_is_sent_in_single_field():
    options = resolve_request_settings(
        make_route(OPENROUTER_PACKAGE, "google/gemini-3-pro"), options={"reasoningEffort": "low"}
    ).options
    assert options == {"usage": {"include": True}, "reasoning": {"effort": "low"}}
