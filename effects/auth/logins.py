"""Login, logout and key import. Each change applies to its client immediately."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from attrs import evolve
from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ...domain.auth.keys import find_key_wrapper, is_valid_header_value, normalize_api_key
from ...domain.auth.prompts import validate_inputs
from ...domain.auth.tokens import build_key_entry, describe_credential_type, is_key_entry, make_login_error
from ...domain.errors import Aborted, InvalidRequest, ModelportError, returns_result, unwrap
from ...domain.http import mask_secrets
from ...domain.ids import ProviderID
from ...domain.jsontext import as_object
from ...domain.jsonvalue import JsonObject
from ...domain.providers.state import ProviderState, make_provider_not_found_error
from ..abort import Abort
from ..services import AuthEntries
from ..session import Session
from .method import Authorization, LoginContext, LoginMethod, run_login_step
from .methods import API_KEY_LOGIN_METHOD, resolve_login_methods, validate_login_entry


async def list_login_methods(
    session: Session, provider: str
) -> Result[tuple[LoginMethod, ...], ModelportError]:
    """Return the login methods of `provider` in order of preference."""
    return (await _load_login_methods(session, provider)).map(
        lambda context_and_methods: context_and_methods[1]
    )


async def start_login(
    session: Session, provider: str, method: int = 0, inputs: Mapping[str, str] | None = None
) -> Result[Authorization, ModelportError]:
    """Start the login method at index `method`, and cancel the provider's pending login, if any."""

    async def start_method() -> Result[Authorization, ModelportError]:
        context, methods = unwrap(await _load_login_methods(session, provider))
        if type(method) is not int or method not in range(len(methods)):
            method_choices = ", ".join(
                f"{index} ({login_method.label})" for index, login_method in enumerate(methods)
            )
            message = f"`method` for {provider!r} must be one of {method_choices}, got {method!r:.40}."
            return Failure(InvalidRequest(message))
        selected_method = methods[method]
        if selected_method.start is None:
            return Failure(
                InvalidRequest(
                    f"`method` {method} of {provider!r} is an API key method. Use `set_key` instead."
                )
            )
        context = _apply_inputs(context, selected_method, inputs)
        # Fail on an unreadable store before the user opens a browser.
        unwrap(await session.services.runtime.blocking(session.services.auth.entries))
        if pending_login := session.pending_logins.pop(ProviderID(provider), None):
            pending_login.cancel()
        return await selected_method.start(context)

    start_result = (await run_login_step(ProviderID(provider), start_method, Authorization)).map(
        partial(evolve, provider=ProviderID(provider))
    )
    if is_successful(start_result):
        session.pending_logins[ProviderID(provider)] = start_result.unwrap()
    return start_result


async def complete_login(
    session: Session, authorization: Authorization, code: str | None = None, *, abort: Abort | None = None
) -> Result[None, ModelportError]:
    """Wait for the user, or submit their `code`, and store the login."""
    if not isinstance(authorization, Authorization):
        expected_text = "the Authorization that `authorize` returned"
        message = f"`authorization` must be {expected_text}, got {type(authorization).__name__}."
        return Failure(InvalidRequest(message))
    if not isinstance(code, str | None):
        return Failure(InvalidRequest(f"`code` must be a str or None, got {type(code).__name__}."))
    provider = authorization.provider
    if authorization.stop.aborted:
        return Failure(make_login_error(provider, "abandoned"))
    pasted_code = (code or "").strip() or None
    if authorization.method == "code" and pasted_code is None:
        return Failure(InvalidRequest("`code` is required: pass the authorization code from the browser."))
    abort = abort or Abort()
    abort.subscribe(authorization.cancel)
    try:
        fields_result = await run_login_step(provider, partial(authorization.finish, pasted_code), Mapping)
    finally:
        abort.unsubscribe(authorization.cancel)
        authorization.cancel()
    if not is_successful(fields_result) and abort.aborted:
        return Failure(Aborted("The login was aborted."))
    if not is_successful(fields_result) and isinstance(fields_result.failure(), Aborted):
        return Failure(make_login_error(provider, "abandoned"))
    entry_result = fields_result.bind(partial(validate_login_entry, provider, session.services.clock.time()))
    return (
        await _store_entry(session, provider, entry_result.unwrap())
        if is_successful(entry_result)
        else Failure(entry_result.failure())
    )


@returns_result
async def set_key(session: Session, provider: str, key: str, inputs: Mapping[str, str] | None = None) -> None:
    """Store an API key, with the `inputs` for the prompts of the provider's key method."""
    if not isinstance(key, str):
        raise InvalidRequest(f"`key` must be a str, got {type(key).__name__}.")
    key = normalize_api_key(key)
    if not is_valid_header_value(key):
        actual_text = "a line break, control or non-ASCII character" if key else "an empty string"
        raise InvalidRequest(f"`key` must be one line of ASCII text, got {actual_text}.")
    if wrapper_description := find_key_wrapper(key):
        raise InvalidRequest(f"`key` must be only the API key, but was copied with {wrapper_description}.")
    metadata = unwrap(await build_key_metadata(session, provider, inputs))
    return unwrap(await _store_entry(session, provider, build_key_entry(key, metadata)))


