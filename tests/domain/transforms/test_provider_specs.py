"""Provider specs, and dialect overrides from the config and from plugins."""

import json
from pathlib import Path
from typing import get_type_hints

import attrs
import pytest

import modelport as mp
from modelport.adapters.plugins.fixed import FixedPlugins
from modelport.domain.providers import packages
from modelport.domain.transforms.family import ModelRule
from modelport.domain.transforms.profile import build_profile
from modelport.domain.wire.dialect import Dialect, DialectOverrides
from tests.support.providers import get_prepare_error, make_provider_layer
from tests.support.routes import make_route


def prepare_request(provider_fields=None, model_fields=None, plugin_dialects=None, model_id="anvil"):
    provider_config = {
        "api": "http://127.0.0.1:9/v1",
        "options": {"apiKey": "secret"},
        "models": {"anvil": model_fields or {}, "other": {}},
        **(provider_fields or {}),
    }
    plugins = FixedPlugins((mp.Plugin(name="quirks", dialects=plugin_dialects or {}),))
    with mp.LLM(
        attrs.evolve(mp.layers.isolated({"provider": {"acme": provider_config}}), plugins=plugins)
    ) as llm:
        history = [mp.user("Hello"), mp.assistant("Hi."), mp.user("Continue.")]
        return llm.prepare(mp.Request(history, model=f"acme/{model_id}", system="Be brief."))


def get_system_role(**arguments):
    return json.loads(mp.unwrap(prepare_request(**arguments)).body)["messages"][0]["role"]


def get_dialect_and_defaults(provider):
    profile = build_profile(make_route("openai-compatible", "m", provider=provider, structured_output=True))
    return profile.dialect, profile.defaults


@pytest.mark.parametrize("provider", ["zaire-corp", "localized-corp", "llamaindex", "deepseeker", "zai-mine"])
def test_provider_id_with_known_prefix_selects_no_rules(provider):
    assert get_dialect_and_defaults(provider) == get_dialect_and_defaults("custom")


def test_related_id_shares_rules_but_not_credentials():
    assert (
        get_dialect_and_defaults("zai-coding-plan")
        == get_dialect_and_defaults("zai")
        != get_dialect_and_defaults("custom")
    )
    assert packages.get_provider_spec("opencode-go").public_key is None


def test_spec_entry_applies_headers_dialect_and_options(monkeypatch):
    rule = ModelRule(dialect={"system_role": "developer"}, options={"safe_mode": True})
    monkeypatch.setitem(packages.SPECS, "acme", packages.ProviderSpec(headers={"x-acme": "1"}, rules=(rule,)))
    request = mp.unwrap(prepare_request())
    body = json.loads(request.body)
    assert (request.headers["x-acme"], body["messages"][0]["role"], body["safe_mode"]) == (
        "1",
        "developer",
        True,
    )


def test_cerebras_is_referenced_in_only_one_source_file():
    root = Path(packages.__file__).parents[2]
    directories = ("domain", "effects", "adapters", "layers", "cli", "testing")
    paths = [path for directory in directories for path in (root / directory).rglob("*.py")]
    assert [path.name for path in paths if b"cerebras" in path.read_bytes().lower()] == ["packages.py"]


def test_dialect_overrides_and_dialect_have_equal_type_hints():
    assert get_type_hints(DialectOverrides) == get_type_hints(Dialect)


def test_config_overrides_plugin_and_model_overrides_provider():
    arguments = {"plugin_dialects": {"acme": {"system_role": "plugin-provider"}}}
    assert get_system_role() == "system"
    assert get_system_role(**arguments) == "plugin-provider"
    arguments["plugin_dialects"]["acme/anvil"] = {"system_role": "plugin-model"}
    assert get_system_role(**arguments) == "plugin-model"
    assert get_system_role(**arguments, model_id="other") == "plugin-provider"
    arguments["provider_fields"] = {"dialect": {"system_role": "config-provider"}}
    assert get_system_role(**arguments) == "config-provider"
    arguments["model_fields"] = {"dialect": {"system_role": "config-model"}}
    assert get_system_role(**arguments) == "config-model"
    assert get_system_role(**arguments, model_id="other") == "config-provider"


def test_null_override_disables_a_builtin_rule():
    model_fields = {"id": "deepseek-v4"}
    assert b"reasoning_content" in mp.unwrap(prepare_request(model_fields=model_fields)).body
    dialect = {"reasoning_field": None, "modalities": ["image"], "schema_rules": ["inline-refs"]}
    assert b"reasoning_content" not in mp.unwrap(prepare_request({"dialect": dialect}, model_fields)).body


@pytest.mark.parametrize(
    ("dialect", "expected_message"),
    [
        ({"single_sytem": True}, 'Did you mean "single_system"'),
        ({"streamUsage": False}, 'Did you mean "stream_usage"'),
        ({"zzz": 1}, "is not a dialect field"),
        ({"single_system": "true"}, "must be a boolean"),
        ({"id_format": "uuid"}, "must be one of alnum9, any, word, got 'uuid'"),
        ({"id_length": 3}, "must be an integer >= 14, got 3"),
        ({"modalities": "image"}, "must be a list"),
        ({"schema_rules": ["flatten"]}, "schema_rules[0] must be one of"),
        ({"system_role": None}, "must be a string"),
        ({"system_role": ""}, "must not be empty"),
    ],
)
def test_invalid_dialect_override_is_rejected(dialect, expected_message):
    provider_error = str(prepare_request({"dialect": dialect}).failure())
    model_error = str(prepare_request(model_fields={"dialect": dialect}).failure())
    with pytest.raises(ValueError, match=r"dialects\.acme") as plugin_error:
        mp.Plugin(name="quirks", dialects={"acme": dialect})
    assert "provider.acme.dialect" in provider_error
    assert "provider.acme.models.anvil.dialect" in model_error
    assert all(
        expected_message in message for message in (provider_error, model_error, str(plugin_error.value))
    )


@pytest.mark.parametrize(
    "provider_config",
    [
        {"npm": "@ai-sdk/amazon-bedrock", "models": {"m": {}}},
        {"npm": "@ai-sdk/google-vertex", "models": {"m": {}}},
        {"protocol": "bedrock-converse"},
        {"models": {"m": {"provider": {"npm": "@ai-sdk/amazon-bedrock"}}}},
    ],
)
def test_package_override_does_not_select_another_vendor_host(provider_config):
    catalog = {"acme": {"npm": "acme-provider", "env": ["ACME_KEY"], "models": {"m": {}}}}
    layer = make_provider_layer({"ACME_KEY": "secret"}, catalog=catalog, acme=provider_config)
    assert "provider.acme.options.baseURL" in get_prepare_error(layer, "acme/m", mp.InitError)
