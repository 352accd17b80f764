import pickle
from decimal import Decimal

import pytest

from modelport.adapters.catalog.sources import FixedCatalog
from modelport.adapters.config import FixedConfig
from modelport.domain.catalog.models import build_models
from modelport.domain.errors import InvalidRequest
from modelport.domain.model import Api, CacheCost, Cost, Limit

LONG_CONTEXT_COST = {"input": 6, "output": 22.5}
FAST_MODE_ENTRY = {
    "cost": {"input": 30, "output": 150},
    "provider": {"body": {"service_tier": "priority"}, "headers": {"acme-beta": "fast"}},
}
MODEL_ENTRIES = {
    "base": {
        "name": "Base",
        "reasoning": True,
        "reasoning_options": [{"type": "effort", "values": ["low", "high"]}],
        "modalities": {"input": ["text", "image"], "output": ["text"]},
        "limit": {"context": 400_000, "output": 64_000},
        "cost": {
            "input": 3,
            "output": 15,
            "cache_read": 0.3,
            "tiers": [{**LONG_CONTEXT_COST, "tier": {"type": "context", "size": 272_000}}],
            "context_over_200k": LONG_CONTEXT_COST,
        },
        "experimental": {"modes": {"very-fast": FAST_MODE_ENTRY}},
    },
    "other": {"provider": {"npm": "@ai-sdk/anthropic", "api": "https://acme.test/anthropic"}},
    "deprecated": {"status": "deprecated"},
    "alpha": {"status": "alpha"},
    "router": {"cost": {"input": -1, "output": -1}},
    "invalid-limit": {"limit": {"context": "many"}},
    "null-entry": None,
}
ACME_PROVIDER_ENTRY = {
    "env": ["ACME_KEY"],
    "npm": "@ai-sdk/groq",
    "api": "https://acme.test/v1",
    "models": MODEL_ENTRIES,
}


def build_test_models(
    provider_config=None, provider="acme", catalog_entry=ACME_PROVIDER_ENTRY, **build_options
):
    config = FixedConfig({"provider": {provider: provider_config or {}}}).load().unwrap().provider[provider]
    assert config.error is None
    return build_models(provider, FixedCatalog({"acme": catalog_entry}).load(), config, **build_options)


def test_invalid_entries_are_skipped():
    catalog_json = {
        "acme": ACME_PROVIDER_ENTRY,
        "a": None,
        "b": {"models": []},
        "c": {"env": "KEY", "models": {}},
    }
    assert list(FixedCatalog(catalog_json).load().providers) == ["acme"]
    assert list(build_test_models()) == ["base", "base-very-fast", "other", "router"]
    assert "invalid-limit" not in build_test_models() and 5 not in build_test_models()


def test_non_dict_catalog_is_rejected():
    with pytest.raises(InvalidRequest, match=r"must be a dict.*got str"):
        FixedCatalog("api.json")


def test_prices_and_tier_thresholds_match_catalog():
    tiers = ((272_000, Cost(Decimal(6), Decimal("22.5"))),)
    assert build_test_models()["base"].cost == Cost(
        Decimal(3), Decimal(15), CacheCost(Decimal("0.3")), tiers=tiers
    )
    assert build_test_models()["other"].cost is None and build_test_models()["router"].cost is None


def test_mode_shares_wire_id_and_has_separate_price():
    fast_model = build_test_models()["base-very-fast"]
    assert (fast_model.api.id, fast_model.name, fast_model.cost) == (
        "base",
        "Base Very-fast",
        Cost(Decimal(30), Decimal(150)),
    )
    assert (fast_model.options, fast_model.headers) == ({"serviceTier": "priority"}, {"acme-beta": "fast"})


@pytest.mark.parametrize(
    ("provider_config", "model_id", "expected_reason"),
    [
        ({}, "deprecated", '"status": "active"'),
        ({}, "alpha", "MODELPORT_ENABLE_EXPERIMENTAL_MODELS"),
        ({"blacklist": ["base"]}, "base", "provider.acme.blacklist"),
        ({"whitelist": ["base"]}, "base-very-fast", "provider.acme.whitelist"),
        ({"models": {"base": {"disable": True}}}, "base", '"disable"'),
    ],
)
def test_hidden_model_is_absent_with_reason(provider_config, model_id, expected_reason):
    models = build_test_models(provider_config)
    assert model_id not in models and model_id not in list(models)
    assert expected_reason in models.get_exclusion_reason(model_id)


