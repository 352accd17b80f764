"""Provider state: which providers can be called, with which credential and models.

Each state is a pure function of `ProviderInputs`, and is built separately. A client that calls one
provider therefore builds one state, and one provider's config error affects no other provider.
"""

from collections.abc import Collection, Mapping
from typing import Final

from attrs import frozen
from msgspec.structs import replace

from ..catalog.entries import ModelEntry, PriceEntry, ProviderEntry
from ..catalog.index import Catalog, build_catalog
from ..catalog.models import ProviderModels, build_models
from ..config.parse import format_key_path
from ..config.records import Config, ProviderConfig, is_flag_enabled
from ..errors import InitError, InvalidRequest, ModelNotFound, ModelportError
from ..extras import format_install_command
from ..http import is_secret_name, mask_fields
from ..ids import AMAZON_BEDROCK, LOCAL, ModelID, ProviderID
from ..jsonvalue import EMPTY_OBJECT, JsonObject, RedactedStruct
from ..model import Model, Provider, Source
from ..record import Record
from .credentials import (
    GENERAL_PURPOSE_VARIABLES,
    Credential,
    format_credential_hint,
    list_key_variables,
    select_credential,
)
from .packages import get_provider_spec
from .servers import LOCAL_SERVER_IDS, OLLAMA_CATALOG
from .urls import LOCAL_SCHEME, find_unsupported_url_variable, is_loopback
lazy from ..suggest import STRICT_SIMILARITY_CUTOFF, suggest_names
lazy from .selection import suggest_models

DEFAULT_LOCAL_MODEL: Final = ModelID("HuggingFaceTB/SmolLM2-135M-Instruct")
LOCAL_INSTALL_COMMAND: Final = format_install_command("local")
LOCAL_CATALOG: Final = build_catalog(
    {
        LOCAL: {
            "name": "Local model",
            "api": f"{LOCAL_SCHEME}://model",
            "models": {
                DEFAULT_LOCAL_MODEL: {
                    "temperature": True,
                    "cost": {"input": 0, "output": 0},
                    "limit": {"context": 8192},
                }
            },
        }
    }
)


_ALPHA_MODELS_VARIABLE: Final = "MODELPORT_ENABLE_EXPERIMENTAL_MODELS"
_EMPTY_PROVIDER_CONFIG: Final = ProviderConfig()


class ProviderInputs(RedactedStruct, frozen=True):
    """The inputs from which provider states are built.

    `catalogs` are the catalog, then each plugin's providers; the last that lists a provider describes it.
    `logins` are the stored credentials, and `login_providers` the providers that support non-key logins.
    `served_models` has the context window, if reported, of each model that a server listed.
    `discovered_catalogs` has the catalogs of logged-in accounts.
    `local_model` is true if the `local` extra is installed.
    """

    config: Config
    catalogs: tuple[Catalog, ...]
    env: Mapping[str, str]
    logins: Mapping[str, JsonObject] = EMPTY_OBJECT
    login_providers: Collection[str] = ()
    served_models: Mapping[str, Mapping[str, int | None]] = EMPTY_OBJECT
    discovered_catalogs: Mapping[str, Catalog] = EMPTY_OBJECT
    local_model: bool = False


class ProviderState(RedactedStruct, frozen=True):
    """One known provider. It is available if it has a `source`; without one it may still be called by name.

    `is_ready` is true if its credential appears complete. `own_url` is the base URL that the user configured.
    `lists_models` is true if its models are fetched from its server. `has_incidental_credential` is true if
    only general-purpose variables enable it.
    """

    provider: Provider
    models: ProviderModels
    entry: ProviderEntry | None
    catalog: Catalog
    config: ProviderConfig
    credential: Credential
    key_variables: tuple[str, ...]
    source: Source | None
    is_ready: bool
    own_url: str
    lists_models: bool
    has_incidental_credential: bool = False

    @property
    def is_configured(self) -> bool:
        """Whether the config has an entry for the provider."""
        return self.config is not _EMPTY_PROVIDER_CONFIG

    @property
    def is_in_process(self) -> bool:
        """Whether this is the in-process local model, and not a server that the user named `local`."""
        return self.catalog is LOCAL_CATALOG


def list_known_providers(inputs: ProviderInputs) -> list[ProviderID]:
    """Return the sorted ids of the providers that the config allows."""
    names = {LOCAL, *inputs.config.provider}.union(*(catalog.providers for catalog in inputs.catalogs))
    return sorted(filter(inputs.config.is_provider_enabled, names))


