"""The items and arguments of a batch."""

from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any

from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from .errors import InvalidRequest, ModelportError
from .messages import Message
from .request import Request, RequestLike, as_request

type BatchItem[T = Any] = RequestLike[T] | ModelportError | Result[RequestLike[T], ModelportError]


def to_batch_request(item: object) -> Result[Request[Any], ModelportError]:
    """Return the request for `item`, or the error that becomes its result."""
    if isinstance(item, Result):
        item = item.unwrap() if is_successful(item) else _as_error(item.failure())
    if isinstance(item, ModelportError):
        return Failure(item)
    if isinstance(item, (Request, str, list, tuple)):
        return Success(as_request(item))
    if isinstance(item, Message):
        return Success(Request(item))
    return Failure(
        InvalidRequest(
            f"A batch item must be a Request, a string or a list of messages, got {type(item).__name__}."
        )
    )


def check_batch(items: object, concurrency: object, progress: object, *, accepts_async: bool) -> None:
    """Raise `InvalidRequest` if `items`, `concurrency` or `progress` is invalid."""
    if isinstance(concurrency, bool) or not isinstance(concurrency, int) or concurrency < 1:
        raise InvalidRequest(f"concurrency must be an integer of 1 or more, got {concurrency!r}.")
    if progress and not (isinstance(progress, int) and progress > 0):
        raise InvalidRequest(f"progress must be True, False or the item count, got {progress!r:.60}.")
    if isinstance(items, AsyncIterable) and not isinstance(items, Iterable):
        if not accepts_async:
            raise InvalidRequest("LLM cannot read an async iterable. Use AsyncLLM.")
    # Iteration would send each character of a string, and each key of a dict.
    elif isinstance(items, (str, bytes, Mapping)) or not isinstance(items, Iterable):
        raise InvalidRequest(
            f"`requests` must be an iterable of requests, got {type(items).__name__}. Pass a list."
        )


def _as_error(failure_value: object) -> ModelportError:
    if isinstance(failure_value, ModelportError):
        return failure_value
    error = InvalidRequest(str(failure_value))
    error.__cause__ = failure_value if isinstance(failure_value, BaseException) else None
    return error
