import re
from urllib.parse import urlsplit

from attrs import evolve
from hypothesis import given, strategies as st

import modelport as mp
from modelport.domain.providers.urls import expand_url_template
from tests.support.providers import make_provider_layer

# Each provider's API key variable, the only domain that may receive the key, and a model id.
PROVIDER_CASES = {
    "openai": ("OPENAI_API_KEY", "api.openai.com", "gpt-5"),
    "anthropic": ("ANTHROPIC_API_KEY", "api.anthropic.com", "claude-sonnet-4-5"),
    "google": ("GEMINI_API_KEY", "googleapis.com", "gemini-2.5-flash"),
    "groq": ("GROQ_API_KEY", "api.groq.com", "openai/gpt-oss-120b"),
    "azure": ("AZURE_API_KEY", "azure.com", "gpt-5.4"),
    "amazon-bedrock": ("AWS_BEARER_TOKEN_BEDROCK", "amazonaws.com", "amazon.nova-pro-v1:0"),
    "cloudflare-ai-gateway": ("CLOUDFLARE_API_TOKEN", "cloudflare.com", "openai/gpt-5"),
    "watsonx": ("WATSONX_AI_APIKEY", "ibm.com", "m"),
    "custom": ("CUSTOM_API_KEY", "custom.example", "m"),
}
SETTING_VARIABLES = ["AZURE_RESOURCE_NAME", "AWS_REGION", "CLOUDFLARE_ACCOUNT_ID", "CLOUDFLARE_GATEWAY_ID"]
PACKAGE_NAMES = ["openai", "anthropic", "google", "azure", "amazon-bedrock", "google-vertex", "groq"]
PROVIDER_ID_STRATEGY = st.sampled_from(sorted(PROVIDER_CASES))
URL_VALUE_STRATEGY = st.sampled_from(
    ["eu-west-1", "x.example/", "x.example#", "a@x.example", "https://x.example", ".."]
)


@st.composite
def draw_provider_entry(draw, provider_id):
    entry = {
        "models": {
            PROVIDER_CASES[provider_id][2]: draw(
                st.fixed_dictionaries({}, optional={"disable": st.booleans()})
            )
        }
    }
    if draw(st.booleans()):
        entry["npm"] = f"@ai-sdk/{draw(st.sampled_from(PACKAGE_NAMES))}"
    if draw(st.booleans()):
        entry["protocol"] = draw(st.sampled_from(["openai-chat", "anthropic-messages", "gemini"]))
    if provider_id == "custom" or draw(st.booleans()):
        entry["options"] = {"baseURL": f"https://{provider_id}.example/v1"}
    return {**entry, "env": ["CUSTOM_API_KEY"]} if provider_id == "custom" else entry


@st.composite
def draw_provider_setup(draw):
    env = {
        PROVIDER_CASES[provider_id][0]: f"secret-of-{provider_id}!"
        for provider_id in draw(st.sets(PROVIDER_ID_STRATEGY, min_size=3))
    }
    env |= draw(st.dictionaries(st.sampled_from(SETTING_VARIABLES), URL_VALUE_STRATEGY))
    logins = {
        provider_id: {"type": "api", "key": f"secret-of-{provider_id}!"}
        for provider_id in draw(st.sets(PROVIDER_ID_STRATEGY))
    }
    config = {
        "provider": {
            provider_id: draw(draw_provider_entry(provider_id))
            for provider_id in sorted(draw(st.sets(PROVIDER_ID_STRATEGY)))
        },
        "disabled_providers": sorted(draw(st.sets(PROVIDER_ID_STRATEGY, max_size=2))),
    }
    return env, logins, config


def list_providers(env, logins, config):
    with mp.LLM(make_provider_layer(env, logins, config)) as llm:
        providers = mp.unwrap(llm.providers())
        return [(evolve(provider, models={}), sorted(provider.models)) for provider in providers.values()]


def reverse_mapping(mapping):
    return dict(reversed(mapping.items()))


@given(draw_provider_setup())
def test_provider_assembly_is_independent_of_input_order(provider_setup):
    env, logins, config = provider_setup
    reversed_config = {**config, "provider": reverse_mapping(config["provider"])}
    assert list_providers(env, logins, config) == list_providers(
        reverse_mapping(env), reverse_mapping(logins), reversed_config
    )


@given(draw_provider_setup())
def test_disabled_providers_and_models_are_never_listed(provider_setup):
    config = provider_setup[2]
    for provider, model_ids in list_providers(*provider_setup):
        assert provider.id not in config["disabled_providers"]
        configured_models = config["provider"].get(provider.id, {}).get("models", {})
        assert not any(configured_models.get(model_id, {}).get("disable") for model_id in model_ids)


@given(draw_provider_setup())
def test_key_is_sent_only_to_its_provider_host(provider_setup):
    with mp.LLM(make_provider_layer(*provider_setup)) as llm:
        for provider_id, (_, domain, model_id) in PROVIDER_CASES.items():
            result = llm.prepare(mp.Request("Hello", model=f"{provider_id}/{model_id}"))
            if not mp.is_successful(result):
                assert "secret-of" not in str(result.failure())
                continue
            request = result.unwrap()
            assert set(re.findall(r"secret-of-(.*?)!", str(dict(request.headers)))) <= {provider_id}
            assert "secret-of" not in f"{request.url} {request.body}"
            assert f".{urlsplit(request.url).hostname}".endswith((f".{domain}", f".{provider_id}.example"))


@given(st.text() | URL_VALUE_STRATEGY)
def test_substituted_value_preserves_url_structure(value):
    for template in ("https://${V}.h.example/a/b", "https://x.h.example/a/${V}"):
        if url := expand_url_template(template, lambda _: value).value_or(None):
            parts = urlsplit(url)
            assert parts.hostname.endswith(".h.example")
            assert (parts.path.count("/"), parts.query, parts.fragment, parts.username) == (2, "", "", None)
