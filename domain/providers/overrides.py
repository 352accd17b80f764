"""The API key and base URL that `with_options` sets for one provider."""

from attrs import evolve, field, frozen
from msgspec.structs import replace
from returns.pipeline import is_successful

from ..auth.keys import is_valid_header_value, normalize_api_key
from ..config.records import Config, ProviderConfig
from ..errors import InvalidRequest, unwrap
from ..ids import ProtocolID, ProviderID, parse_model
from .urls import LOCAL_SCHEME, VARIABLE_PATTERN, parse_base_url


@frozen
class ProviderOverrides:
    """Overrides of one provider's config. A `None` value is inherited from the config.

    `provider=None` selects the provider of the config's `model`. `options` are additional provider options,
    and `protocol` replaces the provider's protocol.
    """

    provider: ProviderID | None
    api_key: str | None = field(repr=False)
    base_url: str | None = field(repr=False)
    options: tuple[tuple[str, str | int], ...] = field(default=(), repr=False)
    protocol: ProtocolID | None = None


def parse_overrides(api_key: str | None, base_url: str | None, model: str | None) -> ProviderOverrides | None:
    """Validate the arguments of `with_options`. Return `None` if they set neither a key nor a URL.

    Raises `InvalidRequest`, whose message quotes neither the key nor the URL.
    """
    for name, value in (("api_key", api_key), ("base_url", base_url), ("model", model)):
        if not isinstance(value, str | None):
            raise InvalidRequest(f"`{name}` must be a str or None, got {type(value).__name__}.")
    if api_key is None and base_url is None:
        return None
    # An empty key is rejected, since the tenant's calls would otherwise be billed to the client's own key.
    if api_key is not None and not is_valid_header_value(api_key := normalize_api_key(api_key).strip("\"' ")):
        raise InvalidRequest("`api_key` must be non-empty ASCII text with no line break.")
    if base_url is not None and not _is_http_url(base_url):
        raise InvalidRequest("`base_url` must have the form http(s)://host[:port][/path], with no ${NAME}.")
    return ProviderOverrides(
        None if model is None else unwrap(parse_model(model)).provider, api_key, base_url
    )


def _is_http_url(url: str) -> bool:
    """Return whether `url` is valid. `${NAME}` is not: it would send an environment value to that host."""
    parse_result = parse_base_url(url)
    return (
        is_successful(parse_result)
        and not parse_result.unwrap().url.startswith(LOCAL_SCHEME)
        and not VARIABLE_PATTERN.search(url)
    )


def select_provider(overrides: ProviderOverrides, config: Config) -> ProviderID:
    """Return the provider to which `overrides` apply. Raises `InvalidRequest` if no model selects one."""
    if overrides.provider is not None:
        return overrides.provider
    if config.model is None:
        raise InvalidRequest(
            "`api_key` and `base_url` apply to one provider, but the client has no `model` that selects it. "
            "Pass model='provider/model' to `with_options`."
        )
    return unwrap(parse_model(config.model)).provider


def apply_overrides(overrides: ProviderOverrides, config: Config) -> Config:
    """Return `config` with the key and URL in the provider's entry. Its other settings still apply."""
    provider = select_provider(overrides, config)
    provider_config = config.provider.get(provider) or ProviderConfig()
    options = {**provider_config.options, **dict(overrides.options)}
    if overrides.protocol is not None:
        provider_config = replace(provider_config, protocol=overrides.protocol)
    if overrides.api_key is not None:
        options["apiKey"] = overrides.api_key
        provider_config = replace(provider_config, has_key_precedence=True, unset_key_variables=(), oauth={})
    if overrides.base_url is not None:
        options.pop("endpoint", None)
        options["baseURL"] = overrides.base_url
        provider_config = replace(provider_config, unset_url_variables=())
    return evolve(config, provider={**config.provider, provider: replace(provider_config, options=options)})
