"""Factories for the models and routes that transform rules read."""

import attrs

from modelport.domain.model import Api, Capabilities, Limit, Modalities, Model, Provider, Route
from modelport.domain.providers.packages import PACKAGES_BY_NAME
from modelport.domain.transforms.variants import build_variants

OPENROUTER_PACKAGE = "@openrouter/ai-sdk-provider"
ALL_INPUT_MODALITIES = Modalities(image=True, audio=True, video=True, pdf=True)


def make_model(package, wire_id, *, provider="custom", local_id=None, limit=(200_000, 64_000), **overrides):
    """Return a reasoning model with built-in variants. `overrides` sets capabilities or `Model` fields."""
    fields = {
        name: overrides.pop(name) for name in ("options", "release_date", "family") if name in overrides
    }
    capabilities = Capabilities(
        **{"temperature": True, "reasoning": True, "input": ALL_INPUT_MODALITIES, **overrides}
    )
    api = Api(wire_id, npm=package)
    model = Model(
        local_id or wire_id, provider, api, capabilities=capabilities, limit=Limit(*limit), **fields
    )
    return attrs.evolve(model, variants=build_variants(model, None))


def make_route(
    package, wire_id, *, protocol=None, url="http://127.0.0.1:9/v1", provider_options=None, **overrides
):
    """Return a route to `make_model(...)`. `provider_options` contains the provider's options."""
    model = make_model(package, wire_id, **overrides)
    provider = Provider(model.provider_id, "", "config", options=provider_options)
    return Route(model, provider, protocol or PACKAGES_BY_NAME[package].protocol, package, url, wire_id)
