"""Construction of a model's route before its provider's loader runs, and validation after it."""

import re
from collections.abc import Mapping
from typing import Any, Final

from attrs import evolve
from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ..http import is_secret_name
from ..ids import OPENAI_CHAT, OPENAI_RESPONSES, ProtocolID
from ..jsontext import encode_json, repair_json_surrogates
from ..jsonvalue import JsonObject
from ..model import Model, Route, Timeouts
from .credentials import is_secret_variable
from .packages import PACKAGES_BY_NAME, Package, get_provider_spec, normalize_package_name
from .state import ProviderState
from .urls import VARIABLE_PATTERN, expand_url_template, parse_base_url, read_url_variable

_PROTOCOL_BY_SHAPE: Final = {"completions": OPENAI_CHAT, "responses": OPENAI_RESPONSES}
_HEADER_NAME_PATTERN: Final = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL_CHARACTER_PATTERN: Final = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_OPTION_BY_TIMEOUT_FIELD: Final = {
    "header_s": "headerTimeout",
    "chunk_s": "chunkTimeout",
    "total_s": "timeout",
    "connect_s": "connectTimeout",
}


def get_configured_url(
    state: ProviderState, model: Model | None, default_url: str, env: Mapping[str, str]
) -> str:
    """Return the base URL that the user configured, if any. `default_url` is the provider's default."""
    declared_entry = state.config.models.get(model.id) if model else None
    model_url = declared_entry and declared_entry.provider and declared_entry.provider.api
    url = state.own_url if state.config.options.get("baseURL") else model_url or state.own_url
    if url:
        # The vendor SDKs accept their default host with no version.
        default_urls = (default_url, *(package.url for package in PACKAGES_BY_NAME.values()))
        return next(
            (
                candidate_url
                for candidate_url in default_urls
                if candidate_url.rpartition("/")[0] == url.rstrip("/")
            ),
            url,
        )
    # An Azure resource in the config or the stored login takes precedence over the environment.
    has_resource = "resourceName" in state.config.options or "resourceName" in state.credential.metadata
    return "" if state.entry is None or has_resource else read_url_variable(state.entry, default_url, env)


def get_default_url(state: ProviderState, package: Package, packages: Mapping[str, Package]) -> str:
    """Return the default URL of the provider's own package.

    A model whose package the config overrides keeps this host, so that no other host receives the key.
    """
    if state.entry is None:
        return "" if state.config.protocol and not state.config.npm else package.url
    provider_package = packages.get(normalize_package_name(state.entry.npm))
    return state.entry.api or (provider_package.url if provider_package else "")


def select_package_loader(
    state: ProviderState, route: Route, package: Package, packages: Mapping[str, Package]
) -> str | None:
    """Return the name of `package`'s loader, or `None` if it would send the key to another vendor.

    A loader supplies its vendor's host if `route` has no URL. That host must not receive the key of a
    catalog provider whose package the config overrides.
    """
    if package.loader is None or route.base_url or state.entry is None:
        return package.loader
    declared_entry = state.config.models.get(route.model.id)
    model_npm = declared_entry and declared_entry.provider and declared_entry.provider.npm
    is_overridden = state.config.npm or model_npm or route.model.api.protocol
    provider_package = packages.get(normalize_package_name(state.entry.npm), Package())
    return None if is_overridden and provider_package.loader != package.loader else package.loader


def build_initial_route(
    state: ProviderState, model: Model, package: Package, url: str, env: Mapping[str, str]
) -> Route:
    """Build the route from the provider's spec and the config."""
    options, spec = state.config.options, get_provider_spec(state.provider.id)
    protocol = package.protocol
    if protocol in _PROTOCOL_BY_SHAPE.values():
        protocol = _PROTOCOL_BY_SHAPE.get(model.api.shape or "", protocol)
    setting_headers = {
        header: str(value)
        for header, (option, variable) in spec.setting_headers.items()
        if (value := options.get(option) or env.get(variable))
    }
    header_layers = (
        package.headers,
        spec.headers,
        setting_headers,
        options.get("headers") or {},
        model.headers,
    )
    return Route(
        model=model,
        provider=state.provider,
        protocol=ProtocolID(model.api.protocol or protocol),
        package=normalize_package_name(model.api.npm),
        base_url=url,
        wire_id=model.api.id,
        headers=_merge_headers(header_layers),
        body=options.get("extraBody") or {},
        timeouts=_parse_timeouts(options),
    )


