"""Validates the provider and model names in block lists, allow lists and fallbacks."""

import re
from collections.abc import Collection, Iterable

from attrs import evolve

from ..config.parse import format_key_path
from ..config.records import Config, ProviderConfig
from ..errors import InitError, InvalidRequest
from ..ids import LOCAL, ModelRef, ProviderID
from ..suggest import find_intended_name
from .servers import LOCAL_SERVER_IDS
from .state import (
    ProviderInputs,
    ProviderState,
    accepts_unlisted_models,
    find_model,
    is_known_provider,
    make_model_not_found_error,
    make_provider_not_found_error,
)
lazy from .unlisted import is_misspelled


def validate_allow_and_block_lists(inputs: ProviderInputs) -> Config:
    """Return the config with an `error` on each provider whose model list has a typo.

    Raises `InitError` for a misspelled provider id. A name that is not similar to a known name is valid,
    since a config may be shared with installations that have other plugins or another catalog.
    """
    config = inputs.config
    catalog_ids = sorted(
        {LOCAL, *LOCAL_SERVER_IDS}.union(*(catalog.providers for catalog in inputs.catalogs))
    )
    for key in ("disabled_providers", "enabled_providers"):
        entries = [entry.strip().lower() for entry in getattr(config, key) or ()]
        if error_detail := _describe_invalid_entry(
            entries, [name.lower() for name in (*catalog_ids, *config.provider)]
        ):
            raise InitError(f"`{key}` in the config {error_detail}")
    providers = dict(config.provider)
    for provider_id, provider_config in config.provider.items():
        if not (provider_config.blacklist or provider_config.whitelist):
            continue
        has_server = (
            provider_config.own_url
            or provider_config.npm
            or provider_config.protocol
            or provider_config.has_model_urls
        )
        if not has_server and (error_detail := _describe_invalid_entry([provider_id], catalog_ids)):
            raise InitError(f"`provider` in the config {error_detail}")
        if error := _find_model_list_error(provider_id, provider_config, inputs):
            providers[provider_id] = ProviderConfig(error=error)
    return evolve(config, provider=providers)


def _find_model_list_error(
    provider_id: ProviderID, provider_config: ProviderConfig, inputs: ProviderInputs
) -> InitError | None:
    catalogs = [catalog for catalog in inputs.catalogs if provider_id in catalog.providers]
    model_ids = [
        *provider_config.models,
        *(name for catalog in catalogs for name in catalog.models(provider_id).list_ids()),
    ]
    for key in ("blacklist", "whitelist"):
        if error_detail := _describe_invalid_entry(
            getattr(provider_config, key) or (), model_ids, f"{provider_id}/"
        ):
            return InitError(
                f"{format_key_path(('provider', provider_id, key))} in the config {error_detail}"
            )
    return None


def _describe_invalid_entry(
    entries: Collection[str], known_ids: Iterable[str], prefix: str = ""
) -> str | None:
    """Return an error message for the first entry that is a wildcard pattern or a misspelled known id."""
    unique_known_ids = dict.fromkeys(known_ids)
    for entry in entries:
        if entry in unique_known_ids:
            continue
        if "*" in entry:
            return f"has the pattern {entry!r:.80}, but accepts only exact ids. List each id."
        name = entry.removeprefix(prefix) if prefix else re.split(r"[/,]", entry)[0]
        intended_id = name if name in unique_known_ids else find_intended_name(name, unique_known_ids)
        if intended_id is None and not prefix:
            intended_id = next(
                (known_id for known_id in unique_known_ids if known_id.endswith(f"-{name}")), None
            )
        if intended_id is not None and intended_id not in entries:
            return f'has the unknown id {entry!r:.80}. Did you mean "{intended_id}"? Correct or remove it.'
    return None


def validate_fallback(ref: ModelRef, state: ProviderState | None, inputs: ProviderInputs) -> None:
    """Raise `InvalidRequest` if the fallback `ref` does not exist. One that the config excludes is valid."""
    if state is None:
        if is_known_provider(ref.provider, inputs):
            return
        error = make_provider_not_found_error(ref.provider, inputs)
    elif (
        state.config.error
        or find_model(state, ref.model)
        or state.models.get_exclusion_reason(ref.model)
        or (accepts_unlisted_models(state) and not is_misspelled(ref.model, state))
    ):
        return
    else:
        error = make_model_not_found_error(state, ref.model)
    raise InvalidRequest(f"`fallbacks` has the unknown model {str(ref)!r:.200}. {error}")
