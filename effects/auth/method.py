"""The login method interface. Plugins register their methods in `Plugin.logins`."""

# attrs reads each annotation, which would load the lazy imports.
from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Literal, Self

from attrs import field, frozen
from returns.result import Result

from ...domain.errors import AuthError, ModelportError
from ...domain.ids import ProviderID
from ...domain.jsonvalue import EMPTY_OBJECT, JsonObject
from ..abort import Abort
from ..plugin import call_plugin_function
lazy from ...domain.auth.prompts import Prompt
lazy from ..services import Services

# The result of a login step: the fields of an `auth.json` entry, which are `key`, or else `access` with
# optional `refresh` and `expires`.
type LoginFieldsResult = Result[JsonObject, ModelportError]


@frozen
class LoginContext:
    """The input of a login method: the provider's `options` and `oauth` config, and the prompts' `inputs`."""

    provider: ProviderID
    options: JsonObject = field(repr=False)
    oauth: JsonObject = field(repr=False)
    services: Services = field(repr=False)
    inputs: Mapping[str, str] = field(default=EMPTY_OBJECT, repr=False)


@frozen(eq=False)
class Authorization:
    """A pending login. Show `url` and `instructions` to the user, then pass this object to `callback`.

    If `method` is `auto`, `callback` waits for the user; if `code`, it requires the pasted code. `finish`
    implements that step. `stop` is aborted when the login ends for any reason: stop waiting then, and
    subscribe cleanup functions to it. `user_code` is the device flow's code (default `None`).
    """

    url: str = field(repr=False)
    method: Literal["auto", "code"]
    instructions: str = field(repr=False)
    finish: Callable[[str | None], Awaitable[LoginFieldsResult]] = field(repr=False)
    stop: Abort = field(factory=Abort, repr=False)
    user_code: str | None = field(default=None, repr=False)
    # Set by `authorize`.
    provider: ProviderID = field(default=ProviderID(""))

    def cancel(self) -> None:
        """Cancel the login and close its listener. Thread-safe. Exiting a `with` block also calls it."""
        self.stop.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.cancel()


@frozen
class LoginMethod:
    """A login method named `label`: an OAuth flow if `start` is set, else an API key.

    `prompts` are shown first, and a key method stores their values with the key. `refresh` accepts the
    stored entry and returns the changed fields; it runs in one thread of one process at a time. `metadata`
    returns the settings to store with a key, instead of the prompts' values.
    """

    label: str
    prompts: Sequence[Prompt] = ()
    start: Callable[[LoginContext], Awaitable[Result[Authorization, ModelportError]]] | None = field(
        default=None, repr=False
    )
    refresh: Callable[[LoginContext, JsonObject], Awaitable[LoginFieldsResult]] | None = field(
        default=None, repr=False
    )
    metadata: Callable[[LoginContext], Result[Mapping[str, str], ModelportError]] | None = field(
        default=None, repr=False
    )

    @property
    def type(self) -> Literal["oauth", "api"]:
        """`oauth` (use `authorize` and `callback`) or `api` (use `set_key`)."""
        return "api" if self.start is None else "oauth"


async def run_login_step[T](
    provider: ProviderID, step: Callable[[], Awaitable[Result[T, ModelportError]]], expected_type: type
) -> Result[T, ModelportError]:
    """Run one `step` of a login method, possibly a plugin's, and check that it returns `expected_type`."""
    return await call_plugin_function(
        step,
        expected_type,
        lambda reason: AuthError(f"The login method of {provider!r} {reason}. Update or remove its plugin."),
    )
