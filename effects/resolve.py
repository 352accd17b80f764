"""Model resolution: the package, the provider's loader, the URL and the credential of a model."""

from collections import ChainMap
from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from typing import Any

from attrs import evolve
from returns.result import Failure, Result, Success

from ..domain.catalog.index import Catalog
from ..domain.errors import AuthError, InitError, ModelportError, returns_result, unwrap
from ..domain.ids import ProviderID
from ..domain.model import Model, Route
from ..domain.providers.credentials import Credential, format_missing_key_message
from ..domain.providers.packages import (
    DEFAULT_PACKAGE_BY_PROTOCOL,
    Package,
    get_provider_spec,
    normalize_package_name,
)
from ..domain.providers.routing import (
    build_initial_route,
    finalize_route,
    get_configured_url,
    get_default_url,
    list_route_secrets,
    resolve_url_variables,
    select_package_loader,
)
from ..domain.providers.servers import LOCAL_SERVER_IDS
from ..domain.providers.state import ProviderState, make_placeholder_model
from ..domain.providers.urls import is_loopback
from ..domain.transforms.profile import build_profile
from ..domain.wire.codec import BUILTIN_PROTOCOLS, get_builtin_codec
from ..domain.wire.dialect import DialectOverrides
from .auth.authorizers import FixedHeaderAuthorizer, SecretListingAuthorizer, build_key_authorizer
from .plugin import Authorizer, Loaded, LoaderContext, ResolvedModel, call_plugin_function
from .providers.builtin import BUILTIN_PLUGIN
from .services import InstalledPlugins, Services
lazy from ..domain.config.dialect import parse_dialect_overrides
lazy from ..domain.providers.selection import iter_default_candidates


