"""Layers over the bundled catalog, and helpers that resolve a model name."""

import json

from attrs import evolve

import modelport as mp
from modelport.adapters.auth.stores import MemoryAuthStore
from modelport.adapters.runtime.workers import run_sync

from .calls import encode_sse

CHAT_REPLY = encode_sse({"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}, "[DONE]")


def make_provider_layer(env=None, logins=None, config=None, transport=None, catalog=None, **providers):
    """Return a layer in which each keyword is a provider's config, with `_` for `-` in its id."""
    provider_configs = {name.replace("_", "-"): entry for name, entry in providers.items()}
    config = {"provider": provider_configs, **(config or {})}
    layer = mp.layers.isolated(config=config, env=env, catalog=catalog, transport=transport)
    return evolve(layer, auth=MemoryAuthStore(logins)) if logins else layer


def prepare_request(layer, model, **settings):
    with mp.LLM(layer) as llm:
        return mp.unwrap(llm.prepare(mp.Request("Hello", model=model, **settings)))


def get_wire_model_id(layer, model_name):
    return json.loads(prepare_request(layer, model_name).body)["model"]


def get_prepare_error(layer, model_name, error_class):
    """Return the message of the error, of type `error_class`, from preparing a request."""
    with mp.LLM(layer) as llm:
        error = llm.prepare(mp.Request("Hello", model=model_name)).failure()
    assert type(error) is error_class, repr(error)
    return str(error)


def get_provider_sources(layer):
    """Return the `source` of each available provider, keyed by provider id."""
    with mp.LLM(layer) as llm:
        return {name: provider.source for name, provider in mp.unwrap(llm.providers()).items()}


def resolve_route(layer, model_name):
    with mp.LLM(layer) as llm:
        return mp.unwrap(run_sync(llm.session.registry.resolve_model(model_name))).route
