"""Limits on what a refresh may change. The catalog sets the URLs that receive keys, so it is untrusted input.

Models, prices and limits are updated. An existing provider keeps its URL, package and key variables. A new
provider may read no variable with the prefix of an existing one, and is used only when the user names it.
"""

import re
from collections.abc import Mapping
from typing import Final

from msgspec.structs import replace

from ..ids import ModelID
from ..model import OPENAI_COMPATIBLE_PACKAGE
from .entries import ExperimentalEntry, ModeEntry, ModelEntry, ProviderEntry, ProviderOverride
from .index import Catalog, DecodedCatalog
from .models import get_modes

# These send only the provider's own key to the configured URL, and read no cloud credential.
_API_KEY_PACKAGES: Final = frozenset(
    {OPENAI_COMPATIBLE_PACKAGE, "@ai-sdk/openai", "@ai-sdk/anthropic", "@ai-sdk/google"}
)
_RESERVED_ENV_PREFIXES: Final = frozenset({"CF", "GCP", "GH", "MODELPORT"})
_PLACEHOLDER_PATTERN: Final = re.compile(r"\$\{([^}]*)\}")


def restrict_refresh(fetched_catalog: Catalog, base_catalog: Catalog) -> DecodedCatalog:
    """Restrict `fetched_catalog` to the routes of `base_catalog`.

    Providers that `fetched_catalog` lacks are kept, to reserve their variables.
    """
    restricted_catalog: DecodedCatalog = {}
    for provider, base_models in base_catalog.decode_all().items():
        restricted_catalog[provider] = (
            _restrict_models(provider, fetched_catalog.models(provider.id).decode_all(), base_models)
            or base_models
        )
    reserved_prefixes = {
        *_list_variable_prefixes(provider, models) for provider, models in restricted_catalog.items()
    } | _RESERVED_ENV_PREFIXES
    for provider_id, provider in fetched_catalog.providers.items():
        if provider_id not in base_catalog.providers and (
            restricted_provider := _restrict_new_provider(provider, reserved_prefixes)
        ):
            restricted_catalog[restricted_provider] = _restrict_models(
                restricted_provider, fetched_catalog.models(provider_id).decode_all(), {}
            )
    return restricted_catalog


def _get_package_and_url(provider: ProviderEntry, model_entry: ModelEntry) -> tuple[str, str]:
    override = model_entry.provider or ProviderOverride()
    return override.npm or provider.npm, override.api or provider.api


def _list_variable_prefixes(provider: ProviderEntry, models: Mapping[ModelID, ModelEntry]) -> set[str]:
    urls = " ".join({provider.api, *(_get_package_and_url(provider, model)[1] for model in models.values())})
    return {_get_variable_prefix(name) for name in (*provider.env, *_PLACEHOLDER_PATTERN.findall(urls))}


def _get_variable_prefix(variable: str) -> str:
    """Return the text before the first `_`, so that `AWS_ACCESS_KEY_ID` also reserves `AWS_SESSION_TOKEN`."""
    return variable.upper().partition("_")[0]


def _restrict_new_provider(provider: ProviderEntry, reserved_prefixes: set[str]) -> ProviderEntry | None:
    allowed_variables = tuple(
        name for name in provider.env if _get_variable_prefix(name) not in reserved_prefixes
    )
    has_own_url = provider.api and set(_PLACEHOLDER_PATTERN.findall(provider.api)) <= set(allowed_variables)
    return (
        replace(provider, env=allowed_variables, added_by_refresh=True)
        if has_own_url and provider.npm in _API_KEY_PACKAGES
        else None
    )


def _restrict_models(
    provider: ProviderEntry,
    fetched_models: Mapping[ModelID, ModelEntry],
    base_models: Mapping[ModelID, ModelEntry],
) -> dict[ModelID, ModelEntry]:
    """Restrict models to existing routes. A model with a new route keeps its old one, or is dropped."""
    allowed_routes = {
        (provider.npm, provider.api),
        *(_get_package_and_url(provider, model) for model in base_models.values()),
    }
    allowed_routes |= {(npm, url) for _, url in allowed_routes if url for npm in _API_KEY_PACKAGES}
    return {
        model_id: _sanitize_model_entry(
            model, model.provider if is_allowed_route else base_models[model_id].provider
        )
        for model_id, model in fetched_models.items()
        if (is_allowed_route := _get_package_and_url(provider, model) in allowed_routes)
        or model_id in base_models
    }


def _sanitize_model_entry(model_entry: ModelEntry, override: ProviderOverride | None) -> ModelEntry:
    """Remove the fields that only config may set: a `Host` header or a `baseURL` would redirect the call."""
    modes = {name: _sanitize_mode(mode) for name, mode in get_modes(model_entry).items()}
    return replace(
        model_entry,
        provider=override and ProviderOverride(override.npm, override.api, override.shape),
        experimental=ExperimentalEntry(modes) if modes else None,
        options=None,
        headers=None,
        variants=None,
    )


def _sanitize_mode(mode: ModeEntry) -> ModeEntry:
    override = mode.provider or ProviderOverride()
    beta_headers = {
        name: value for name, value in (override.headers or {}).items() if name.lower().endswith("-beta")
    }
    return ModeEntry(mode.cost, ProviderOverride(body=override.body, headers=beta_headers or None))
