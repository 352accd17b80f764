"""LiteLLM's exception classes, and the conversion of modelport's errors to them."""

import sys
from functools import cache
from typing import Any, Final, NamedTuple
lazy import json

from ...domain import errors
from ...domain.chat_completions import build_error


class ErrorResponse(NamedTuple):
    """The provider's response, with the attributes of `httpx.Response` that error handlers read."""

    status_code: int
    headers: dict[str, str]
    text: str

    def json(self) -> Any:
        """Return the decoded body. Raise `ValueError` if it is not JSON."""
        return json.loads(self.text)


class OpenAIError(Exception):
    """The base class. `__cause__` is the `ModelportError`, if a model call raised one.

    It has `message`, `status_code`, `llm_provider`, `model`, `response`, `body`, `code` and `request_id`.
    """

    status_code: int = 500
    # The order of the positional parameters after `message` differs between LiteLLM's classes.
    _parameter_names: tuple[str, ...] = ("llm_provider", "model", "response")
    llm_provider: str | None = None
    model: str | None = None
    response: Any = None
    request: Any = None
    body: Any = None
    code: str | None = None
    param: str | None = None
    request_id: str | None = None
    litellm_debug_info: str | None = None
    max_retries: int | None = None
    num_retries: int | None = None

    def __init__(self, message: Any = "", *values: Any, **attributes: Any) -> None:
        Exception.__init__(self, message)  # The SDK's constructors require its HTTP objects.
        if isinstance(getattr(sdk_module := sys.modules.get("openai"), "InternalServerError", None), type):
            _add_sdk_base_classes(sdk_module)
        self.message = message
        vars(self).update(zip(self._parameter_names, values, strict=False), **attributes)

    def __str__(self) -> str:
        return str(self.message)


class APIError(OpenAIError):
    """An error response whose status has no dedicated exception class."""

    def __init__(self, status_code: int = 500, message: Any = "", *values: Any, **attributes: Any) -> None:
        super().__init__(message, *values, status_code=status_code, **attributes)


class APIConnectionError(OpenAIError):
    """The connection failed or was interrupted."""


class Timeout(APIConnectionError):
    """The call exceeded its `timeout`."""

    status_code = 408
    _parameter_names = ("model", "llm_provider")


class BadRequestError(OpenAIError):
    """modelport or the provider rejected the request."""

    status_code = 400
    _parameter_names = ("model", "llm_provider", "response")


class ContextWindowExceededError(BadRequestError):
    """The request exceeds the model's context window."""


class ContentPolicyViolationError(BadRequestError):
    """The provider's content filter rejected the request."""


class UnsupportedParamsError(BadRequestError):
    """A keyword is not supported, and `drop_params` is not set."""

    _parameter_names = ("llm_provider", "model", "status_code")


class AuthenticationError(OpenAIError):
    """The credential is missing or was rejected."""

    status_code = 401


class PermissionDeniedError(OpenAIError):
    """The credential has no access to the resource."""

    status_code = 403


class NotFoundError(OpenAIError):
    """The model does not exist."""

    status_code = 404
    _parameter_names = ("model", "llm_provider", "response")


class UnprocessableEntityError(OpenAIError):
    """The provider could not process a well-formed request."""

    status_code = 422
    _parameter_names = ("model", "llm_provider", "response")


class RateLimitError(OpenAIError):
    """A rate limit or a quota was exceeded."""

    status_code = 429


class InternalServerError(OpenAIError):
    """The provider failed or is overloaded."""


class BadGatewayError(OpenAIError):
    """A gateway received an invalid response."""

    status_code = 502


class ServiceUnavailableError(OpenAIError):
    """The provider is unavailable."""

    status_code = 503


class APIResponseValidationError(OpenAIError):
    """The response does not match the requested format."""


class JSONSchemaValidationError(APIResponseValidationError):
    """The output does not match the schema of `response_format`."""


class BudgetExceededError(OpenAIError):
    """Defined only for compatibility with `except` clauses. modelport never raises it."""


InvalidRequestError = BadRequestError

_ERROR_CLASS_BY_STATUS: Final[dict[int, type[OpenAIError]]] = {
    400: BadRequestError,
    401: AuthenticationError,
    403: PermissionDeniedError,
    404: NotFoundError,
    408: Timeout,
    413: BadRequestError,
    422: UnprocessableEntityError,
    429: RateLimitError,
    500: InternalServerError,
    502: BadGatewayError,
    503: ServiceUnavailableError,
    504: Timeout,
    529: InternalServerError,
}
_ERROR_CLASS_BY_CODE: Final[dict[str, type[OpenAIError]]] = {
    "context_length_exceeded": ContextWindowExceededError,
    "content_filter": ContentPolicyViolationError,
    "content_policy_violation": ContentPolicyViolationError,
    "invalid_output": JSONSchemaValidationError,
}


_SDK_CLASS_NAMES: Final[dict[type[OpenAIError], str]] = {
    APIError: "APIError",
    Timeout: "APITimeoutError",
    BadGatewayError: "APIStatusError",
    ServiceUnavailableError: "APIStatusError",
    **{
        error_class: error_class.__name__
        for error_class in (
            *(APIConnectionError, BadRequestError, AuthenticationError, PermissionDeniedError, NotFoundError),
            *(UnprocessableEntityError, RateLimitError, InternalServerError, APIResponseValidationError),
        )
    },
}


@cache
def _add_sdk_base_classes(sdk_module: Any) -> None:
    """Derive the exception classes from those of `sdk_module`, the imported `openai` SDK, as in LiteLLM.

    A program with `except openai.RateLimitError` has imported the SDK before the first error is created.
    """
    for error_class, sdk_class_name in _SDK_CLASS_NAMES.items():
        error_class.__bases__ = (error_class.__bases__[0], getattr(sdk_module, sdk_class_name))


def convert_error(error: errors.ModelportError, provider: str, model: str) -> OpenAIError:
    """Return the exception that LiteLLM raises for `error`, in a call to `model` of `provider`."""
    status, body = build_error(error)
    code = body["error"]["code"]
    error_class = _ERROR_CLASS_BY_CODE.get(code) or _ERROR_CLASS_BY_STATUS.get(status, APIError)
    response, request_id = ErrorResponse(status, {}, json.dumps(body)), None
    if isinstance(error, errors.ProviderError):
        response, request_id = ErrorResponse(status, dict(error.headers), error.body), error.request_id
        if error.status is None and error.code is None and error_class is InternalServerError:
            error_class = APIConnectionError
    return error_class(
        message=str(error),
        status_code=status,
        llm_provider=provider,
        model=model,
        response=response,
        body=body["error"],
        code=code,
        type=body["error"]["type"],
        request_id=request_id,
        headers=response.headers,
        litellm_response_headers=response.headers,
    )