def is_known_provider(provider_id: str, inputs: ProviderInputs) -> bool:
    """Return whether the provider exists, even if the config does not allow it."""
    catalogs = (*inputs.catalogs, OLLAMA_CATALOG)
    return provider_id in inputs.config.provider or any(
        provider_id in catalog.providers for catalog in catalogs
    )


def build_provider_states(inputs: ProviderInputs) -> dict[ProviderID, ProviderState]:
    """Return the state of every known provider."""
    states = (
        (provider_id, build_provider_state(provider_id, inputs))
        for provider_id in list_known_providers(inputs)
    )
    return {provider_id: state for provider_id, state in states if state is not None}


def filter_available_providers(states: Mapping[ProviderID, ProviderState]) -> dict[ProviderID, Provider]:
    """Return the providers that have a source, a valid config and at least one model."""
    return {
        provider_id: state.provider
        for provider_id, state in states.items()
        if state.source and state.config.error is None and state.models
    }


def build_provider_state(provider_id: ProviderID, inputs: ProviderInputs) -> ProviderState | None:
    """Return one provider's state, or `None` if it is unknown or the config does not allow it."""
    declared_config = inputs.config.provider.get(provider_id)
    config = declared_config or _EMPTY_PROVIDER_CONFIG
    own_url = config.own_url
    catalog = _select_catalog(provider_id, config, inputs)
    entry = catalog.providers.get(provider_id)
    if not inputs.config.is_provider_enabled(provider_id) or (entry is None and declared_config is None):
        return None
    if entry is None and (error := _check_provider_id_typo(provider_id, config, inputs)):
        declared_config = config = ProviderConfig(error=error)
    catalog_variables = entry.env if entry else ()
    variables = list_key_variables(provider_id, catalog_variables, declared_config)
    credential = select_credential(
        provider_id, declared_config, variables, inputs.env, _get_usable_login(provider_id, config, inputs)
    )
    source = _resolve_source(provider_id, credential, declared_config, inputs, entry)
    if (source or credential.source or get_provider_spec(provider_id).supports_cloud_credentials) and (
        error := _check_url_settings(provider_id, config, inputs.env)
    ):
        config = ProviderConfig(error=error)
        declared_config = declared_config and config
    if catalog is LOCAL_CATALOG:
        source = (source or "custom") if inputs.local_model else None
    is_local_server = entry is not None and is_loopback(entry.api)
    is_keyless = (
        declared_config is not None and bool(own_url or is_local_server) and not config.expects_credential
    )
    includes_alpha = is_flag_enabled(inputs.env, _ALPHA_MODELS_VARIABLE)
    models = build_models(
        provider_id,
        catalog,
        declared_config,
        includes_alpha=includes_alpha,
        served_ids=inputs.served_models.get(provider_id, ()),
    )
    display_name = config.name or (entry and entry.name) or provider_id
    masked_options = mask_fields({key: value for key, value in config.options.items() if key != "apiKey"})
    env = catalog_variables if config.env is None else config.env
    return ProviderState(
        provider=Provider(provider_id, display_name, source or "custom", env, masked_options, models),
        models=models,
        entry=entry,
        catalog=catalog,
        config=config,
        credential=credential,
        key_variables=config.unset_key_variables or variables,
        source=source,
        is_ready=source is not None
        and bool(credential.source or is_keyless or _has_non_key_credential(provider_id, config, source)),
        own_url=own_url,
        has_incidental_credential=source == "env"
        and declared_config is None
        and provider_id not in inputs.logins
        and (credential.variable is None or credential.variable in GENERAL_PURPOSE_VARIABLES),
        lists_models=not config.models
        and (
            provider_id in LOCAL_SERVER_IDS
            or bool(declared_config and (is_local_server or (own_url and not entry)))
        ),
    )


def _check_url_settings(
    provider_id: ProviderID, config: ProviderConfig, env: Mapping[str, str]
) -> InitError | None:
    """Return an error for a URL setting that cannot be applied, to avoid sending to the vendor's host."""
    if config.error is not None:
        return None
    if config.unset_url_variables:
        return InitError(
            f"A URL of {format_key_path(('provider', provider_id))} in the config is read from "
            f"{' and '.join(config.unset_url_variables)}, which is not set or is empty. "
            "Set it, or remove the URL."
        )
    if not config.own_url and (variable := find_unsupported_url_variable(provider_id, env)):
        return InitError(
            f"{variable} is set, but is not supported as the base URL of the provider {provider_id!r}. "
            f"Set {format_key_path(('provider', provider_id, 'options', 'baseURL'))} in the config, "
            f"or unset {variable}."
        )
    return None


