"""A request, its resolved settings, its hooks and its system prompt."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Final, Literal, TypeForm, cast

from attrs import field, frozen

from .errors import InvalidRequest, unwrap
from .ids import parse_model
from .jsonvalue import EMPTY_OBJECT, JsonObject, freeze_object, freeze_strings
from .messages import CacheSetting, Message, Text, require_cache_setting, user
from .model import Model, Provider
from .record import Record
from .tools.permissions import Rule, as_rules
from .tools.tool import Tool, parse_tool_dict

type ReasoningLevel = Literal["none", "low", "medium", "high", "max"]

REASONING_LEVELS: Final = ("none", "low", "medium", "high", "max")
# `reasoning_effort` of Chat Completions has two more levels. Rounding them would change the cost.
_REASONING_EFFORTS: Final = (*REASONING_LEVELS, "minimal", "xhigh")


def _convert_messages(messages: str | Message | Iterable[Message]) -> tuple[Message, ...]:
    if isinstance(messages, str):
        return (user(messages),)
    return tuple(messages) if isinstance(messages, (list, tuple, Iterable)) else (messages,)


def _convert_system(system: str | Text | Iterable[str | Text] | None) -> tuple[str | Text, ...]:
    # `check_request` validates the items, which may be `Text` as well as strings.
    return freeze_strings(cast(Any, system))


def _convert_options(options: JsonObject | None) -> JsonObject:
    return freeze_object(options, "`options`")


def _convert_headers(headers: JsonObject | None) -> JsonObject:
    return freeze_object(headers, "`headers`")


def _convert_tool_switches(tool_switches: JsonObject | None) -> JsonObject:
    return freeze_object(tool_switches, "`tool_switches`")


type _AnyTool = Tool | Callable[..., Any]
type _ToolLike = _AnyTool | Mapping[str, Any]


def _convert_tools(tools: _ToolLike | Iterable[_ToolLike] | None) -> tuple[_AnyTool, ...]:
    if not tools:
        return ()
    items: Any = tools if isinstance(tools, Iterable) and not isinstance(tools, dict) else (tools,)
    return tuple([parse_tool_dict(item) if isinstance(item, dict) else item for item in items])


@frozen(eq=False, repr=False)
class Agent(Record):
    """An agent's defaults for its requests: `temperature`, `top_p`, `options` and `permission` rules.

    `name` (default `agent`) identifies it. `prompt` (default `None`) replaces the base system prompt.
    """

    name: str = "agent"
    prompt: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    options: JsonObject = field(default=EMPTY_OBJECT, converter=_convert_options)
    permission: tuple[Rule, ...] = field(default=(), converter=as_rules)


@frozen(eq=False, repr=False)
class Request[T = Any](Record):
    """A model request. `messages` is a history or one string. All other fields are optional keywords.

    `model` is `provider/model` (default: the default model), and `fallbacks` are the models to try next.
    `system` is added to the system prompt. `tools` are `Tool` records or functions. `tool_choice` is
    `auto`, `required`, `none` or a tool name. `tool_switches` hides each tool that it maps to `False`, and
    `permission` contains permission rules. `output` is a class or a JSON Schema for `Reply.output`.

    `temperature`, `top_p` and `max_output_tokens` override the model's defaults. `variant` selects a named
    set of options, such as a reasoning effort. `options` are provider-specific settings, and `headers` are
    extra HTTP headers. `small` (default `False`) selects the model's cheapest settings. `agent` supplies
    defaults. `session_id` and `parent_session_id` identify the conversation.

    `stop` (default none) contains stop sequences, and `seed` (default `None`) is the sampling seed.
    `reasoning` (default `None`) is `none`, `low`, `medium`, `high` or `max`, and selects the model's nearest
    level. `cache` (default `None`) is the TTL of the automatic prompt cache markers, `5m` or `1h`, or `False`
    to send none.

    `retries` (default 2) is the maximum retry count. `timeout_s` (default `None`) is a timeout in seconds.
    `stream=False` selects the protocol's non-streaming form. With `None` (the default), modelport chooses.
    `validate=False` is for a framework with its own validation: tool calls are returned as the model wrote
    them, and invalid output is not corrected. The tool loop rejects it.
    """

    messages: tuple[Message, ...] = field(converter=_convert_messages)
    model: str | None = field(default=None, kw_only=True)
    system: tuple[str | Text, ...] = field(default=(), converter=_convert_system, kw_only=True)
    tools: tuple[Tool | Callable[..., Any], ...] = field(default=(), converter=_convert_tools, kw_only=True)
    tool_choice: str | None = field(default=None, kw_only=True)
    tool_switches: Mapping[str, bool] = field(
        default=EMPTY_OBJECT, converter=_convert_tool_switches, kw_only=True
    )
    variant: str | None = field(default=None, kw_only=True)
    temperature: float | None = field(default=None, kw_only=True)
    top_p: float | None = field(default=None, kw_only=True)
    max_output_tokens: int | None = field(default=None, kw_only=True)
    options: JsonObject = field(default=EMPTY_OBJECT, converter=_convert_options, kw_only=True, repr=False)
    headers: Mapping[str, str] = field(
        default=EMPTY_OBJECT, converter=_convert_headers, kw_only=True, repr=False
    )
    retries: int = field(default=2, kw_only=True)
    timeout_s: float | None = field(default=None, kw_only=True)
    output: TypeForm[T] | JsonObject | None = field(default=None, kw_only=True)
    agent: Agent | None = field(default=None, kw_only=True)
    permission: tuple[Rule, ...] = field(default=(), converter=as_rules, kw_only=True)
    session_id: str | None = field(default=None, kw_only=True)
    parent_session_id: str | None = field(default=None, kw_only=True)
    small: bool = field(default=False, kw_only=True)
    fallbacks: tuple[str, ...] = field(default=(), converter=freeze_strings, kw_only=True)
    stream: bool | None = field(default=None, kw_only=True)
    stop: tuple[str, ...] = field(default=(), converter=freeze_strings, kw_only=True)
    seed: int | None = field(default=None, kw_only=True)
    reasoning: ReasoningLevel | None = field(default=None, kw_only=True)
    cache: CacheSetting = field(default=None, kw_only=True)
    validate: bool = field(default=True, kw_only=True)


type RequestLike[T = Any] = Request[T] | str | Sequence[Message]


def as_request[T = Any](request: RequestLike[T]) -> Request[T]:
    """Return `request`, wrapping a string or a history in a `Request`."""
    return request if isinstance(request, Request) else Request(request)


def check_request(request: Request[Any]) -> None:
    """Raise `InvalidRequest` if a field of `request` is invalid for every model."""
    if not request.messages:
        raise InvalidRequest("The request has no messages. Pass a string, or a list such as [user('Hello')].")
    if not isinstance(request.retries, int) or request.retries < 0:
        raise InvalidRequest(f"retries must be an integer of 0 or more, got {request.retries!r}.")
    if not (
        request.timeout_s is None or (isinstance(request.timeout_s, (int, float)) and request.timeout_s > 0)
    ):
        raise InvalidRequest(
            f"timeout_s must be a positive number of seconds or None, got {request.timeout_s!r}."
        )
    if request.stream is not None and not isinstance(request.stream, bool):
        raise InvalidRequest(f"stream must be True, False or None, got {request.stream!r:.40}.")
    system_strings = [entry for entry in request.system if not isinstance(entry, Text)]
    for field_name, values in (
        ("system", system_strings),
        ("fallbacks", request.fallbacks),
        ("model", (request.model or "",)),
        ("session_id", (request.session_id or "",)),
        ("parent_session_id", (request.parent_session_id or "",)),
    ):
        for value in values:
            if not isinstance(value, str):
                raise InvalidRequest(
                    f"`Request.{field_name}` accepts only strings, got {type(value).__name__}."
                )
    if request.agent is not None:
        _check_agent(request.agent)
    for name in request.fallbacks:
        unwrap(parse_model(name))
    _check_portable_settings(request)


def _check_agent(agent: object) -> None:
    if not isinstance(agent, Agent):
        raise InvalidRequest(f"`Request.agent` must be an Agent or None, got {type(agent).__name__}.")
    if not isinstance(agent.prompt, str | None):
        raise InvalidRequest(f"`Agent.prompt` must be a str or None, got {type(agent.prompt).__name__}.")


def check_stop_sequences(sequences: Iterable[object]) -> None:
    """Raise `InvalidRequest` unless each of `sequences` is a non-empty string."""
    for sequence in sequences:
        if not isinstance(sequence, str) or not sequence:
            raise InvalidRequest(f"Each stop sequence must be a non-empty string, got {sequence!r:.40}.")


def _check_portable_settings(request: Request[Any]) -> None:
    check_stop_sequences(request.stop)
    require_cache_setting(request.cache)
    if request.seed is not None and (not isinstance(request.seed, int) or isinstance(request.seed, bool)):
        raise InvalidRequest(f"seed must be an integer or None, got {request.seed!r:.40}.")
    if request.reasoning is not None and request.reasoning not in _REASONING_EFFORTS:
        raise InvalidRequest(
            f"reasoning must be one of {', '.join(REASONING_LEVELS)}, got {request.reasoning!r:.40}. "
            "To select a level that is specific to the model, pass variant."
        )


@frozen(eq=False, repr=False)
class Settings(Record):
    """A request's resolved sampling parameters. A field that is `None` (the default) is not sent.

    `options` use OpenCode's names, such as `reasoningEffort`, which the codecs map to the protocol's.
    """

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    max_output_tokens: int | None = None
    options: JsonObject = field(default=EMPTY_OBJECT, converter=_convert_options)
    # The stop sequences that the client applies. It is set after the hooks, from `stopSequences`.
    client_stop: tuple[str, ...] = field(default=(), kw_only=True, repr=False)


@frozen(eq=False, repr=False)
class HookContext(Record):
    """The `request`, `model` and `provider` passed to a hook."""

    request: Request[Any]
    model: Model
    provider: Provider


type Hook[Input, Output] = Callable[[HookContext, Input], Output | Awaitable[Output]]


@frozen(eq=False, repr=False)
class Hooks(Record):
    """Request hooks, sync or async. Each receives a `HookContext` and a value, and returns the new value.

    `system` receives the system prompt, `params` the `Settings`, and `headers` the HTTP headers.
    """

    system: Hook[tuple[str, ...], Sequence[str]] | None = None
    params: Hook[Settings, Settings] | None = None
    headers: Hook[Mapping[str, str], Mapping[str, str]] | None = None


def build_system_prompt(request: Request[Any], base_prompt: str) -> tuple[str, ...]:
    """Join the agent's prompt (or `base_prompt`) and `request.system`, one entry per cache breakpoint."""
    leading_prompt = request.agent.prompt if request.agent and request.agent.prompt else base_prompt
    entries: tuple[str, ...] = ()
    pending_prompts = [leading_prompt]
    for entry in request.system:
        pending_prompts.append(entry.text if isinstance(entry, Text) else entry)
        if isinstance(entry, Text) and entry.cache:
            entries, pending_prompts = entries + _join_prompts(pending_prompts), []
    return entries + _join_prompts(pending_prompts)


def regroup_system_prompt(original_entries: Sequence[str], hook_entries: Sequence[str]) -> tuple[str, ...]:
    """Regroup `hook_entries`. An unchanged first entry is kept separate, to preserve prompt cache hits."""
    entries = tuple([entry for entry in hook_entries if entry.strip()])
    if len(entries) > 2 and original_entries and entries[0] == original_entries[0]:
        return (entries[0], *_join_prompts(entries[1:]))
    return entries


def _join_prompts(prompts: Sequence[str]) -> tuple[str, ...]:
    text = "\n".join([prompt for prompt in prompts if prompt and not prompt.isspace()])
    return (text,) if text else ()