def _merge_headers(header_layers: tuple[Mapping[str, str], ...]) -> dict[str, str]:
    """Merge headers; later layers override, but `anthropic-beta` accumulates. An empty value removes one."""
    merged_headers: dict[str, str] = {}
    for layer in header_layers:
        for raw_name, raw_value in layer.items():
            name, value = raw_name.strip().lower(), raw_value.strip()
            if name == "anthropic-beta" and value and merged_headers.get(name):
                betas = map(str.strip, f"{merged_headers[name]},{value}".split(","))
                value = ",".join(dict.fromkeys(betas))
            merged_headers[name] = value
    return {name: value for name, value in merged_headers.items() if value}


def _parse_timeouts(options: JsonObject) -> Timeouts:
    """Parse the timeout options, which are in milliseconds. 0 or `false` disables a timeout."""
    timeouts_s: dict[str, Any] = {
        field: options[option] / 1000 or None
        for field, option in _OPTION_BY_TIMEOUT_FIELD.items()
        if options.get(option) is not None
    }
    return Timeouts(**timeouts_s)


def finalize_route(
    route: Route, options: JsonObject, variable_values: Mapping[str, str]
) -> Result[Route, str]:
    """Expand and validate the URL, and validate the headers. A failure contains a partial error message."""
    for name, value in route.headers.items():
        if not _HEADER_NAME_PATTERN.fullmatch(name) or _CONTROL_CHARACTER_PATTERN.search(value):
            return Failure(
                f"its header {name.partition(':')[0]!r:.60} is invalid. "
                "The name must be an HTTP token, and the value must contain no control character"
            )
    if not route.base_url:
        return Failure(f"it has no URL. Set provider.{route.provider.id}.options.baseURL in the config")
    if secret_variable := next(filter(is_secret_variable, VARIABLE_PATTERN.findall(route.base_url)), None):
        return Failure(
            f"its URL references {secret_variable}, but a URL must not contain a key. Use `apiKey`"
        )
    url_result = expand_url_template(route.base_url, variable_values.get).bind(parse_base_url)
    if not is_successful(url_result):
        leading_variable = VARIABLE_PATTERN.match(route.base_url)
        return Failure(
            f"{url_result.failure()}: it starts with {leading_variable[1]}"
            if leading_variable and variable_values.get(leading_variable[1])
            else url_result.failure()
        )
    url, query_option = url_result.unwrap(), options.get("queryParams") or {}
    if not isinstance(query_option, Mapping):
        return Failure(f"its option `queryParams` must be an object, got {type(query_option).__name__}")
    query = {
        name: value if isinstance(value, str) else encode_json(value).decode()
        for name, value in repair_json_surrogates({**url.query, **route.query, **query_option}).items()
        if value is not None
    }
    return Success(
        evolve(
            route,
            protocol=route.model.api.protocol or route.protocol,
            base_url=url.url,
            query=query,
            headers={"authorization": url.basic_authorization, **route.headers}
            if url.basic_authorization
            else route.headers,
        )
    )


def resolve_url_variables(template: str, state: ProviderState, env: Mapping[str, str]) -> dict[str, str]:
    """Return the value of each `${VAR}` in a URL, from the options, the stored login or the environment.

    The option for `CLOUDFLARE_ACCOUNT_ID` is that name, or `accountId`: the name without its first segment.
    """
    variable_values = {}
    for variable in VARIABLE_PATTERN.findall(template):
        first_segment, *remaining_segments = variable.lower().split("_")[1:] or [""]
        option = first_segment + "".join(map(str.capitalize, remaining_segments))
        sources = (state.config.options, state.credential.metadata)
        candidates = (source.get(name) for source in sources for name in (variable, option))
        variable_values[variable] = str(next(filter(None, candidates), None) or env.get(variable, ""))
    return variable_values


def list_route_secrets(route: Route) -> tuple[str, ...]:
    """Return the credentials in the configured headers and query, with and without their scheme."""
    pairs = (*route.headers.items(), *route.query.items())
    values = [value for name, value in pairs if is_secret_name(name)]
    return tuple(dict.fromkeys([*values, *(value.rpartition(" ")[2] for value in values)]))
