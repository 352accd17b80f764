"""The plugin interface: plugins, loaders, authorizers and resolved models."""

# attrs reads each annotation, which would load the lazy imports.
from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from attrs import Attribute, field, frozen
from returns.pipeline import is_successful
from returns.result import Failure, Result

from ..domain.catalog.index import Catalog
from ..domain.changes import Change
from ..domain.errors import ModelportError
from ..domain.http import HttpRequest
from ..domain.jsonvalue import EMPTY_OBJECT, JsonObject
from ..domain.model import Route
from ..domain.providers.packages import KEY_HEADERS, Package
from ..domain.record import Record
from ..domain.request import Hooks, Request
from ..domain.transforms.profile import ModelProfile
from ..domain.wire.codec import Codec, EncodingContext
from ..domain.wire.dialect import DialectOverrides
lazy from ..domain.config.dialect import parse_dialect_overrides
lazy from ..domain.config.parse import ConfigError, format_key_path
lazy from ..domain.providers.credentials import Credential
lazy from .services import Services


@frozen(eq=False, repr=False)
class LoaderContext(Record):
    """The input of a loader, which runs once for each model that a client uses.

    `route` is built from the package and the config. Its `base_url` may be empty or contain `${VAR}`, and
    `own_url` is true if the user configured it. `credential` is the provider's key or stored login, and
    `key_variables` are the environment variables for its key. `options` are the provider's, including
    secrets. `services` are the client's. `shared` is a dict, common to the provider's models, for state
    such as a token cache. `oauth` is that config section, and `logins` are the provider's login methods.
    `has_request_credential` is true if each request has its own auth header.
    """

    route: Route
    credential: Credential
    options: JsonObject = field(repr=False)
    own_url: bool
    key_variables: tuple[str, ...]
    services: Services = field(repr=False)
    shared: dict[str, Any] = field(repr=False)
    oauth: JsonObject = field(default=EMPTY_OBJECT, repr=False)
    logins: Sequence[Any] = field(default=(), repr=False)
    has_request_credential: bool = False

    @property
    def has_auth_header(self) -> bool:
        """Whether the configured or the request's headers contain a credential, so no other is needed."""
        return self.has_request_credential or not KEY_HEADERS.isdisjoint(self.route.headers)

    def setting(self, option: str, *variables: str) -> str | None:
        """Return `option` from the config or login metadata, else the first non-empty of `variables`."""
        env = self.services.env
        values = (self.options.get(option), self.credential.metadata.get(option), *map(env.get, variables))
        return next((text for value in values if value is not None and (text := str(value).strip())), None)


@frozen(eq=False, repr=False)
class Loaded(Record):
    """The result of a loader: the final `route` and how to authorize its requests.

    If `authorizer` is `None` (the default), the provider's key is sent in `key_headers`, or else in the
    package's header. `variables` replace `${VAR}` in the base URL, and override the environment.
    """

    route: Route
    authorizer: Authorizer | None = None
    key_headers: tuple[str, ...] = ()
    variables: Mapping[str, str] = EMPTY_OBJECT


type Loader = Callable[[LoaderContext], Awaitable[Result[Loaded, ModelportError]]]
# Accepts the provider's catalog, and returns the catalog of the models that this account can call.
type Discovery = Callable[[LoaderContext, Catalog], Awaitable[Result[Catalog, ModelportError]]]


# An invalid plugin fails on construction, so only that plugin is skipped.
# Importing `attrs.validators` would add milliseconds to startup.
def _require_type(field_description: str, expected_type: Any, *values: object) -> None:
    for value in values:
        if not isinstance(value, expected_type):
            raise TypeError(
                f"{field_description} must be a {expected_type.__name__}, got {type(value).__name__}."
            )


def _build_mapping_validator(value_type: Any) -> Any:
    def validate_mapping(_plugin: Plugin, attribute: Attribute[Any], mapping: Any) -> None:
        _require_type(f"`Plugin.{attribute.name}`", Mapping, mapping)
        _require_type(f"Each key of `Plugin.{attribute.name}`", str, *mapping)
        _require_type(f"Each value of `Plugin.{attribute.name}`", value_type, *mapping.values())

    return validate_mapping


def _validate_codecs(_plugin: Plugin, _attribute: object, codecs: Sequence[Codec]) -> None:
    _require_type("`Plugin.codecs`", Collection, codecs)
    _require_type("Each item of `Plugin.codecs`", Codec, *codecs)