class ModelResolver:
    """A builder of `ResolvedModel`s from the built-in providers and the plugins."""

    def __init__(self, installed_plugins: InstalledPlugins, services: Services) -> None:
        self.plugins = plugins = (BUILTIN_PLUGIN, *installed_plugins.plugins)
        self._packages = {
            normalize_package_name(package_name): package
            for plugin in plugins
            for package_name, package in plugin.packages.items()
        }
        self._loaders = {name: loader for plugin in plugins for name, loader in plugin.loaders.items()}
        self.logins = {name: methods for plugin in plugins for name, methods in plugin.logins.items()}
        self.discoveries = {
            name: discovery for plugin in plugins for name, discovery in plugin.discoveries.items()
        }
        self._codecs = {codec.name: codec for plugin in plugins for codec in plugin.codecs}
        self._hooks = tuple(plugin.hooks for plugin in plugins if plugin.hooks is not None)
        self._plugin_errors: Sequence[InitError] = installed_plugins.errors
        self._services = services
        self._shared_state_by_provider: dict[ProviderID, dict[str, Any]] = {}
        self._key_override_providers: frozenset[ProviderID] = frozenset()

    def derive_resolver(self, provider: ProviderID, *, has_key: bool) -> ModelResolver:
        """Return a resolver that shares no token cache of `provider`, whose key or URL the caller set."""
        resolver = copy(self)
        resolver._shared_state_by_provider = {
            name: state for name, state in self._shared_state_by_provider.copy().items() if name != provider
        }
        if has_key:
            resolver._key_override_providers |= {provider}
        return resolver

    def _check_package(
        self, provider: ProviderID, package_name: str, protocol: str | None
    ) -> InitError | None:
        """Return the error that makes this package or protocol unusable with any credential, if any."""
        if protocol and protocol not in BUILTIN_PROTOCOLS and protocol not in self._codecs:
            return self._make_protocol_error(provider, protocol)
        package = self._find_package(package_name, protocol)
        if package is not None and (
            package.loader is None or {provider, package.loader} & self._loaders.keys()
        ):
            return None
        return self._make_provider_error(
            provider,
            f"it requires the package {package_name!r}, which modelport does not bundle. Install a plugin "
            "for it with `modelport plugin install NAME` or `pip install NAME`; or, if its server implements "
            f"a supported protocol, set `protocol` and `options.baseURL` under provider.{provider} in the "
            "config",
            include_plugin_errors=True,
        )

    async def check_provider_setup(self, state: ProviderState) -> InitError | None:
        """Return the setup error for the provider's default model, or for its package if it has no model."""
        preferred_model = next(iter_default_candidates({state.provider.id: state}, ()), None)
        if preferred_model is None:
            return self.check_provider_package(state)
        error = (await self.resolve_model(state, preferred_model)).swap().value_or(None)
        return error if isinstance(error, InitError) else None

    def check_provider_package(self, state: ProviderState) -> InitError | None:
        """Return an error if the default package of the provider in `state` is unsupported."""
        package_name = state.config.npm or (state.entry.npm if state.entry else "openai-compatible")
        return self._check_package(state.provider.id, package_name, state.config.protocol)

    def build_loader_context(self, state: ProviderState, model: Model) -> LoaderContext:
        """Return the context for the provider's loader or discovery function."""
        provider, env, package = state.provider.id, self._services.env, self._get_model_package(model)
        default_url = get_default_url(state, package, self._packages)
        configured_url = get_configured_url(state, model, default_url, env)
        return LoaderContext(
            route=build_initial_route(
                state, model, package, configured_url or model.api.url or default_url, env
            ),
            credential=_select_credential(state, model),
            options=state.config.options,
            own_url=bool(configured_url),
            key_variables=state.key_variables,
            services=self._services,
            shared=self._shared_state_by_provider.setdefault(provider, {}),
            oauth=state.config.oauth,
            logins=self.logins.get(provider, ()),
        )

    @returns_result
    async def resolve_model(
        self, state: ProviderState, model: Model, has_request_credential: bool = False
    ) -> ResolvedModel:
        """Resolve `model`. This may look up a credential, but sends no request to the model."""
        provider = state.provider.id
        if error := self._check_package(provider, model.api.npm, model.api.protocol):
            raise error
        context, package = self.build_loader_context(state, model), self._get_model_package(model)
        if has_request_credential:
            context = evolve(context, has_request_credential=True)
        loader_name = select_package_loader(state, context.route, package, self._packages)
        loader = self._loaders.get(provider) or self._loaders.get(loader_name or "")
        load_result = (
            unwrap(await self._call_provider_function(loader, Loaded, context))
            if loader
            else Loaded(context.route)
        )
        authorizer = unwrap(self._build_authorizer(state, context, load_result, package))
        route = self._finalize_route(state, context, load_result)
        if provider in self._key_override_providers and isinstance(authorizer, FixedHeaderAuthorizer):
            # A configured auth header would otherwise take precedence over the caller's key.
            headers = {name: text for name, text in route.headers.items() if name not in authorizer.headers}
            route = evolve(route, headers=headers)
        codec = self._codecs.get(route.protocol) or get_builtin_codec(route.protocol)
        if codec is None:
            raise self._make_protocol_error(provider, route.protocol)
        if secrets := list_route_secrets(route):
            authorizer = SecretListingAuthorizer(authorizer, secrets)
        key = context.credential.key
        key_count = len(key) if isinstance(key, tuple) else 1
        profile = build_profile(route, self._list_dialect_overrides(state, model))
        return ResolvedModel(route, codec, authorizer, profile, self._hooks, key_count)

    def _list_dialect_overrides(self, state: ProviderState, model: Model) -> list[DialectOverrides]:
        """Return the plugins' overrides and then the config's, each for the provider and then the model."""
        entry = state.config.models.get(model.id)
        override_layers = (
            *(
                plugin.dialects.get(key)
                for key in (state.provider.id, str(model.ref))
                for plugin in self.plugins
            ),
            state.config.dialect,
            entry.dialect if entry else None,
        )
        return [parse_dialect_overrides(layer) for layer in override_layers if layer]

    async def discover_models(self, state: ProviderState) -> Result[Catalog, ModelportError]:
        """Return the catalog of the account that is logged in to the provider."""
        discovery = self.discoveries[state.provider.id]
        context = self.build_loader_context(state, make_placeholder_model(state))
        return await self._call_provider_function(discovery, Catalog, context, state.catalog)

    def _finalize_route(self, state: ProviderState, context: LoaderContext, load_result: Loaded) -> Route:
        variables = resolve_url_variables(load_result.route.base_url, state, self._services.env)
        route_result = finalize_route(
            load_result.route, context.options, ChainMap(dict(load_result.variables), variables)
        )
        return unwrap(route_result.alt(lambda reason: self._make_provider_error(state.provider.id, reason)))

    def _find_package(self, package_name: str, protocol: str | None) -> Package | None:
        fallback_name = DEFAULT_PACKAGE_BY_PROTOCOL.get(protocol, "openai-compatible") if protocol else ""
        return self._packages.get(normalize_package_name(package_name)) or self._packages.get(fallback_name)

    def _get_model_package(self, model: Model) -> Package:
        return self._find_package(model.api.npm, model.api.protocol) or Package()

    async def _call_provider_function[T](
        self,
        function: Callable[..., Awaitable[Result[T, ModelportError]]],
        expected_type: type[T],
        context: LoaderContext,
        *arguments: Any,
    ) -> Result[T, ModelportError]:
        """Call `function`. An exception or an invalid result from a plugin fails only its own provider."""
        if function in (*BUILTIN_PLUGIN.loaders.values(), *BUILTIN_PLUGIN.discoveries.values()):
            return await function(context, *arguments)
        provider = context.route.provider.id
        return await call_plugin_function(
            lambda: function(context, *arguments),
            expected_type,
            lambda reason: self._make_provider_error(provider, f"its plugin {reason}. Update or remove it"),
        )

    def _build_authorizer(
        self, state: ProviderState, context: LoaderContext, load_result: Loaded, package: Package
    ) -> Result[Authorizer, ModelportError]:
        if load_result.authorizer is not None:
            return Success(load_result.authorizer)
        if (key := context.credential.key) is not None or context.credential.login:
            header_names = ("authorization",) if context.credential.bearer else load_result.key_headers
            return build_key_authorizer(key, header_names or (package.key_header,), context)
        is_enabled = state.source is not None or state.provider.id in LOCAL_SERVER_IDS
        is_user_server = is_enabled and (context.own_url or is_loopback(load_result.route.base_url))
        is_keyless = state.is_in_process or (is_user_server and not state.config.expects_credential)
        if is_keyless or context.has_auth_header:
            return Success(FixedHeaderAuthorizer())
        return Failure(AuthError(format_missing_key_message(state.provider.id, state.key_variables)))

    def _make_protocol_error(self, provider: ProviderID, protocol: str) -> InitError:
        protocol_names = ", ".join(sorted({*BUILTIN_PROTOCOLS, *self._codecs}))
        reason = f"its protocol {protocol!r:.60} is unknown. Use one of {protocol_names}"
        return self._make_provider_error(provider, reason, include_plugin_errors=True)

    def _make_provider_error(
        self, provider: ProviderID, reason: str, *, include_plugin_errors: bool = False
    ) -> InitError:
        plugin_errors = "".join(f" {error}" for error in self._plugin_errors) if include_plugin_errors else ""
        return InitError(f"The provider {provider!r} cannot be called: {reason}.{plugin_errors}")


def _select_credential(state: ProviderState, model: Model) -> Credential:
    """Return the provider's credential, or its public key for a free model if it has no credential."""
    public_key = get_provider_spec(state.provider.id).public_key
    is_free = model.cost is not None and not model.cost.input and not model.cost.output
    if public_key and is_free and state.credential.source is None:
        return evolve(state.credential, source="custom", key=public_key)
    return state.credential
