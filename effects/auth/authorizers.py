"""The base class of the built-in authorizers, and the authorizers for static API keys."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping
from typing import Any

from attrs import field, frozen
from returns.result import Failure, Result, Success

from ...domain.auth.keys import is_valid_header_value
from ...domain.errors import AuthError, ModelportError
from ...domain.http import HttpRequest
from ...domain.ids import ProviderID
from ...domain.providers.credentials import KeySetting
from ...domain.record import Record
from ...domain.request import Request
from ..abort import Abort
from ..plugin import Authorizer, LoaderContext
lazy from .key_sources import build_dynamic_authorizer

# A call's abort signal, and its deadline on the monotonic clock (`None` if it has no timeout).
type CallLimits = tuple[Abort, float | None]


class BuiltinAuthorizer(ABC):
    """An `Authorizer` that also accepts `limits`, which bound its wait for a credential refresh."""

    __slots__ = ()

    @abstractmethod
    async def authorize(
        self, http: HttpRequest, request: Request[Any], limits: CallLimits | None = None
    ) -> Result[HttpRequest, ModelportError]:
        """Return `http` with its credential."""

    @abstractmethod
    async def recover(
        self, sent: HttpRequest, error: ModelportError, limits: CallLimits | None = None
    ) -> bool:
        """Return whether another credential is available after `sent` failed with `error`."""


def authorize_request(
    authorizer: Authorizer, http_request: HttpRequest, request: Request[Any], limits: CallLimits | None
) -> Awaitable[Result[HttpRequest, ModelportError]]:
    """Call `authorizer.authorize`. A plugin's authorizer does not accept `limits`."""
    if isinstance(authorizer, BuiltinAuthorizer):
        return authorizer.authorize(http_request, request, limits)
    return authorizer.authorize(http_request, request)


def recover_credential(
    authorizer: Authorizer, http_request: HttpRequest, error: ModelportError, limits: CallLimits | None
) -> Awaitable[bool]:
    """Call `authorizer.recover`. A plugin's authorizer does not accept `limits`."""
    if isinstance(authorizer, BuiltinAuthorizer):
        return authorizer.recover(http_request, error, limits)
    return authorizer.recover(http_request, error)


def build_key_headers(api_key: str, *header_names: str) -> dict[str, str]:
    """Map each of `header_names` to `api_key`, with a `Bearer` prefix in `authorization` headers."""
    return {name: f"Bearer {api_key}" if name.endswith("authorization") else api_key for name in header_names}


def add_credential(
    http_request: HttpRequest, headers: Mapping[str, str], secrets: tuple[str, ...]
) -> HttpRequest:
    """Return `http_request` with `headers` and `secrets` added. Its existing headers take precedence."""
    merged_headers = {**headers, **http_request.headers}
    return HttpRequest(
        http_request.url,
        merged_headers,
        http_request.body,
        http_request.changes,
        http_request.method,
        http_request.secrets + secrets,
    )


@frozen(eq=False, repr=False)
class FixedHeaderAuthorizer(Record):
    """An authorizer that adds constant headers, or none for a server that requires no API key."""

    headers: Mapping[str, str] = field(factory=dict, repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    async def authorize(
        self, http: HttpRequest, request: Request[Any]
    ) -> Result[HttpRequest, ModelportError]:
        """Return `http` with `headers` and `secrets` added."""
        return Success(add_credential(http, self.headers, self.secrets))

    async def recover(self, sent: HttpRequest, error: ModelportError) -> bool:
        """Return `False`, because there is no other key."""
        return False


@frozen
class SecretListingAuthorizer(BuiltinAuthorizer):
    """An authorizer wrapper that marks the secrets in the configured headers and URL for redaction."""

    inner_authorizer: Authorizer
    secrets: tuple[str, ...] = field(repr=False)

    async def authorize(
        self, http: HttpRequest, request: Request[Any], limits: CallLimits | None = None
    ) -> Result[HttpRequest, ModelportError]:
        """Add `secrets` to `http`, then delegate to `inner_authorizer`."""
        return await authorize_request(
            self.inner_authorizer, add_credential(http, {}, self.secrets), request, limits
        )

    async def recover(
        self, sent: HttpRequest, error: ModelportError, limits: CallLimits | None = None
    ) -> bool:
        """Delegate to `inner_authorizer`."""
        return await recover_credential(self.inner_authorizer, sent, error, limits)


def build_fixed_authorizer(
    api_key: str, provider: ProviderID, header_names: tuple[str, ...]
) -> Result[FixedHeaderAuthorizer, AuthError]:
    """Return the authorizer for `api_key`, or `AuthError` if it is not a valid header value."""
    if is_valid_header_value(api_key):
        return Success(FixedHeaderAuthorizer(build_key_headers(api_key, *header_names), (api_key,)))
    return Failure(
        AuthError(
            f"The API key of the provider {provider!r} must be one non-empty line of ASCII text. "
            "Correct `apiKey` or the provider's environment variable."
        )
    )


def build_key_authorizer(
    key: KeySetting | None, header_names: tuple[str, ...], context: LoaderContext
) -> Result[Authorizer, ModelportError]:
    """Return the authorizer that sends `key` in `header_names`, or else the stored login's token."""
    if isinstance(key, str) and not context.credential.login:
        return build_fixed_authorizer(key, context.route.provider.id, header_names)
    return build_dynamic_authorizer(key, header_names, context)
