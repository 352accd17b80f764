"""Amazon Bedrock: a bearer key, or SigV4 over keys from the config, the environment or the AWS chain."""

import math
import re
from functools import partial
from typing import Any, Final

from attrs import evolve
from returns.result import Failure, Result, Success

from ...domain.auth.keys import is_valid_header_value
from ...domain.auth.tokens import AccessToken
from ...domain.errors import InitError, ModelportError, returns_result, unwrap
from ...domain.http import HttpRequest
from ...domain.ids import OPENAI_CHAT
from ...domain.providers.bedrock import (
    AwsKeys,
    build_default_url,
    parse_arn_region,
    resolve_profile_id,
    sign_request,
)
from ...domain.request import Request
from ...domain.wire.encoder import LARGE_BODY_BYTES
from ..auth.authorizers import CallLimits, add_credential
from ..auth.cloud import get_cloud_credentials, load_with_cloud_credentials
from ..auth.refresh import TokenAuthorizer, TokenSource
from ..plugin import Loaded, LoaderContext
from ..services import CredentialProvider, Services, TemporaryCredential

_AWS_DOMAINS: Final = ("amazonaws.com", "amazonaws.com.cn", "api.aws")
_MANTLE_PACKAGE_NAME: Final = "amazon-bedrock/mantle"


class SigV4Authorizer(TokenAuthorizer):
    """An authorizer that signs each attempt with SigV4, because a signature expires after five minutes."""

    def __init__(self, key_source: TokenSource, region: str, service: str, services: Services) -> None:
        super().__init__(key_source)
        self._sign_request = partial(sign_request, region=region, service=service)
        self._clock = services.clock
        self._runtime = services.runtime

    async def authorize(
        self, http: HttpRequest, request: Request[Any], limits: CallLimits | None = None
    ) -> Result[HttpRequest, ModelportError]:
        """Return `http` with its signature. A large body is hashed in a thread."""
        if len(http.body) <= LARGE_BODY_BYTES:
            return await super().authorize(http, request, limits)
        result = await self._source.get_token(limits)
        return await self._runtime.blocking(
            lambda: result.map(lambda token: self.apply_token(http, token, request))
        )

    async def recover(
        self, sent: HttpRequest, error: ModelportError, limits: CallLimits | None = None
    ) -> bool:
        """Return whether new keys are available after a 401, or a 403 that mentions the security token."""
        is_rejected = error.status == 401 or (error.status == 403 and "security token" in str(error).lower())
        return is_rejected and await self._source.replace_token(sent, limits)

    def apply_token(
        self, http_request: HttpRequest, token: AccessToken, request: Request[Any]
    ) -> HttpRequest:
        """Return `http_request` with its signature."""
        keys = AwsKeys(*token.secrets)
        headers = self._sign_request(
            keys,
            method=http_request.method,
            url=http_request.url,
            body=http_request.body,
            now=self._clock.time(),
        )
        return add_credential(http_request, headers, token.secrets)


async def load_bedrock(context: LoaderContext) -> Result[Loaded, ModelportError]:
    """Select the region, the model id in that region and the credential."""
    region = _resolve_region(context)
    if not re.fullmatch(r"[a-z0-9-]+", region):
        return Failure(
            InitError("The option `region` or AWS_REGION must be a region name, such as us-east-1.")
        )
    if not isinstance(context.options.get("regionPrefix"), str | bool | None):
        return Failure(
            InitError('The option `regionPrefix` must be a prefix such as "global", or false for none.')
        )
    try:
        load_result = _build_regional_route(context, region)
    except InitError as error:
        return Failure(error)
    if context.credential.key:
        return Success(load_result)
    if "accessKeyId" in context.options or "profile" in context.options:
        context = evolve(context, options={"cloudLogin": True, **context.options})
    return await load_with_cloud_credentials(
        context, load_result, _AWS_DOMAINS, lambda: _load_with_signer(context)
    )


@returns_result
async def _load_with_signer(context: LoaderContext) -> Loaded:
    cache = unwrap(await get_cloud_credentials(context, "aws", lambda: _find_credential_provider(context)))
    region = _resolve_region(context, cache.credential_provider.region)
    service = "bedrock-mantle" if context.route.package == _MANTLE_PACKAGE_NAME else "bedrock"
    signer = SigV4Authorizer(cache.token_cache, region, service, context.services)
    return evolve(_build_regional_route(context, region), authorizer=signer)


def _find_credential_provider(context: LoaderContext) -> Result[CredentialProvider, ModelportError]:
    """Use static keys without botocore. As in botocore, `profile` overrides keys in the environment."""
    profile, env = context.setting("profile"), context.services.env
    key_values = [context.setting(name) for name in ("secretAccessKey", "accessKeyId", "sessionToken")]
    if not profile and not any(key_values):
        variable_names = ("AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN")
        key_values = [env.get(name, "").strip() or None for name in variable_names]
    if not all(map(is_valid_header_value, filter(None, key_values))):
        return Failure(
            InitError(
                "`accessKeyId`, `secretAccessKey`, `sessionToken` and their AWS_* environment variables "
                "must each be one line of ASCII text."
            )
        )
    if key_values[0] and key_values[1]:
        credential = TemporaryCredential(tuple(filter(None, key_values)), math.inf)
        return Success(CredentialProvider(lambda _was_rejected: Success(credential)))
    if any(context.setting(name) for name in ("accessKeyId", "secretAccessKey")):
        return Failure(
            InitError("The options `accessKeyId` and `secretAccessKey` are required together. Set both.")
        )
    return context.services.cloud.aws(profile)


def _resolve_region(context: LoaderContext, profile_region: str | None = None) -> str:
    url_match = re.match(r"https://[\w.-]*bedrock[\w-]*\.([a-z]{2}-[a-z-]+-\d)\.", context.route.base_url)
    return (
        parse_arn_region(context.route.wire_id)
        or (url_match and url_match[1])
        or context.setting("region", "AWS_REGION", "AWS_DEFAULT_REGION")
        or profile_region
        or "us-east-1"
    ).lower()


def _build_regional_route(context: LoaderContext, region: str) -> Loaded:
    route = context.route
    is_mantle = route.package == _MANTLE_PACKAGE_NAME
    use_fips = context.services.env.get("AWS_USE_FIPS_ENDPOINT", "").lower() == "true"
    base_url = route.base_url or build_default_url(region, is_mantle=is_mantle, use_fips=use_fips)
    route = evolve(route, base_url=base_url)
    if not is_mantle:
        prefix = context.options.get("regionPrefix")
        route = evolve(
            route, wire_id=resolve_profile_id(route.wire_id, region, route.provider.models, prefix)
        )
    elif "gpt-oss-safeguard" in route.wire_id and route.model.api.shape is None:
        route = evolve(route, protocol=OPENAI_CHAT)
    return Loaded(route, variables={"AWS_REGION": region})