def _check_provider_id_typo(
    provider_id: ProviderID, config: ProviderConfig, inputs: ProviderInputs
) -> InitError | None:
    """Return an error if `config` defines no server and `provider_id` is similar to a known provider id."""
    defines_server = config.npm or config.protocol or any(model.provider for model in config.models.values())
    if config.error or config.own_url or defines_server:
        return None
    suggestions = suggest_names(
        provider_id, (*catalog.providers for catalog in inputs.catalogs), STRICT_SIMILARITY_CUTOFF
    )
    if not suggestions:
        return None
    return InitError(
        f"{format_key_path(('provider', provider_id))} in the config is not a known provider, and has no "
        f'`options.baseURL`. Did you mean "{suggestions[0]}"?'
    )


def _select_catalog(provider_id: ProviderID, config: ProviderConfig, inputs: ProviderInputs) -> Catalog:
    catalogs = (*reversed(inputs.catalogs), OLLAMA_CATALOG)
    matching_catalog = next((catalog for catalog in catalogs if provider_id in catalog.providers), None)
    has_custom_url = config.own_url or config.has_model_urls
    return (
        inputs.discovered_catalogs.get(provider_id)
        or matching_catalog
        or (LOCAL_CATALOG if provider_id == LOCAL and not has_custom_url else inputs.catalogs[0])
    )


def _get_usable_login(
    provider_id: ProviderID, config: ProviderConfig, inputs: ProviderInputs
) -> JsonObject | None:
    """Return the provider's stored login, if a login method can use it."""
    entry = inputs.logins.get(provider_id)
    if not isinstance(entry, Mapping):
        return None
    return (
        entry if entry.get("type") == "api" or provider_id in inputs.login_providers or config.oauth else None
    )


def _resolve_source(
    provider_id: ProviderID,
    credential: Credential,
    provider_config: ProviderConfig | None,
    inputs: ProviderInputs,
    entry: ProviderEntry | None,
) -> Source | None:
    spec = get_provider_spec(provider_id)
    requires_name = spec.has_generic_key_variable or (entry is not None and entry.added_by_refresh)
    if credential.source and not (credential.variable and requires_name and provider_config is None):
        return credential.source
    if any(all(inputs.env.get(variable, "").strip() for variable in group) for group in spec.cloud_variables):
        return "env"
    return None if provider_config is None else "config"


def _has_non_key_credential(provider_id: ProviderID, config: ProviderConfig, source: Source) -> bool:
    """Return whether a provider with no key has cloud credentials, or a credential in its headers."""
    has_header_credential = any(map(is_secret_name, config.options.get("headers") or ()))
    return (
        source != "config"
        or get_provider_spec(provider_id).supports_cloud_credentials
        or config.has_model_urls
        or has_header_credential
    )


@frozen(eq=False, repr=False)
class ProviderStatus(Record):
    """A provider's row in a listing. `source` is `None` unless it is available; `variable` supplied its key.

    `advice` states what to set or run, if anything is missing. `problem` is a config or setup error.
    """

    id: ProviderID
    name: str
    source: Source | None
    variable: str | None
    key_variables: tuple[str, ...]
    advice: str | None
    problem: str | None


def build_provider_status(state: ProviderState, setup_error: InitError | None) -> ProviderStatus:
    """Build a provider's status. `setup_error` is the reason why it cannot be called, if any."""
    provider, error = state.provider, state.config.error or setup_error
    if state.is_in_process:
        advice = None if state.source else LOCAL_INSTALL_COMMAND
    elif state.source is None and state.credential.variable:
        advice = f"name one of its models: {state.credential.variable} is used only for a named model"
    else:
        advice = None if state.is_ready else format_credential_hint(provider.id, state.key_variables)
    return ProviderStatus(
        id=provider.id,
        name=provider.name,
        source=None if state.config.error else state.source,
        variable=state.credential.variable if state.source else None,
        key_variables=state.key_variables,
        advice=advice,
        problem=str(error) if error else None,
    )


def find_model(state: ProviderState, model_id: ModelID) -> Model | None:
    """Return a listed model, any directory or repository for the local provider, or any ARN for Bedrock."""
    model = state.models.get(model_id)
    if model is None and state.lists_models:
        # Ollama lists `llama3:latest`, and accepts `llama3`.
        model = state.models.get(ModelID(f"{model_id}:latest"))
    if (
        model is None
        and not state.models.get_exclusion_reason(model_id)
        and (entry := _build_unlisted_entry(state, model_id))
    ):
        config = replace(state.config, models={model_id: entry})
        model = build_models(state.provider.id, state.catalog, config).get(model_id)
    return model