def _validate_hooks(_plugin: Plugin, _attribute: object, hooks: Hooks | None) -> None:
    if hooks is not None:
        _require_type("`Plugin.hooks`", Hooks, hooks)


def _validate_dialects(plugin: Plugin, _attribute: object, dialects: Mapping[str, DialectOverrides]) -> None:
    for key, overrides in dialects.items():
        try:
            parse_dialect_overrides(overrides, ("dialects", key))
        except ConfigError as error:
            raise ValueError(
                f"Plugin {plugin.name!r}: {format_key_path(error.key_path)} {error.detail}"
            ) from None


@frozen(kw_only=True, eq=False, repr=False)
class Plugin(Record):
    """An extension named `name`. If two plugins define the same key, the later one takes precedence.

    `providers` are entries in the format of models.dev's `api.json`. `packages` are keyed by `npm` name.
    `codecs` add wire protocols. `loaders`, `logins` and `discoveries` are keyed by provider id; a discovery
    runs for a stored OAuth login. `hooks` run on every request. `dialects` override `Dialect` fields, keyed
    by `provider` or `provider/model`; the config takes precedence over them. Each is empty by default.
    """

    name: str
    providers: Mapping[str, JsonObject] = field(
        factory=dict, validator=_build_mapping_validator(Mapping), repr=False
    )
    packages: Mapping[str, Package] = field(
        factory=dict, validator=_build_mapping_validator(Package), repr=False
    )
    codecs: Sequence[Codec] = field(default=(), validator=_validate_codecs, repr=False)
    loaders: Mapping[str, Loader] = field(
        factory=dict, validator=_build_mapping_validator(Callable), repr=False
    )
    logins: Mapping[str, Sequence[Any]] = field(
        factory=dict, validator=_build_mapping_validator(Sequence), repr=False
    )
    discoveries: Mapping[str, Discovery] = field(
        factory=dict, validator=_build_mapping_validator(Callable), repr=False
    )
    hooks: Hooks | None = field(default=None, validator=_validate_hooks, repr=False)
    dialects: Mapping[str, DialectOverrides] = field(
        factory=dict, validator=[_build_mapping_validator(Mapping), _validate_dialects], repr=False
    )


class Authorizer(Protocol):
    """The interface that adds a credential to each attempt."""

    async def authorize(
        self, http: HttpRequest, request: Request[Any]
    ) -> Result[HttpRequest, ModelportError]:
        """Return `http` with its credential, also listed in `secrets`. The URL's host may change."""

    async def recover(self, sent: HttpRequest, error: ModelportError) -> bool:
        """Return whether to retry `sent` immediately after `error`, with a new token or the next key."""


@frozen(eq=False)
class ResolvedModel:
    """A route, its codec, authorizer and profile. The registry caches one for each model that it has used."""

    route: Route
    codec: Codec
    authorizer: Authorizer
    profile: ModelProfile
    hooks: tuple[Hooks, ...] = ()
    key_count: int = 1
    # For a model that the catalog lacks: the change that each request reports, and its error conversion.
    changes: tuple[Change, ...] = field(default=(), kw_only=True)
    convert_error: Callable[[ModelportError], ModelportError] | None = field(default=None, kw_only=True)
    encoding_context: EncodingContext = field(init=False)

    @encoding_context.default
    def _build_encoding_context(self) -> EncodingContext:
        return EncodingContext(self.route, self.codec, self.profile.dialect, self.route.origin)


async def call_plugin_function[T](
    callback: Callable[[], Awaitable[Result[T, ModelportError]]],
    expected_type: type,
    make_error: Callable[[str], ModelportError],
) -> Result[T, ModelportError]:
    """Run a plugin's `callback`, and check that it returns `expected_type`.

    Any other value or an unexpected exception fails with `make_error(reason)`. The reason is a verb phrase,
    such as "failed with KeyError".
    """
    try:
        result = await callback()
        if not is_successful(result) or isinstance(result.unwrap(), expected_type):
            return result
        failure_reason = f"returned no `{expected_type.__name__}`"
    except ModelportError as error:
        return Failure(error.with_traceback(None))
    except Exception as error:  # Third-party code: the exception's message may contain a credential.
        failure_reason = f"failed with {type(error).__name__}"
    return Failure(make_error(failure_reason))
