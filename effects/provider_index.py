"""The providers that a client can use, built from its config, catalog, logins and plugins."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial

from attrs import evolve
from msgspec.structs import replace
from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ..domain.catalog.index import Catalog, build_catalog
from ..domain.errors import InitError, ModelportError, returns_result, unwrap
from ..domain.ids import ModelID, ProviderID, parse_model
from ..domain.model import Model
from ..domain.providers.state import (
    ProviderInputs,
    ProviderState,
    build_provider_state,
    find_model,
    list_known_providers,
    make_model_not_found_error,
    make_placeholder_model,
)
from .resolve import ModelResolver
from .services import AuthStore, Http, Log, Runtime, Services
lazy from ..domain.providers.overrides import ProviderOverrides, apply_overrides, select_provider
lazy from ..domain.providers.restrictions import validate_allow_and_block_lists, validate_fallback
lazy from .fetch import fetch_context_window, list_models


class ProviderIndex:
    """A cache of each provider's state. `login_error` is the error from reading the auth store, if any."""

    def __init__(
        self,
        inputs: ProviderInputs,
        resolver: ModelResolver,
        runtime: Runtime,
        http: Http,
        auth: AuthStore,
        log: Log,
    ) -> None:
        self.resolver = resolver
        self.login_error: InitError | None = None
        self.tool_rules = tuple(filter(None, (inputs.config.permission, inputs.config.tools)))
        self._runtime = runtime
        self._http = http
        self._auth_store = auth
        self._log = log
        self._states: dict[ProviderID, ProviderState] = {}
        self._fetch_results: dict[ProviderID, Result[None, ModelportError]] = {}
        self._served_models: dict[str, Mapping[str, int | None]] = {}
        self._discovered_catalogs: dict[str, Catalog] = {}
        self._locks: dict[ProviderID, AbstractAsyncContextManager[object]] = {}
        self._inputs = inputs
        # The providers whose key or URL `with_options` set.
        self.overridden_providers: frozenset[ProviderID] = frozenset()

    def derive_index(self, overrides: ProviderOverrides) -> ProviderIndex:
        """Return an index with `overrides` applied. It shares the catalog and the plugins."""
        provider = select_provider(overrides, self._inputs.config)
        inputs = replace(self._inputs, config=apply_overrides(overrides, self._inputs.config))
        resolver = self.resolver.derive_resolver(provider, has_key=overrides.api_key is not None)
        index = ProviderIndex(inputs, resolver, self._runtime, self._http, self._auth_store, self._log)
        index.overridden_providers = self.overridden_providers | {provider}
        return index

    def is_ad_hoc_server(self, state: ProviderState) -> bool:
        """Return whether only `with_options` defines the provider, which may lack a `/models` endpoint."""
        return state.entry is None and state.lists_models and state.provider.id in self.overridden_providers

    @property
    def inputs(self) -> ProviderInputs:
        """An immutable snapshot of the inputs, including the model lists that other threads have fetched."""
        if not self._served_models and not self._discovered_catalogs:
            return self._inputs
        return replace(
            self._inputs,
            served_models=self._served_models.copy(),
            discovered_catalogs=self._discovered_catalogs.copy(),
        )

    def get_state(self, provider_id: ProviderID) -> ProviderState | None:
        """Return the provider's state, or `None` if it is unknown or disabled."""
        state = self._states.get(provider_id)
        if state is None and (state := build_provider_state(provider_id, self.inputs)) is not None:
            self._states[provider_id] = state
        return state

    def _needs_discovery(self, state: ProviderState) -> bool:
        """Return whether the model list is fetched from a local server or from a logged-in account."""
        is_logged_in = state.credential.login.get("type") == "oauth"
        return state.lists_models or (is_logged_in and state.provider.id in self.resolver.discoveries)

    def may_query_server(self, model: str | None) -> bool:
        """Return whether looking up `model` (the default if `None`) may send a network request."""
        if model is None:
            return any(map(self._is_discovery_pending, self._list_queryable_states()))
        state = parse_model(model).map(lambda ref: self.get_state(ref.provider)).value_or(None)
        return state is not None and self._needs_discovery(state)

    def validate_fallbacks(self, fallback_names: tuple[str, ...]) -> None:
        """Raise `InvalidRequest` for a fallback that does not exist. This contacts no server."""
        for name in fallback_names:
            ref = unwrap(parse_model(name))
            state = self.get_state(ref.provider)
            if state is None or not self._needs_discovery(state):
                validate_fallback(ref, state, self.inputs)

    def _list_queryable_states(self) -> list[ProviderState]:
        provider_ids = dict.fromkeys((*self.inputs.config.provider, *self.resolver.discoveries))
        return [state for provider_id in provider_ids if (state := self.get_state(ProviderID(provider_id)))]

    async def load_states(self) -> dict[ProviderID, ProviderState]:
        """Return every known provider's state, after fetching the pending model lists."""
        if jobs := [
            partial(self._fetch_model_list, state)
            for state in self._list_queryable_states()
            if self._is_discovery_pending(state)
        ]:
            await self._runtime.gather_results(jobs)
        return {
            provider_id: state
            for provider_id in list_known_providers(self.inputs)
            if (state := self.get_state(provider_id))
        }

    async def find_model(
        self, state: ProviderState, model_id: ModelID
    ) -> Result[tuple[ProviderState, Model], ModelportError]:
        """Return the provider's model `model_id`. If it is unlisted, fetch the server's list again."""
        model = find_model(state, model_id)
        if self._needs_discovery(state) and (
            model is None or (not state.lists_models and self._is_discovery_pending(state))
        ):
            fetch_result = await self._fetch_model_list(state)
            state = self.get_state(state.provider.id) or state
            model = find_model(state, model_id)
            if model is None and not is_successful(fetch_result):
                return Failure(fetch_result.failure())
        return (
            Failure(make_model_not_found_error(state, model_id)) if model is None else Success((state, model))
        )

    async def add_context_window(self, state: ProviderState, model: Model) -> Model:
        """Return `model` with the context window that Ollama or LM Studio reports, which varies per load."""
        if not state.lists_models or self._served_models.get(state.provider.id, {}).get(model.id):
            return model
        resolved_model = unwrap(await self.resolver.resolve_model(state, model))
        context_window = (await fetch_context_window(resolved_model, self._http)).value_or(None)
        return evolve(model, limit=evolve(model.limit, context=context_window)) if context_window else model

    async def _fetch_model_list(self, state: ProviderState) -> Result[None, ModelportError]:
        """Fetch the provider's current model list. Concurrent callers share one request."""
        provider_id = state.provider.id
        previous_result = self._fetch_results.get(provider_id)
        async with self._locks.setdefault(provider_id, self._runtime.create_lock()):
            result = self._fetch_results.get(provider_id)
            if result is None or result is previous_result:
                result = self._fetch_results[provider_id] = await (
                    self._fetch_served_models(state)
                    if state.lists_models
                    else self._discover_account_models(state)
                )
                self._states.pop(provider_id, None)
                if not is_successful(result):
                    self._log.warning("no list of models", provider=provider_id, reason=str(result.failure()))
        return result

    def _is_discovery_pending(self, state: ProviderState) -> bool:
        """Return whether to fetch the model list. A failed fetch is retried only if `state.lists_models`."""
        completed_fetches = self._served_models if state.lists_models else self._fetch_results
        return self._needs_discovery(state) and state.provider.id not in completed_fetches

    @returns_result
    async def _fetch_served_models(self, state: ProviderState) -> None:
        resolved_model = unwrap(await self.resolver.resolve_model(state, make_placeholder_model(state)))
        self._served_models[state.provider.id] = unwrap(await list_models(resolved_model, self._http))

    async def _discover_account_models(self, state: ProviderState) -> Result[None, ModelportError]:
        provider_id = state.provider.id
        catalog_state = (
            build_provider_state(provider_id, replace(self.inputs, discovered_catalogs={})) or state
        )
        discovery_result = await self.resolver.discover_models(catalog_state)
        return discovery_result.map(lambda catalog: self._discovered_catalogs.update({provider_id: catalog}))

    def reload_logins(self) -> bool:
        """Reload the stored logins, and return whether they changed. This blocks."""
        entries_result = self._auth_store.entries()
        self.login_error = None if is_successful(entries_result) else entries_result.failure()
        if self.login_error is not None:
            self._log.warning("stored logins not read", reason=str(self.login_error))
        elif entries_result.unwrap() != self.inputs.logins:
            self._inputs = replace(self._inputs, logins=dict(entries_result.unwrap()))
            self._states = {}
            return True
        return False