def accepts_unlisted_models(state: ProviderState) -> bool:
    """Return whether the model list is the catalog's, which may omit the provider's newest models."""
    return state.entry is not None and not state.lists_models and not state.is_in_process


def _build_unlisted_entry(state: ProviderState, model_id: ModelID) -> ModelEntry | None:
    if state.is_in_process:
        return ModelEntry(attachment=False, cost=PriceEntry(0, 0))
    if state.provider.id == AMAZON_BEDROCK and model_id.startswith("arn:") and model_id.isprintable():
        # The ARN of a foundation model, or of a system-defined inference profile, ends with its id.
        base_entry = state.catalog.models(AMAZON_BEDROCK).get(ModelID(model_id.rpartition("/")[2]))
        return replace(base_entry or ModelEntry(), id=model_id)
    return None


def make_placeholder_model(state: ProviderState) -> Model:
    """Return a model with no settings of its own, for requests to the provider's server."""
    model_id, config = ModelID("model"), state.config
    base_config = ProviderConfig(
        npm=config.npm, protocol=config.protocol, api=config.api, options=config.options
    )
    return build_models(state.provider.id, state.catalog, base_config, served_ids=(model_id,))[model_id]


def suggest_similar_models(state: ProviderState, model_id: str) -> tuple[str, ...]:
    """Return the `provider/model` names of the provider's models that resemble `model_id`."""
    return tuple(f"{state.provider.id}/{similar_id}" for similar_id in suggest_names(model_id, state.models))


def make_model_not_found_error(state: ProviderState, model_id: ModelID) -> ModelNotFound:
    """Return an error that states why the model is excluded, or suggests similar names."""
    provider_id = state.provider.id
    suggestions = suggest_similar_models(state, model_id)
    unknown_reason = (
        f"is not a known model. If it is new, list it under provider.{provider_id}.models in the config."
    )
    reason = state.models.get_exclusion_reason(model_id) or (
        "is not listed by its server." if state.lists_models else unknown_reason
    )
    return _make_not_found_error(f"{f'{provider_id}/{model_id}'!r:.200} {reason}", suggestions)


def make_provider_not_found_error(
    provider_id: str, inputs: ProviderInputs, model_name: str | None = None
) -> ModelNotFound:
    """Return the error for a provider that is unknown, or that the config disables."""
    if is_known_provider(provider_id, inputs) and not inputs.config.is_provider_enabled(provider_id):
        is_disabled = provider_id.lower() in map(str.lower, inputs.config.disabled_providers)
        restriction = "is in `disabled_providers`" if is_disabled else "is not in `enabled_providers`"
        return ModelNotFound(f"The provider {provider_id!r:.200} {restriction} in the config.")
    similar_providers = suggest_names(provider_id, list_known_providers(inputs))
    suggestion_text = f" (the most similar is {similar_providers[0]})" if similar_providers else ""
    reason = (
        f"{provider_id!r:.200} is not a known provider{suggestion_text}. "
        "A custom provider requires `options.baseURL` in the config."
    )
    return _make_not_found_error(
        reason, (model_name and _suggest_full_names(model_name, inputs)) or similar_providers
    )


def make_missing_provider_error(
    model_name: str, error: InvalidRequest, inputs: ProviderInputs
) -> ModelportError:
    """Return `error` for a name that lacks its provider, or suggestions if there are any."""
    suggestions = (
        _suggest_full_names(model_name, inputs) if model_name.strip() and "/" not in model_name else ()
    )
    return (
        _make_not_found_error(f"{model_name!r:.200} has no provider: expected provider/model.", suggestions)
        if suggestions
        else error
    )


def _suggest_full_names(model_name: str, inputs: ProviderInputs) -> tuple[str, ...]:
    suggestions = suggest_models(
        model_name, filter_available_providers(build_provider_states(inputs)), inputs.catalogs[0]
    )
    return tuple(
        full_name
        for full_name in suggestions
        if inputs.config.is_provider_enabled(full_name.partition("/")[0])
    )


def _make_not_found_error(reason: str, suggestions: tuple[str, ...]) -> ModelNotFound:
    hint = f"Did you mean {', '.join(suggestions)}?" if suggestions else "`modelport models` lists the names."
    return ModelNotFound(f"{reason} {hint}", suggestions=suggestions)