async def build_key_metadata(
    session: Session, provider: str, inputs: Mapping[str, str] | None
) -> Result[Mapping[str, str], ModelportError]:
    """Return the metadata to store with an API key of `provider`, derived from the prompts' `inputs`."""

    async def resolve_metadata() -> Result[Mapping[str, str], ModelportError]:
        context, methods = unwrap(await _load_login_methods(session, provider))
        method = next((candidate for candidate in methods if candidate.type == "api"), API_KEY_LOGIN_METHOD)
        context = _apply_inputs(context, method, inputs)
        return method.metadata(context) if method.metadata else Success(context.inputs)

    return await run_login_step(ProviderID(provider), resolve_metadata, Mapping)


async def remove_login(session: Session, provider: str) -> Result[bool, ModelportError]:
    """Remove the stored login, and return whether it existed. The token is not revoked at its server."""
    if not isinstance(provider, str):
        return Failure(_make_provider_type_error(provider))
    previous_entries = await update_logins(
        session, lambda entries: {k: v for k, v in entries.items() if k != provider}
    )
    return previous_entries.map(lambda entries: provider in entries)


async def update_logins(
    session: Session, transform_entries: Callable[[AuthEntries], AuthEntries]
) -> Result[AuthEntries, ModelportError]:
    """Apply `transform_entries` to the auth store, and return the previous entries."""
    services = session.services
    previous_entries = await services.runtime.blocking(lambda: services.auth.update(transform_entries))
    session.registry.clear_caches()
    return previous_entries


async def _store_entry(session: Session, provider: str, entry: JsonObject) -> Result[None, ModelportError]:
    return (await update_logins(session, lambda entries: {**entries, provider: entry})).map(lambda _: None)


@returns_result
async def _load_login_methods(
    session: Session, provider: str
) -> tuple[LoginContext, tuple[LoginMethod, ...]]:
    if not isinstance(provider, str):
        raise _make_provider_type_error(provider)
    index = unwrap(await session.registry.load_index())
    state = index.get_state(ProviderID(provider))
    if state is None:
        # The caller may have passed an API key as `provider`.
        raise make_provider_not_found_error(mask_secrets(provider), index.inputs)
    config = state.config
    if config.error is not None:
        raise evolve(config.error)
    methods = resolve_login_methods(state.provider.id, index.resolver.logins.get(provider, ()), config.oauth)
    return LoginContext(state.provider.id, config.options, config.oauth, session.services), unwrap(methods)


def _apply_inputs(context: LoginContext, method: LoginMethod, inputs: Any) -> LoginContext:
    return evolve(context, inputs=unwrap(validate_inputs(method.prompts, {} if inputs is None else inputs)))


def _make_provider_type_error(provider: object) -> InvalidRequest:
    return InvalidRequest(f"`provider` must be a provider id (a string), got {type(provider).__name__}.")


@returns_result
async def list_logins(session: Session) -> Mapping[str, tuple[str, str]]:
    """Return, by provider, the login's type and the reason that it is unused (empty if it is used)."""
    services = session.services
    entries = await services.runtime.blocking(services.auth.entries)
    index, now = unwrap(await session.registry.load_index()), services.clock.time()
    return unwrap(
        entries.map(
            lambda stored_entries: {
                name: (
                    describe_credential_type(stored_entries[name], now),
                    _describe_unused_reason(index.get_state(ProviderID(name))),
                )
                for name in sorted(stored_entries)
            }
        )
    )


def _describe_unused_reason(state: ProviderState | None) -> str:
    if state is None:
        return "not used, as the provider is unknown or disabled"
    credential = state.credential
    if credential.login:
        return ""
    if credential.variable:
        return f"not used while {credential.variable} is set"
    if credential.source:
        return "not used while the config sets `apiKey`"
    return "not used, as the provider does not support this login type"


async def import_keys(
    session: Session, imported_entries: AuthEntries, *, replace: bool = False
) -> Result[Mapping[str, str], ModelportError]:
    """Import the API keys in `imported_entries`, and return the outcome for each entry."""
    if not isinstance(imported_entries, Mapping):
        actual_type = type(imported_entries).__name__
        return Failure(InvalidRequest(f"`entries` must be a dict as in auth.json, got {actual_type}."))
    key_entries = {
        name: await _add_key_metadata(session, name, entry)
        for name, entry in imported_entries.items()
        if is_key_entry(entry)
    }
    previous_entries: Result[AuthEntries, ModelportError] = Success({})
    if key_entries:
        previous_entries = await update_logins(
            session,
            lambda existing_entries: (
                {**existing_entries, **key_entries} if replace else {**key_entries, **existing_entries}
            ),
        )

    def describe_outcome(name: str, existing_entries: AuthEntries) -> str:
        if name in key_entries:
            is_skipped = not replace and existing_entries.get(name, key_entries[name]) != key_entries[name]
            return (
                "skipped, as modelport has its own login (--replace overrides)" if is_skipped else "imported"
            )
        if as_object(imported_entries[name]).get("type") == "oauth":
            hint = f"run `modelport auth login {name}`"
            return f"skipped, as two programs cannot share a single-use refresh token: {hint}"
        return "skipped, as it is not an API key"

    return previous_entries.map(
        lambda existing_entries: {name: describe_outcome(name, existing_entries) for name in imported_entries}
    )


async def _add_key_metadata(session: Session, provider: str, entry: AuthEntries) -> AuthEntries:
    """Add the metadata that a new login would store, such as the configured GitLab instance."""
    default_metadata = (await build_key_metadata(session, provider, None)).value_or(None)
    return (
        {**entry, "metadata": {**default_metadata, **as_object(entry.get("metadata"))}}
        if default_metadata
        else entry
    )