def load_provider_index(services: Services) -> Result[ProviderIndex, InitError]:
    """Read the config, the catalog, the plugins and the stored logins. This blocks."""
    config_result = services.config.load()
    if not is_successful(config_result):
        return Failure(config_result.failure())
    installed_plugins = services.plugins.load(
        config_result.unwrap().plugin if config_result.unwrap().install_plugins else ()
    )
    resolver = ModelResolver(installed_plugins, services)
    errors = [
        *installed_plugins.errors,
        *filter(None, (entry.error for entry in config_result.unwrap().provider.values())),
    ]
    for error in errors:
        services.log.warning("left out", reason=str(error))
    plugin_catalogs = [build_catalog(plugin.providers) for plugin in resolver.plugins if plugin.providers]
    inputs = ProviderInputs(
        config_result.unwrap(),
        (services.catalog.load(), *plugin_catalogs),
        services.env,
        login_providers=resolver.logins.keys(),
        local_model=installed_plugins.local_model,
    )
    if inputs.config.has_filter_lists:
        try:
            inputs = replace(inputs, config=validate_allow_and_block_lists(inputs))
        except InitError as error:
            return Failure(error)
    index = ProviderIndex(inputs, resolver, services.runtime, services.http, services.auth, services.log)
    index.reload_logins()
    return Success(index)