def test_alpha_and_deprecated_models_can_be_enabled():
    assert {"deprecated", "alpha"} <= set(
        build_test_models({"models": {"deprecated": {"status": "active"}}}, includes_alpha=True)
    )
    assert not build_test_models({"whitelist": []})


def test_config_overrides_only_specified_fields():
    overrides = {"limit": {"output": 9}, "variants": {"low": {"disabled": True}, "custom": {"seed": 1}}}
    base_model = build_test_models({"models": {"base": overrides}})["base"]
    assert (base_model.limit, base_model.cost) == (Limit(400_000, 9), build_test_models()["base"].cost)
    assert base_model.variants == {
        "high": build_test_models()["base"].variants["high"],
        "custom": {"seed": 1},
    }


def test_alias_and_deployment_inherit_from_catalog():
    models = build_test_models(
        {"models": {"alias": {"id": "base-very-fast"}, "base": {"id": "my-deployment"}}}
    )
    assert (models["alias"].api.id, models["alias"].options) == ("base", {"serviceTier": "priority"})
    assert (models["base"].api.id, models["base"].limit.context) == ("my-deployment", 400_000)


def test_unknown_model_has_permissive_defaults_unless_configured():
    overrides = {"m": {}, "text": {"attachment": False, "temperature": False}, "deepseek-x": {}}
    models = build_test_models({"models": overrides}, provider="custom", served_ids=["listed"])
    for name in ("m", "listed"):
        capabilities = models[name].capabilities
        assert (
            capabilities.temperature
            and capabilities.toolcall
            and capabilities.input.image
            and capabilities.input.pdf
        )
        assert (models[name].cost, models[name].limit) == (None, Limit())
    assert not models["text"].capabilities.input.image and not models["text"].capabilities.temperature
    assert models["deepseek-x"].capabilities.interleaved == "reasoning_content"


def test_config_sets_long_context_price():
    cost = build_test_models(
        {"models": {"m": {"cost": {"input": 0, "output": 1, "context_over_200k": LONG_CONTEXT_COST}}}}
    )["m"].cost
    assert (cost.input, cost.tiers) == (0, ((200_000, Cost(Decimal(6), Decimal("22.5"))),))


def test_configured_api_applies_to_all_models_and_npm_to_listed_models():
    models = build_test_models({"api": "https://proxy.test", "npm": "@ai-sdk/openai", "models": {"base": {}}})
    assert models["base"].api == Api("base", "https://proxy.test", "@ai-sdk/openai")
    assert models["other"].api == Api("other", "https://proxy.test", "@ai-sdk/anthropic")


@pytest.mark.parametrize(
    ("protocol", "url", "expected_npm"),
    [
        ("openai-chat", "https://acme.test", "@ai-sdk/groq"),
        ("gemini", "https://acme.test", "@ai-sdk/google"),
        ("gemini", None, "@ai-sdk/google"),
    ],
)
def test_protocol_overrides_package_only_when_unsupported(protocol, url, expected_npm):
    api = build_test_models({"protocol": protocol}, catalog_entry=ACME_PROVIDER_ENTRY | {"api": url})[
        "base"
    ].api
    assert (api.protocol, api.npm) == (protocol, expected_npm)


def test_lookup_reads_only_requested_model():
    class RecordingDict(dict):
        def __getitem__(self, name):
            accessed_ids.append(name)
            return super().__getitem__(name)

    accessed_ids = []
    assert (
        build_test_models(catalog_entry=ACME_PROVIDER_ENTRY | {"models": RecordingDict(MODEL_ENTRIES)})[
            "other"
        ].id
        == "other"
    )
    assert accessed_ids == ["other"]


def test_bundled_catalog_loads_and_its_models_are_picklable():
    catalog = FixedCatalog().load()
    models = build_models("anthropic", catalog)
    assert len(catalog.providers) > 200 and catalog.providers["anthropic"].env == ("ANTHROPIC_API_KEY",)
    assert models["claude-sonnet-4-5"].cost.cache.read == Decimal("0.3")
    assert pickle.loads(pickle.dumps(models)) == dict(models)
