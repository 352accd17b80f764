"""Ambient cloud credentials: their cache, and the hosts that may receive them."""

from collections.abc import Awaitable, Callable

from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ...domain.auth.tokens import AccessToken, compute_refresh_time
from ...domain.errors import AuthError, ModelportError, returns_result, unwrap
from ...domain.providers.credentials import format_missing_key_message
from ...domain.providers.packages import get_provider_spec
from ...domain.providers.urls import is_https_url_in_domains
from ..plugin import Loaded, LoaderContext
from ..services import Clock, CredentialProvider, Log, Runtime, TemporaryCredential
from .authorizers import FixedHeaderAuthorizer
from .refresh import TokenCache


class CloudCredentialCache:
    """A cache of a cloud SDK's temporary credentials. Lookup and refresh run in a worker thread."""

    credential_provider: CredentialProvider

    def __init__(
        self,
        find_provider: Callable[[], Result[CredentialProvider, ModelportError]],
        runtime: Runtime,
        clock: Clock,
        log: Log,
    ) -> None:
        self._find_provider = find_provider
        self._runtime = runtime
        self._clock = clock
        self._has_succeeded = False
        self.token_cache = TokenCache(self._refresh_token, runtime, clock, log)

    @returns_result
    async def _refresh_token(self, rejected_token: AccessToken | None) -> AccessToken:
        credential = await self._runtime.blocking(lambda: self._fetch_credential(rejected_token is not None))
        now, secrets = self._clock.time(), credential.secrets
        expires_at = now + credential.lifetime_s
        return AccessToken(
            secrets[0],
            secrets,
            compute_refresh_time(now, expires_at),
            expires_at,
            self.credential_provider.headers,
        )

    def _fetch_credential(self, was_rejected: bool) -> TemporaryCredential:
        # After a failure the user may log in again, which only a new lookup detects.
        if not self._has_succeeded:
            self.credential_provider = unwrap(self._find_provider())
        result = self.credential_provider.renew(was_rejected)
        self._has_succeeded = is_successful(result)
        return unwrap(result)


async def get_cloud_credentials(
    context: LoaderContext,
    cache_key: str,
    find_provider: Callable[[], Result[CredentialProvider, ModelportError]],
) -> Result[CloudCredentialCache, ModelportError]:
    """Return the cache that the provider's models share under `cache_key`, after fetching a credential."""
    services = context.services
    cache: CloudCredentialCache = context.shared.setdefault(
        cache_key, CloudCredentialCache(find_provider, services.runtime, services.clock, services.log)
    )
    return (await cache.token_cache.get_token()).map(lambda _: cache)


async def load_with_cloud_credentials(
    context: LoaderContext,
    keyless_result: Loaded,
    domains: tuple[str, ...],
    load_credentials: Callable[[], Awaitable[Result[Loaded, ModelportError]]],
) -> Result[Loaded, ModelportError]:
    """Call `load_credentials` if the host may receive ambient credentials, else return `keyless_result`.

    They are sent to the cloud's `domains`, and to any URL of the cloud's built-in provider. The option
    `cloudLogin` enables them for another provider, or disables them.
    """
    provider, url = context.route.provider, context.route.base_url
    cloud_login_option = context.options.get("cloudLogin")
    is_cloud_host = (
        not url
        or is_https_url_in_domains(url, domains)
        or (get_provider_spec(provider.id).supports_cloud_credentials and not context.own_url)
    )
    if context.has_auth_header or context.credential.login:
        return Success(keyless_result)
    if cloud_login_option is False or not (
        cloud_login_option or is_cloud_host or get_provider_spec(provider.id).supports_cloud_credentials
    ):
        return Success(keyless_result)
    load_result = await load_credentials()
    if is_successful(load_result):
        return load_result
    error = load_result.failure()
    if context.own_url and not (cloud_login_option or is_cloud_host):
        context.services.log.warning("calling without a cloud login", provider=provider.id, reason=str(error))
        return Success(
            Loaded(keyless_result.route, FixedHeaderAuthorizer(), variables=keyless_result.variables)
        )
    if isinstance(error, AuthError):
        return Failure(AuthError(f"{format_missing_key_message(provider.id, context.key_variables)} {error}"))
    return load_result
