"""The error types. They are returned in a `Result`, and `unwrap` raises them."""

# attrs reads each annotation, which would load the lazy imports.
from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from decimal import Decimal
from functools import partial, wraps
from typing import Any, ClassVar

from attrs import Factory, field, fields, frozen
from returns.pipeline import is_successful
from returns.primitives.exceptions import UnwrapFailedError
from returns.result import Failure, Result, Success

from .usage import Usage
lazy from .messages import Message
lazy from .reply import Reply


@frozen
class ModelportError(Exception):
    """The base class of all errors.

    `message` describes the error, and `kind` is a stable name for its class. `retryable` (default `False`)
    is true for a transient error. `status` is the HTTP status, or `None` without a response.
    `partial` is the incomplete reply, or `None`. `messages` is the current history, valid for resuming.
    `usage` and `cost` are the totals that the provider reported for every step, retry and fallback of the
    failed call or run. `cost` is in USD: 0 if nothing was billed, and `None` if the amount is unknown.
    """

    kind: ClassVar[str] = "error"
    summary: ClassVar[str] = "The call failed."

    message: str = field(default=Factory(lambda error: error.summary, takes_self=True))
    status: int | None = None
    retryable: bool = False
    partial: Reply[Any] | None = field(default=None, repr=False)
    messages: tuple[Message, ...] = field(default=(), repr=False)
    usage: Usage = field(default=Usage(), repr=False, kw_only=True)
    cost: Decimal | None = field(default=Decimal(0), repr=False, kw_only=True)

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        # `BaseException.__reduce__` passes every field by position, which keyword-only fields reject.
        values = {attribute.alias: getattr(self, attribute.name) for attribute in fields(type(self))}
        return partial(type(self), **values), (), vars(self) or None


@frozen
class ProviderError(ModelportError):
    """The base class of `APIError` and `ContextOverflow`, with details of the failed HTTP exchange.

    `body`, `headers` and `url` have their credentials masked. `code` is the provider's error code,
    `request_id` its id for the request, and `retry_after_s` the delay that it requests, in seconds.
    Each is empty or `None` if unknown.
    """

    body: str = field(default="", repr=False)
    headers: Mapping[str, str] = field(factory=dict, repr=False)
    url: str | None = field(default=None, repr=False)
    code: str | None = None
    request_id: str | None = None
    retry_after_s: float | None = None


# A subclass that adds no field inherits the generated methods, so it needs no decorator.
class APIError(ProviderError):
    """An HTTP, stream or connection failure."""

    kind: ClassVar[str] = "api_error"


class Timeout(APIError):
    """The response headers, the next chunk or the total call duration exceeded its timeout."""


class ContextOverflow(ProviderError):
    """The request exceeds the model's context window. A retry with a shorter history may succeed."""

    kind: ClassVar[str] = "context_overflow"


@frozen
class ModelNotFound(ModelportError):
    """The provider or model does not exist. `suggestions` contains the most similar names."""

    kind: ClassVar[str] = "model_not_found"

    suggestions: tuple[str, ...] = ()


class AuthError(ModelportError):
    """There is no usable credential, or a login failed."""

    kind: ClassVar[str] = "auth_error"


class InitError(ModelportError):
    """The config, a stored file or a provider's setup is invalid or missing."""

    kind: ClassVar[str] = "init_error"


class InvalidRequest(ModelportError):
    """An argument from the caller is invalid."""

    kind: ClassVar[str] = "invalid_request"


class InvalidOutput(ModelportError):
    """The model's response does not match the requested structured output."""

    kind: ClassVar[str] = "invalid_output"


class Aborted(ModelportError):
    """The caller cancelled the call."""

    kind: ClassVar[str] = "aborted"
    summary: ClassVar[str] = "The call was aborted."


__all__ = ["is_successful", "unwrap"]


def unwrap[T](result: Result[T, Exception]) -> T:
    """Return the value of `result`, or raise its error, not wrapped in an `UnwrapFailedError`."""
    try:
        return result.unwrap()
    except UnwrapFailedError:
        pass
    except AttributeError:
        hint = " Await the call first." if isinstance(result, Awaitable) else ""
        raise TypeError(f"`result` must be a Result, got {type(result).__name__}.{hint}") from None
    raise result.failure()


def returns_result[**P, T](
    async_function: Callable[P, Awaitable[T]],
) -> Callable[P, Coroutine[Any, Any, Result[T, ModelportError]]]:
    """Wrap `async_function` to return `Success(value)`, or `Failure` for a `ModelportError`."""

    @wraps(async_function)
    async def call_and_wrap_result(*args: P.args, **kwargs: P.kwargs) -> Result[T, ModelportError]:
        try:
            return Success(await async_function(*args, **kwargs))
        except ModelportError as error:
            # The traceback's frames may reference credentials.
            return Failure(error.with_traceback(None))

    return call_and_wrap_result
