import json

from hypothesis import given, strategies as st
from returns.pipeline import is_successful

from modelport.adapters.config import FixedConfig
from modelport.domain.catalog.index import build_catalog, pack_catalog, unpack_catalog
from modelport.domain.catalog.models import build_models
from modelport.domain.catalog.refresh import restrict_refresh
from modelport.domain.config.parse import parse_json, to_strict_json

JSON_SYNTAX_STRATEGY = st.text('ab/*",]}{\\\n :', max_size=8)
SCALAR_STRATEGY = (
    st.none() | st.booleans() | st.integers(-2, 10**6) | st.floats(-1, 100) | JSON_SYNTAX_STRATEGY
)
FIELD_NAME_STRATEGY = st.sampled_from(
    [
        "id",
        "name",
        "status",
        "limit",
        "context",
        "cost",
        "input",
        "output",
        "tiers",
        "tier",
        "size",
        "modalities",
        "provider",
        "npm",
        "api",
        "models",
        "options",
        "variants",
        "reasoning",
        "reasoning_options",
        "type",
        "values",
        "experimental",
        "modes",
        "body",
        "headers",
        "interleaved",
        "apiKey",
    ]
)


def make_json_strategy(key_strategy):
    return st.recursive(
        SCALAR_STRATEGY,
        lambda children: st.lists(children, max_size=3) | st.dictionaries(key_strategy, children, max_size=3),
        max_leaves=8,
    )


ARBITRARY_ENTRY_STRATEGY = st.dictionaries(
    FIELD_NAME_STRATEGY, make_json_strategy(FIELD_NAME_STRATEGY), max_size=3
)
MODEL_ID_STRATEGY = st.sampled_from(["a", "a-fast", "b", "c"])
MODEL_ENTRY_STRATEGY = st.fixed_dictionaries(
    {},
    optional={
        "status": st.sampled_from(["beta", "alpha", "deprecated"]),
        "experimental": st.just({"modes": {"fast": {}}}),
    },
)


@given(make_json_strategy(JSON_SYNTAX_STRATEGY), st.sampled_from(['// a "b\n', "/* ] ,\n// */", " ", "\r\n"]))
def test_comments_and_trailing_commas_do_not_change_values(value, comment_or_whitespace):
    text = json.dumps([value], indent=0).replace("\n", f"\n{comment_or_whitespace}")
    assert parse_json(to_strict_json(f"{comment_or_whitespace}{text[:-1]},{comment_or_whitespace}]", {})) == [
        value
    ]


@given(st.text())
def test_env_var_is_substituted_verbatim(value):
    config = (
        FixedConfig({"provider": {"p": {"options": {"note": "<{env:X}>"}}}}, {"X": value}).load().unwrap()
    )
    assert config.provider["p"].options == {"note": f"<{value}>"}


@given(ARBITRARY_ENTRY_STRATEGY, ARBITRARY_ENTRY_STRATEGY, ARBITRARY_ENTRY_STRATEGY)
def test_any_config_returns_usable_models_or_typed_error(top_level_fields, provider_fields, model_fields):
    load_result = FixedConfig(
        {"provider": {"p": {"models": {"m": model_fields}, **provider_fields}}, **top_level_fields}
    ).load()
    if not is_successful(load_result):
        assert load_result.failure().kind == "init_error"
        return
    for provider_id, provider_config in load_result.unwrap().provider.items():
        assert all(
            built_model.provider_id == provider_id
            for built_model in build_models(provider_id, build_catalog({}), provider_config).values()
        )


@given(ARBITRARY_ENTRY_STRATEGY)
def test_invalid_catalog_entry_is_isolated_and_packing_keeps_valid_entries(entry):
    catalog = build_catalog({"p": {"models": {"arbitrary": entry, "valid": {}}}})
    unpacked_catalog = unpack_catalog(pack_catalog(catalog.decode_all(), 0.0)).catalog
    assert dict(build_models("p", catalog))["valid"] == dict(build_models("p", unpacked_catalog))["valid"]
    assert set(catalog.models("p")) <= set(unpacked_catalog.models("p"))


@given(
    st.dictionaries(MODEL_ID_STRATEGY, MODEL_ENTRY_STRATEGY),
    st.lists(MODEL_ID_STRATEGY),
    st.lists(MODEL_ID_STRATEGY),
    st.none() | st.lists(MODEL_ID_STRATEGY),
)
def test_listing_and_lookup_agree_and_exclude_hidden_models(
    catalog_models, disabled_ids, blacklist, whitelist
):
    provider_config = {
        "models": {model_id: {"disable": True} for model_id in disabled_ids},
        "blacklist": blacklist,
        "whitelist": whitelist,
    }
    config = FixedConfig({"provider": {"p": provider_config}}).load().unwrap().provider["p"]
    models = build_models("p", build_catalog({"p": {"models": catalog_models}}), config)
    found_ids = {
        model_id
        for model_id in ["a", "b", "c", "a-fast", "b-fast", "c-fast", "a-fast-fast"]
        if model_id in models
    }
    assert sorted(models) == sorted(found_ids) and bool(models) == bool(found_ids)
    assert found_ids.isdisjoint(disabled_ids + blacklist) and (
        whitelist is None or found_ids <= set(whitelist)
    )
    assert all(model.status not in ("alpha", "deprecated") for model in models.values())


URL_STRATEGY = st.sampled_from(
    [None, "https://acme.test", "https://elsewhere.test", "https://acme.test/${ACME_KEY}"]
)
ROUTE_STRATEGY = st.fixed_dictionaries(
    {"api": URL_STRATEGY, "npm": st.sampled_from([None, "@ai-sdk/openai", "@ai-sdk/azure"])}
)
PROVIDER_ENTRY_STRATEGY = st.builds(
    lambda route, env, models: {**route, "env": env, "models": models},
    ROUTE_STRATEGY,
    st.lists(st.sampled_from(["ACME_KEY", "NEW_KEY"])),
    st.dictionaries(MODEL_ID_STRATEGY, st.fixed_dictionaries({"provider": ROUTE_STRATEGY})),
)


@given(st.dictionaries(st.sampled_from(["acme", "new"]), PROVIDER_ENTRY_STRATEGY))
def test_refresh_never_routes_known_key_to_other_host(fetched_providers):
    bundled_catalog = build_catalog(
        {"acme": {"env": ["ACME_KEY"], "api": "https://acme.test", "models": {"a": {}}}}
    )
    catalog = unpack_catalog(
        pack_catalog(restrict_refresh(build_catalog(fetched_providers), bundled_catalog), 0.0)
    ).catalog
    assert {model.api.url for model in build_models("acme", catalog).values()} == {"https://acme.test"}
    assert [name for name, entry in catalog.providers.items() if "ACME_KEY" in entry.env] == ["acme"]
    assert not any("ACME_KEY" in model.api.url for model in build_models("new", catalog).values())
