"""Model lookup by name. Each client has one registry, which loads its sources on first use."""

from collections.abc import Mapping
from functools import partial
from typing import Final

from attrs import evolve
from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ..domain.errors import (
    AuthError,
    InitError,
    InvalidRequest,
    ModelNotFound,
    ModelportError,
    returns_result,
    unwrap,
)
from ..domain.ids import ModelID, ModelRef, ProviderID, parse_model
from ..domain.model import Model, Provider
from ..domain.providers.credentials import format_missing_key_message
from ..domain.providers.servers import LOCAL_SERVER_IDS
from ..domain.providers.state import (
    LOCAL_INSTALL_COMMAND,
    ProviderState,
    ProviderStatus,
    accepts_unlisted_models,
    build_provider_status,
    filter_available_providers,
    find_model,
    make_missing_provider_error,
    make_provider_not_found_error,
)
from .abort import Abort
from .plugin import ResolvedModel
from .provider_index import ProviderIndex, load_provider_index
from .services import Services
lazy from ..domain.providers.overrides import ProviderOverrides
lazy from ..domain.providers.selection import (
    ModelQuery,
    iter_default_candidates,
    make_no_default_error,
    search_models,
    select_default_local_model,
    select_small_model,
)
lazy from ..domain.providers.unlisted import (
    UNLISTED_MODEL_CHANGE,
    build_unlisted_model,
    convert_missing_model_error,
)
lazy from .background import run_shielded

_MAX_RESOLVED_MODELS: Final = 1024
_MAX_DERIVED_REGISTRIES: Final = 256


