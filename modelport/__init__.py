"""One API through which an agent calls any LLM. Each name is imported lazily, on first use."""

from typing import TYPE_CHECKING

lazy from . import layers as layers, testing as testing
lazy from .adapters.plugins.fixed import FixedPlugins as FixedPlugins
lazy from .adapters.tracing.otel import OtelTracer as OtelTracer
lazy from .domain.auth.prompts import Choice as Choice, Prompt as Prompt, When as When
lazy from .domain.auth.tokens import LoginFailed as LoginFailed
lazy from .domain.changes import Change as Change
lazy from .domain.citations import Citation as Citation
lazy from .domain.client_limits import ClientLimits as ClientLimits
lazy from .domain.coding_prompt import get_coding_prompt as get_coding_prompt
lazy from .domain.context.compaction import Compaction as Compaction
lazy from .domain.context.estimate import estimate_tokens as estimate_tokens
lazy from .domain.context.trim import trim_history as trim_history
lazy from .domain.errors import (
    Aborted as Aborted,
    APIError as APIError,
    AuthError as AuthError,
    ContextOverflow as ContextOverflow,
    InitError as InitError,
    InvalidOutput as InvalidOutput,
    InvalidRequest as InvalidRequest,
    ModelNotFound as ModelNotFound,
    ModelportError as ModelportError,
    ProviderError as ProviderError,
    Timeout as Timeout,
    is_successful as is_successful,
    unwrap as unwrap,
)
lazy from .domain.event_json import to_json as to_json
lazy from .domain.events import (
    Compacted as Compacted,
    Event as Event,
    Finish as Finish,
    FinishReason as FinishReason,
    ReasoningDelta as ReasoningDelta,
    ReasoningEnd as ReasoningEnd,
    ReasoningStart as ReasoningStart,
    StepFinish as StepFinish,
    StepRestart as StepRestart,
    StepStart as StepStart,
    TextDelta as TextDelta,
    TextEnd as TextEnd,
    TextStart as TextStart,
    ToolError as ToolError,
    ToolInputDelta as ToolInputDelta,
    ToolInputEnd as ToolInputEnd,
    ToolInputStart as ToolInputStart,
    ToolResult as ToolResult,
)
lazy from .domain.failures.transient import is_rate_limit as is_rate_limit, is_spent_quota as is_spent_quota
lazy from .domain.http import HttpRequest as HttpRequest
lazy from .domain.ids import (
    AMAZON_BEDROCK as AMAZON_BEDROCK,
    ANTHROPIC as ANTHROPIC,
    AZURE as AZURE,
    GITHUB_COPILOT as GITHUB_COPILOT,
    GITLAB as GITLAB,
    GOOGLE as GOOGLE,
    GOOGLE_VERTEX as GOOGLE_VERTEX,
    LOCAL as LOCAL,
    MISTRAL as MISTRAL,
    OPENAI as OPENAI,
    OPENCODE as OPENCODE,
    OPENROUTER as OPENROUTER,
    ModelID as ModelID,
    ModelRef as ModelRef,
    ProtocolID as ProtocolID,
    ProviderID as ProviderID,
    parse_model as parse_model,
)
lazy from .domain.jsonvalue import thaw as thaw
lazy from .domain.messages import (
    AssistantMessage as AssistantMessage,
    File as File,
    Message as Message,
    Native as Native,
    Origin as Origin,
    Reasoning as Reasoning,
    SystemMessage as SystemMessage,
    Text as Text,
    ToolCall as ToolCall,
    ToolResultMessage as ToolResultMessage,
    UserMessage as UserMessage,
    assistant as assistant,
    tool_result as tool_result,
    user as user,
)
lazy from .domain.model import Model as Model, Provider as Provider, Route as Route
lazy from .domain.providers.credentials import Credential as Credential
lazy from .domain.providers.packages import Package as Package
lazy from .domain.providers.selection import ModelQuery as ModelQuery
lazy from .domain.reply import Reply as Reply, Run as Run, Tried as Tried
lazy from .domain.request import (
    Agent as Agent,
    HookContext as HookContext,
    Hooks as Hooks,
    Request as Request,
    Settings as Settings,
)
lazy from .domain.storage.history import dumps as dumps, loads as loads
lazy from .domain.storage.openai import from_openai as from_openai, to_openai as to_openai
lazy from .domain.tools.functions import tool as tool
lazy from .domain.tools.permissions import Rule as Rule, decide as decide
lazy from .domain.tools.provider_tools import CodeExecution as CodeExecution, WebSearch as WebSearch
lazy from .domain.tools.steps import DEFER as DEFER, RunOptions as RunOptions, StepState as StepState
lazy from .domain.tools.tool import Tool as Tool, ToolContext as ToolContext
lazy from .domain.usage import Usage as Usage
lazy from .domain.wire.cache_markers import CacheBreak as CacheBreak, find_cache_break as find_cache_break
lazy from .domain.wire.codec import Codec as Codec, Exchange as Exchange, WireCall as WireCall
lazy from .domain.wire.dialect import Dialect as Dialect
lazy from .domain.wire.draft import Draft as Draft
lazy from .domain.wire.embeddings import Embeddings as Embeddings
lazy from .domain.wire.token_count import TokenCount as TokenCount
lazy from .effects.abort import Abort as Abort
lazy from .effects.auth.method import (
    Authorization as Authorization,
    LoginContext as LoginContext,
    LoginMethod as LoginMethod,
)
lazy from .effects.plugin import (
    Authorizer as Authorizer,
    Loaded as Loaded,
    LoaderContext as LoaderContext,
    Plugin as Plugin,
)
lazy from .effects.services import (
    AuthStore as AuthStore,
    CallSpan as CallSpan,
    CatalogSource as CatalogSource,
    Clock as Clock,
    CloudCredentials as CloudCredentials,
    Commands as Commands,
    ConfigSource as ConfigSource,
    Http as Http,
    HttpResponse as HttpResponse,
    Listener as Listener,
    Listeners as Listeners,
    Log as Log,
    PluginSource as PluginSource,
    Random as Random,
    RecentModels as RecentModels,
    RunSpan as RunSpan,
    Schemas as Schemas,
    Services as Services,
    ToolSpan as ToolSpan,
    Tracer as Tracer,
)
lazy from .layers.asynchronous import AsyncLLM as AsyncLLM
lazy from .layers.batches import AsyncBatch as AsyncBatch, Batch as Batch
lazy from .layers.blocking import LLM as LLM
lazy from .layers.layer import Layer as Layer
lazy from .layers.streams import AsyncStream as AsyncStream, Stream as Stream

if not TYPE_CHECKING:  # Type checkers read the imports above.
    __all__ = [name for name in dir() if name[0].isalpha() and name != "TYPE_CHECKING"]
