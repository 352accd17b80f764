import pytest

from modelport.adapters.catalog.sources import load_bundled_catalog
from modelport.domain.catalog.index import build_catalog
from modelport.domain.catalog.models import build_models
from modelport.domain.errors import InvalidRequest
from modelport.domain.ids import ModelRef
from modelport.domain.model import Provider
from modelport.domain.providers.selection import (
    ModelQuery,
    search_models,
    select_default_model,
    select_small_model,
    suggest_models,
)


def build_providers_from_catalog(catalog, provider_ids):
    return {
        provider_id: Provider(provider_id, provider_id, "env", models=build_models(provider_id, catalog))
        for provider_id in provider_ids
    }


def make_providers(**models_by_provider):
    return build_providers_from_catalog(
        build_catalog({name: {"models": models} for name, models in models_by_provider.items()}),
        models_by_provider,
    )


def make_model_entry(release_date, **fields):
    return {"release_date": release_date, **fields}


OPENAI_MODEL_ENTRIES = {
    "gpt-5": make_model_entry("2025-08"),
    "gpt-5.2": make_model_entry("2025-12"),
    "gpt-5.3-pro": make_model_entry("2026-01"),
    "gpt-5.3-nano": make_model_entry("2026-01", family="gpt-nano"),
    "gpt-5.3-draw": make_model_entry("2026-01", modalities={"output": ["text", "image"]}),
    "gpt-5.3-plain": make_model_entry("2026-01", tool_call=False),
    "gpt-6": make_model_entry("2026-09"),
}
MODELS_BY_PROVIDER = {
    "google": {
        "gemini-3-pro": make_model_entry("2026-05"),
        "gemini-3-pro-image": make_model_entry("2026-06"),
    },
    "anthropic": {"claude-sonnet-4-5": make_model_entry("2026-04")},
    "openai": OPENAI_MODEL_ENTRIES,
}


def test_default_model_is_newest_general_chat_model_of_preferred_family():
    providers = make_providers(**MODELS_BY_PROVIDER)
    selected_refs = []
    while model := select_default_model(providers):
        selected_refs.append(str(model.ref))
        del providers[model.provider_id]
    assert selected_refs == ["openai/gpt-5.2", "anthropic/claude-sonnet-4-5", "google/gemini-3-pro"]


def test_default_model_prefers_recent_then_configured_provider():
    recent_refs = [ModelRef("missing", "m"), ModelRef("openai", "missing"), ModelRef("openai", "gpt-6")]
    assert select_default_model(make_providers(**MODELS_BY_PROVIDER), recent_refs, ["google"]).id == "gpt-6"
    assert select_default_model(make_providers(**MODELS_BY_PROVIDER), (), ["google"]).id == "gemini-3-pro"


def test_default_model_outside_known_families_is_chat_model_or_none():
    non_chat_models = {
        "scribe": make_model_entry("2026-09", type="transcription"),
        "nomic-embed-text": make_model_entry("2026-09"),
    }
    assert (
        select_default_model(make_providers(p=non_chat_models | {"llama": make_model_entry("2024-01")})).id
        == "llama"
    )
    assert select_default_model(make_providers(p=non_chat_models)) is None


def test_small_model_is_selected_by_family_except_on_azure():
    providers = make_providers(openai=OPENAI_MODEL_ENTRIES, azure=OPENAI_MODEL_ENTRIES)
    assert (select_small_model(providers["openai"]).id, select_small_model(providers["azure"])) == (
        "gpt-5.3-nano",
        None,
    )


@pytest.mark.parametrize(
    ("prefixes", "region", "expected_prefix"),
    [
        (["", "us.", "global."], "us-east-1", "global."),
        (["", "us.", "eu."], "eu-west-1", "eu."),
        (["us.", ""], "", ""),
    ],
)
def test_bedrock_small_model_matches_region(prefixes, region, expected_prefix):
    model_entries = {f"{prefix}anthropic.haiku": {"family": "claude-haiku"} for prefix in prefixes}
    bedrock_provider = make_providers(**{"amazon-bedrock": model_entries})["amazon-bedrock"]
    assert select_small_model(bedrock_provider, region).id == f"{expected_prefix}anthropic.haiku"


SEARCH_MODEL_ENTRIES = {
    "a-large": {"reasoning": True, "limit": {"context": 900}, "cost": {"input": 3, "output": 15}},
    "b-small": {
        "name": "Small Vision",
        "modalities": {"input": ["text", "image"]},
        "cost": {"input": 0.1, "output": 1},
    },
    "c-unpriced": {"limit": {"context": 500}},
    "d-vectors": {"type": "embedding"},
}


@pytest.mark.parametrize(
    ("query", "expected_id_initials"),
    [
        (ModelQuery(), "abc"),
        (ModelQuery("VISION acme/"), "b"),
        (ModelQuery(capabilities="reasoning"), "a"),
        (ModelQuery(input=["image"]), "b"),
        (ModelQuery(min_context=500), "ac"),
        (ModelQuery(max_input_price=0.1), "b"),
        (ModelQuery(max_output_price="15"), "ba"),
        (ModelQuery(type=None, limit=9), "abcd"),
        (ModelQuery(limit=1), "a"),
        (ModelQuery(provider="other"), ""),
    ],
)
def test_search_returns_models_matching_all_filters(query, expected_id_initials):
    assert (
        "".join(model.id[0] for model in search_models(make_providers(acme=SEARCH_MODEL_ENTRIES), query))
        == expected_id_initials
    )


@pytest.mark.parametrize(
    ("query_arguments", "expected_message"),
    [
        ({"capabilities": ["vision"]}, "`ModelQuery.capabilities` accepts toolcall"),
        ({"input": "png"}, "`ModelQuery.input` accepts audio"),
        ({"max_input_price": "$3"}, "USD per million"),
        ({"max_input_price": float("nan")}, "USD per million"),
        ({"min_context": "128k"}, "must be an integer >= 0"),
        ({"limit": -1}, "must be an integer >= 0"),
    ],
)
def test_invalid_query_error_lists_valid_values(query_arguments, expected_message):
    with pytest.raises(InvalidRequest, match=expected_message):
        ModelQuery(**query_arguments)


@pytest.mark.parametrize(
    ("input_name", "expected_suggestion"),
    [
        ("anthropic/claude-sonet-4-5", "anthropic/claude-sonnet-4-5"),
        ("antropic/claude-sonnet-4.5", "anthropic/claude-sonnet-4-5"),
        ("openai/claude-sonnet-4-5", "anthropic/claude-sonnet-4-5"),
        ("OpenAI/GPT-5", "openai/gpt-5"),
        ("gpt4o", "openai/gpt-4o"),
        ("gemini/gemini-2.5-flash", "google/gemini-2.5-flash"),
    ],
)
def test_misspelled_name_returns_three_ranked_suggestions(input_name, expected_suggestion):
    catalog = load_bundled_catalog()
    suggestions = suggest_models(
        input_name, build_providers_from_catalog(catalog, ["openai", "anthropic"]), catalog
    )
    assert (suggestions[0], len(suggestions)) == (expected_suggestion, 3)


@pytest.mark.parametrize(
    "input_name", ["zzzz/qqqq", "openai/nope", "", "/", "q" * 100_000], ids=lambda name: name[:12]
)
def test_dissimilar_name_returns_no_suggestions(input_name):
    assert suggest_models(input_name, {}, load_bundled_catalog()) == ()