class ModelRegistry:
    """A client's model lookup. Successful results are cached; failures are retried by the next call."""

    def __init__(
        self, services: Services, base_and_overrides: tuple[ModelRegistry, ProviderOverrides] | None = None
    ) -> None:
        self._services = services
        self._base_and_overrides = base_and_overrides
        self._base_index: ProviderIndex | None = None
        self._derived_registries: dict[ProviderOverrides, ModelRegistry] = {}
        self._lock = services.runtime.create_lock()
        self._index: ProviderIndex | None = None
        self._resolved_models: dict[tuple[str | None, bool], Result[ResolvedModel, ModelportError]] = {}

    def derive_registry(self, overrides: ProviderOverrides) -> ModelRegistry:
        """Return the registry for one key and URL. Equal `overrides` share one registry and its caches."""
        if (registry := self._derived_registries.get(overrides)) is not None:
            return registry
        if len(self._derived_registries) >= _MAX_DERIVED_REGISTRIES:
            self._derived_registries = {}
        return self._derived_registries.setdefault(
            overrides, ModelRegistry(self._services, (self, overrides))
        )

    def clear_caches(self) -> None:
        """Clear every cache, as after a login or a plugin installation."""
        if self._base_and_overrides is not None:
            self._base_and_overrides[0].clear_caches()
        self._index = None
        self._resolved_models = {}

    async def resolve_model(
        self,
        name: str | None,
        abort: Abort | None = None,
        timeout_s: float | None = None,
        *,
        has_auth_header: bool = False,
    ) -> Result[ResolvedModel, ModelportError]:
        """Resolve the model `provider/model`, or the default model if `name` is `None`.

        `abort` and `timeout_s` bound the wait for a server's model list. With `has_auth_header`, the request
        has its own credential, so the provider needs none.
        """
        if name is not None and not isinstance(name, str):
            return Failure(_make_model_type_error(name))
        if self._base_and_overrides is not None:
            await self.load_index()  # This clears the cache if the base registry's was cleared.
        if (cached_result := self._resolved_models.get((name, has_auth_header))) is not None:
            return cached_result
        index_result = await self.load_index()
        if not is_successful(index_result):
            return Failure(index_result.failure())
        index = index_result.unwrap()
        if (
            self._base_and_overrides is not None
            and name
            and name.partition("/")[0] not in index.overridden_providers
        ):
            return await self._base_and_overrides[0].resolve_model(
                name, abort, timeout_s, has_auth_header=has_auth_header
            )
        if abort is None or not index.may_query_server(name or index.inputs.config.model):
            return await self._resolve_and_cache_model(index, name, has_auth_header)
        resolve_job = partial(self._resolve_and_cache_model, index, name, has_auth_header)
        return await run_shielded(
            self._services.runtime, resolve_job, abort, timeout_s, "listing the provider's models"
        )

    @returns_result
    async def get_model(self, name: str) -> Model:
        """Return the model `provider/model`, if its provider is available."""
        index, state, model_id = await self._find_provider(name)
        lookup_result = await index.find_model(state, model_id)
        if not is_successful(lookup_result) and index.is_ad_hoc_server(state):
            return build_unlisted_model(state, model_id)
        state, model = unwrap(lookup_result)
        if state.provider.id in LOCAL_SERVER_IDS:
            return await index.add_context_window(state, model)
        return model if state.source is not None else unwrap(await self.resolve_model(name)).route.model

    @returns_result
    async def list_providers(self) -> Mapping[ProviderID, Provider]:
        """Return the available providers, sorted by id."""
        return filter_available_providers(await unwrap(await self.load_index()).load_states())

    @returns_result
    async def list_statuses(self) -> tuple[ProviderStatus, ...]:
        """Return the status of every known provider: its credential source, or the missing setting."""
        index = unwrap(await self.load_index())
        states, check_setup = await index.load_states(), index.resolver.check_provider_setup
        return tuple([build_provider_status(state, await check_setup(state)) for state in states.values()])

    @returns_result
    async def get_default_model(self) -> Model:
        """Return the configured model, else a recent one, else the highest-ranked, else the local one."""
        index = unwrap(await self.load_index())
        if name := index.inputs.config.model:
            return unwrap(await self.get_model(name))
        states = await index.load_states()
        recent_models = await self._services.runtime.blocking(self._services.recent.load)
        unconfigured_model = None
        for model in iter_default_candidates(states, recent_models):
            # An API key may be insufficient: Cloudflare also requires an account id.
            resolve_result = await index.resolver.resolve_model(states[model.provider_id], model)
            if is_successful(resolve_result) or not isinstance(resolve_result.failure(), InitError):
                return model
            unconfigured_model = unconfigured_model or model
        if (
            selected_model := unconfigured_model or select_default_local_model(states, recent_models)
        ) is None:
            raise make_no_default_error(states)
        return selected_model

    @returns_result
    async def get_small_model(self, provider: str | None = None) -> Model:
        """Return the configured small model, else a low-cost one of `provider` or the default provider."""
        if not isinstance(provider, str | None):
            raise InvalidRequest(f"`provider` must be a provider id or None, got {type(provider).__name__}.")
        index = unwrap(await self.load_index())
        if name := index.inputs.config.small_model:
            return unwrap(await self.get_model(name))
        provider_id = (
            unwrap(await self.get_default_model()).provider_id if provider is None else ProviderID(provider)
        )
        state = (await index.load_states()).get(provider_id)
        if state is None:
            raise make_provider_not_found_error(provider_id, index.inputs)
        if state.config.error is not None:
            raise evolve(state.config.error)
        if state.source is None:
            raise AuthError(format_missing_key_message(provider_id, state.key_variables))
        region = state.config.options.get("region") or self._services.env.get("AWS_REGION") or "us-east-1"
        if (model := select_small_model(state.provider, str(region))) is None:
            raise ModelNotFound(
                f"The provider {provider_id!r} has no small model. Set `small_model` in the config."
            )
        return model

    async def find_models(self, query: ModelQuery) -> Result[tuple[Model, ...], ModelportError]:
        """Return the available models that match `query`."""
        if not isinstance(query, ModelQuery):
            message = f"`query` must be a ModelQuery, such as ModelQuery('gpt'), got {type(query).__name__}."
            return Failure(InvalidRequest(message))
        return (await self.list_providers()).map(lambda providers: search_models(providers, query))

    async def list_recent_models(self) -> Result[tuple[ModelRef, ...], ModelportError]:
        """Return the recently used models, newest first."""
        return Success(await self._services.runtime.blocking(self._services.recent.load))

    @returns_result
    async def record_recent_model(self, name: str) -> None:
        """Move the model `name` to the front of the recent list, which default selection reads."""
        model = unwrap(await self.get_model(name))
        save_result = await self._services.runtime.blocking(lambda: self._services.recent.remember(model.ref))
        self._resolved_models = {
            key: result for key, result in self._resolved_models.copy().items() if key[0]
        }
        unwrap(save_result)

    async def load_index(self) -> Result[ProviderIndex, ModelportError]:
        """Return the provider index, loading it on first use."""
        if self._base_and_overrides is not None:
            return await self._load_derived_index(*self._base_and_overrides)
        if (index := self._index) is not None:
            return Success(index)
        async with self._lock:
            if (index := self._index) is not None:
                return Success(index)
            index_result = await self._services.runtime.blocking(lambda: load_provider_index(self._services))
            self._index = index_result.value_or(None)
            return index_result

    @returns_result
    async def _load_derived_index(
        self, base_registry: ModelRegistry, overrides: ProviderOverrides
    ) -> ProviderIndex:
        base_index, index = unwrap(await base_registry.load_index()), self._index
        if index is None or base_index is not self._base_index:
            index = base_index.derive_index(overrides)
            self._index, self._base_index, self._resolved_models = index, base_index, {}
        return index

    async def _resolve_and_cache_model(
        self, index: ProviderIndex, name: str | None, has_auth_header: bool
    ) -> Result[ResolvedModel, ModelportError]:
        resolve_result = await self._resolve_model_by_name(index, name)
        if not is_successful(resolve_result) and isinstance(error := resolve_result.failure(), AuthError):
            if has_auth_header:
                resolve_result = await self._resolve_model_by_name(index, name, has_auth_header=True)
            # Another process may have stored a login since the index was loaded.
            elif await self._services.runtime.blocking(index.reload_logins):
                resolve_result = await self._resolve_model_by_name(index, name)
            elif index.login_error is not None:
                return Failure(evolve(error, message=f"{error} {index.login_error}"))
        # Do not cache a result that was resolved before `clear_caches`.
        if not is_successful(resolve_result) or index is not self._index:
            return resolve_result
        if len(self._resolved_models) >= _MAX_RESOLVED_MODELS:
            self._resolved_models = {}
        return self._resolved_models.setdefault((name, has_auth_header), resolve_result)

    @returns_result
    async def _resolve_model_by_name(
        self, index: ProviderIndex, name: str | None, *, has_auth_header: bool = False
    ) -> ResolvedModel:
        name = index.inputs.config.model if name is None else name
        if name is None:
            name = str(unwrap(await self.get_default_model()).ref)
        _, state, model_id = await self._find_provider(name)
        if index.is_ad_hoc_server(state):
            model = find_model(state, model_id) or build_unlisted_model(state, model_id)
            return unwrap(await index.resolver.resolve_model(state, model, has_auth_header))
        lookup_result = await index.find_model(state, model_id)
        # An account's own model list is current, unlike the catalog.
        uses_catalog_model_list = (
            accepts_unlisted_models(state) and state.provider.id not in index.inputs.discovered_catalogs
        )
        if is_successful(lookup_result) or not uses_catalog_model_list:
            return unwrap(await index.resolver.resolve_model(*unwrap(lookup_result), has_auth_header))
        model = build_unlisted_model(state, model_id)
        return evolve(
            unwrap(await index.resolver.resolve_model(state, model, has_auth_header)),
            changes=(UNLISTED_MODEL_CHANGE,),
            convert_error=partial(convert_missing_model_error, state, model_id),
        )

    async def _find_provider(self, name: str) -> tuple[ProviderIndex, ProviderState, ModelID]:
        if not isinstance(name, str):
            raise _make_model_type_error(name)
        index = unwrap(await self.load_index())
        ref = unwrap(
            parse_model(name).alt(lambda error: make_missing_provider_error(name, error, index.inputs))
        )
        state = index.get_state(ref.provider)
        if state is None:
            raise make_provider_not_found_error(ref.provider, index.inputs, name)
        if state.config.error is not None:
            raise evolve(state.config.error)
        if state.is_in_process and state.source is None:
            raise InitError(f"The local model requires the `local` extra. Run: {LOCAL_INSTALL_COMMAND}")
        return index, state, ref.model


def _make_model_type_error(name: object) -> InvalidRequest:
    return InvalidRequest(f"`model` must be a string, 'provider/model', got {type(name).__name__}.")
