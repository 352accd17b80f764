"""LiteLLM's interface on modelport: `from modelport.integrations import litellm`."""

import sys
from typing import Any

from . import exceptions as exceptions, types as types, utils as utils
from .clients import set_client as set_client
from .exceptions import (
    APIConnectionError as APIConnectionError,
    APIError as APIError,
    APIResponseValidationError as APIResponseValidationError,
    AuthenticationError as AuthenticationError,
    BadGatewayError as BadGatewayError,
    BadRequestError as BadRequestError,
    BudgetExceededError as BudgetExceededError,
    ContentPolicyViolationError as ContentPolicyViolationError,
    ContextWindowExceededError as ContextWindowExceededError,
    InternalServerError as InternalServerError,
    InvalidRequestError as InvalidRequestError,
    JSONSchemaValidationError as JSONSchemaValidationError,
    NotFoundError as NotFoundError,
    OpenAIError as OpenAIError,
    PermissionDeniedError as PermissionDeniedError,
    RateLimitError as RateLimitError,
    ServiceUnavailableError as ServiceUnavailableError,
    Timeout as Timeout,
    UnprocessableEntityError as UnprocessableEntityError,
    UnsupportedParamsError as UnsupportedParamsError,
)
from .main import (
    acompletion as acompletion,
    aembedding as aembedding,
    completion as completion,
    embedding as embedding,
)
from .streaming import (
    CustomStreamWrapper as CustomStreamWrapper,
    stream_chunk_builder as stream_chunk_builder,
)
from .types.utils import (
    ChatCompletionDeltaToolCall as ChatCompletionDeltaToolCall,
    ChatCompletionMessageToolCall as ChatCompletionMessageToolCall,
    Choices as Choices,
    Delta as Delta,
    Embedding as Embedding,
    EmbeddingResponse as EmbeddingResponse,
    Function as Function,
    Message as Message,
    ModelResponse as ModelResponse,
    ModelResponseStream as ModelResponseStream,
    StreamingChoices as StreamingChoices,
    Usage as Usage,
)
from .utils import (
    completion_cost as completion_cost,
    cost_per_token as cost_per_token,
    get_llm_provider as get_llm_provider,
    get_max_tokens as get_max_tokens,
    get_model_info as get_model_info,
    get_supported_openai_params as get_supported_openai_params,
    model_cost as model_cost,
    register_model as register_model,
    supports_audio_input as supports_audio_input,
    supports_audio_output as supports_audio_output,
    supports_function_calling as supports_function_calling,
    supports_parallel_function_calling as supports_parallel_function_calling,
    supports_pdf_input as supports_pdf_input,
    supports_prompt_caching as supports_prompt_caching,
    supports_reasoning as supports_reasoning,
    supports_response_schema as supports_response_schema,
    supports_system_messages as supports_system_messages,
    supports_tool_choice as supports_tool_choice,
    supports_vision as supports_vision,
    supports_web_search as supports_web_search,
    token_counter as token_counter,
)

# Module settings, as in LiteLLM. A keyword argument of a call overrides them.
drop_params: bool = False
api_key: str | None = None
api_base: str | None = None
openai_key: str | None = None
anthropic_key: str | None = None
headers: dict[str, str] | None = None
num_retries: int | None = None
request_timeout: float | None = None
model_alias_map: dict[str, str] = {}

# These settings have no effect. Registering a callback emits a warning.
callbacks: list[Any] = []
success_callback: list[Any] = []
failure_callback: list[Any] = []
modify_params = set_verbose = suppress_debug_info = telemetry = False


def install_alias() -> None:
    """Make `import litellm` return this module. Call it before importing a library that uses LiteLLM."""
    for suffix in ("", ".exceptions", ".main", ".types", ".types.utils", ".utils"):
        sys.modules[f"litellm{suffix}"] = sys.modules[__name__ + suffix]
