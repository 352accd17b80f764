import pytest

from modelport.domain.model import Modalities
from modelport.domain.transforms.profile import build_profile
from modelport.domain.wire.dialect import Dialect
from tests.support.routes import OPENROUTER_PACKAGE, make_route

COMPATIBLE_PACKAGE = "openai-compatible"
PROFILE_ARN = "arn:aws:bedrock:us-east-1:1:application-inference-profile/abc"


@pytest.mark.parametrize(
    ("route", "expected"),
    [
        (
            make_route(COMPATIBLE_PACKAGE, "m"),
            {"id_length": 40, "cache_marker": None, "single_system": False},
        ),
        (
            make_route(COMPATIBLE_PACKAGE, "Devstral-Small"),
            {"id_format": "alnum9", "assistant_after_results": True},
        ),
        (
            make_route(OPENROUTER_PACKAGE, "mistralai/codestral"),
            {"id_format": "alnum9", "required_choice": "required"},
        ),
        (make_route("mistral", "ft:mine"), {"id_format": "alnum9", "required_choice": "any"}),
        (make_route(COMPATIBLE_PACKAGE, "m", url="https://api.mistral.ai/v1"), {"stream_usage": False}),
        (make_route(COMPATIBLE_PACKAGE, "m", toolcall=False), {"takes_tools": False}),
        (make_route(COMPATIBLE_PACKAGE, "Qwen3-8B"), {"single_system": True}),
        (make_route(COMPATIBLE_PACKAGE, "m", provider="ollama"), {"single_system": True}),
        (make_route(COMPATIBLE_PACKAGE, "deepseek-v4-pro"), {"reasoning_field": "reasoning_content"}),
        (
            make_route(COMPATIBLE_PACKAGE, "m", interleaved="reasoning_content"),
            {"reasoning_field": "reasoning_content"},
        ),
        (make_route("groq", "kimi-k2", interleaved="reasoning_content"), {"reasoning_field": None}),
        (make_route("google", "gemini-2.5-pro"), {"sign_calls": False, "native_output_with_tools": False}),
        (make_route("google", "gemini-flash-latest"), {"sign_calls": True, "native_output_with_tools": True}),
        (
            make_route(COMPATIBLE_PACKAGE, "gemini-3-pro"),
            {"sign_calls": True, "schema_rules": ("object-root", "gemini-subset")},
        ),
        (
            make_route("anthropic", "MiniMax-M3"),
            {"cache_marker": "cache_control", "result_modalities": set()},
        ),
        (
            make_route(OPENROUTER_PACKAGE, "anthropic/claude-opus-5"),
            {"cache_marker": "cache_control", "id_format": "word"},
        ),
        (make_route(OPENROUTER_PACKAGE, "openai/gpt-5"), {"cache_marker": None, "system_role": "system"}),
        (make_route("gateway", "anthropic/claude-opus-5"), {"cache_marker": None}),
        (
            make_route("github-copilot", "claude-opus-5", provider="github-copilot"),
            {"cache_marker": "copilot_cache_control", "dummy_tool": True},
        ),
        (
            make_route("amazon-bedrock", "anthropic.claude-3-haiku"),
            {"cache_marker": None, "dummy_tool": True},
        ),
        (
            make_route("amazon-bedrock", PROFILE_ARN, local_id="claude-sonnet-4-5"),
            {"cache_marker": "cachePoint", "vendor": "anthropic"},
        ),
        (make_route("amazon-bedrock", "amazon.nova-pro"), {"cache_marker": None, "vendor": "amazon"}),
        (make_route("openai", "gpt-5"), {"system_role": "developer", "stored_items": False, "id_length": 64}),
        (make_route("openai", "gpt-5", options={"store": True}), {"stored_items": True}),
        (
            make_route("openai", "gpt-4.1", reasoning=False),
            {"system_role": "system", "reasoning_model": False},
        ),
        (make_route("xai", "grok-4"), {"system_role": "system", "reasoning_model": True}),
        (
            make_route(COMPATIBLE_PACKAGE, "o3", url="https://api.openai.com/v1"),
            {"output_limit_field": "max_completion_tokens"},
        ),
        (
            make_route(COMPATIBLE_PACKAGE, "m", provider_options={"includeUsage": False}),
            {"stream_usage": False},
        ),
        (
            make_route(COMPATIBLE_PACKAGE, "m", structured_output=True),
            {"native_output": True, "native_output_with_tools": False},
        ),
        (
            make_route(COMPATIBLE_PACKAGE, "m", provider="deepseek", structured_output=True),
            {"native_output": False},
        ),
    ],
)
def test_dialect_depends_on_protocol_family_and_host(route, expected):
    dialect = build_profile(route).dialect
    assert {name: getattr(dialect, name) for name in expected} == expected


@pytest.mark.parametrize(
    "route_arguments",
    [
        {"provider_options": {"litellmProxy": True}},
        {"provider": "my-LiteLLM"},
        {"url": "http://127.0.0.1/litellm"},
    ],
)
def test_litellm_is_detected_by_option_id_or_url(route_arguments):
    assert build_profile(make_route(COMPATIBLE_PACKAGE, "m", **route_arguments)).dialect.dummy_tool
    assert not build_profile(make_route(COMPATIBLE_PACKAGE, "m")).dialect.dummy_tool


def test_modalities_require_model_and_protocol_support():
    assert build_profile(make_route("anthropic", "claude-opus-5")).dialect.modalities == {"image", "pdf"}
    dialect = build_profile(
        make_route("anthropic", "claude-opus-5", input=Modalities(pdf=True, audio=True))
    ).dialect
    assert (dialect.modalities, dialect.result_modalities) == ({"pdf"}, {"pdf"})


def test_dialect_is_hashable():
    first_dialect, second_dialect = (
        build_profile(make_route(COMPATIBLE_PACKAGE, "m")).dialect for _ in range(2)
    )
    assert len({first_dialect, second_dialect, Dialect()}) == 2
