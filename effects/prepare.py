"""Converts a `Request` to an `HttpRequest`: model resolution, hooks, transforms and encoding."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Final

from attrs import evolve, frozen
from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ..domain.changes import Change
from ..domain.corrections import CorrectedModel, select_corrected_model
from ..domain.errors import InvalidRequest, ModelportError, unwrap
from ..domain.http import HttpRequest
from ..domain.jsonvalue import EMPTY_OBJECT, FrozenDict
from ..domain.messages import Message, SystemMessage
from ..domain.providers.packages import KEY_HEADERS
from ..domain.record import Record
from ..domain.request import (
    HookContext,
    Hooks,
    Request,
    Settings,
    build_system_prompt,
    check_request,
    regroup_system_prompt,
)
from ..domain.tools.permissions import RuleSets
from ..domain.transforms.normalize import pause_thinking
from ..domain.transforms.settings import check_settings, resolve_conflicts, resolve_settings
from ..domain.wire.codec import EncodingContext
from ..domain.wire.encoder import ResolvedRequest
from ..domain.wire.streaming import select_streaming
from .abort import Abort
from .plugin import ResolvedModel
from .services import Runtime
from .session import Session
from .toolset import Toolset
lazy from ..domain.tools.provider_tools import ProviderTool
lazy from ..domain.transforms.provider_tools import (
    adapt_tool_choice,
    add_tool_options,
    restrict_output_modes,
    select_tool_format,
)


@frozen(eq=False, repr=False)
class PreparedCall(Record):
    """An encoded request without its credential. `corrected_model` contains the corrections that apply."""

    resolved_model: ResolvedModel
    http_request: HttpRequest
    toolset: Toolset
    settings: Settings
    corrected_model: CorrectedModel
    is_streaming: bool
    # `False` for embeddings and token counts, which are neither corrected, regenerated nor traced.
    is_generation: bool = True

    @property
    def replays_opaque_parts(self) -> bool:
        """Whether opaque parts are sent. It is false after the provider has rejected them."""
        return self.corrected_model.context.origin is not None


async def prepare_call(
    session: Session,
    request: Request[Any],
    abort: Abort | None = None,
    *,
    corrected_model: CorrectedModel | None = None,
    needs_stream: bool = True,
) -> Result[PreparedCall, ModelportError]:
    """Resolve the model, and run the hooks and transforms. `corrected_model` replaces the saved corrections.

    If `needs_stream` is false, a request with a small output limit uses the non-streaming form.
    """
    try:
        check_request(request)
        if request.fallbacks:
            unwrap(await session.registry.load_index()).validate_fallbacks(request.fallbacks)
        model_name = session.model if request.model is None else request.model
        has_auth_header = bool(request.headers) and any(
            str(key).lower() in KEY_HEADERS for key in request.headers
        )
        resolved_model = unwrap(
            await session.registry.resolve_model(
                model_name, abort, request.timeout_s, has_auth_header=has_auth_header
            )
        )
        model = select_corrected_model(
            corrected_model or session.get_corrected_model(resolved_model), request
        )
        return Success(await _encode_call(resolved_model, session, request, model, needs_stream))
    except ModelportError as error:
        return Failure(error.with_traceback(None))


async def prepare_authorized_request(
    session: Session, request: Request[Any]
) -> Result[HttpRequest, ModelportError]:
    """Return `request` exactly as its first attempt would send it."""
    prepare_result = await prepare_call(session, request)
    if not is_successful(prepare_result):
        return Failure(prepare_result.failure())
    prepared_call = prepare_result.unwrap()
    return await prepared_call.resolved_model.authorizer.authorize(prepared_call.http_request, request)


async def _encode_call(
    resolved_model: ResolvedModel,
    session: Session,
    request: Request[Any],
    corrected_model: CorrectedModel,
    needs_stream: bool,
) -> PreparedCall:
    services, route = session.services, resolved_model.route
    encoding_context, changes = corrected_model.context, [*resolved_model.changes, *corrected_model.changes]
    instructions, messages = _split_system_messages(request.messages)
    system = (
        build_system_prompt(request, services.base_prompt(route.model) if services.base_prompt else "")
        + instructions
    )
    settings = unwrap(resolve_settings(route, corrected_model.profile, request, changes))
    headers = EMPTY_OBJECT
    if hooks := resolved_model.hooks + services.hooks:
        context = HookContext(request, route.model, route.provider)
        system, settings, headers = await apply_hooks(hooks, context, system, settings, services.runtime)
        settings = unwrap(check_settings(settings))
    config_rules = unwrap(await session.registry.load_index()).tool_rules if request.tools else ()
    toolset = unwrap(session.toolsets.get_toolset(request, encoding_context.dialect, config_rules))
    if toolset.visible_tools.provider_tool_names and request.tool_choice != "none":
        toolset, settings = _add_provider_tools(
            session, request, encoding_context, config_rules, toolset, settings, changes
        )
    settings = pause_thinking(settings, messages, encoding_context, changes)
    tool_choice = (
        "auto" if toolset.is_soft_choice and not corrected_model.forces_output_tool else toolset.tool_choice
    )
    settings, tool_choice = resolve_conflicts(
        corrected_model.profile, settings, tool_choice, changes, is_soft_choice=toolset.is_soft_choice
    )
    stream, settings = select_streaming(
        request,
        settings,
        encoding_context,
        changes,
        corrected_model.required_stream_mode,
        needs_stream=needs_stream or services.prefers_streaming,
    )
    resolved_request = ResolvedRequest(
        request,
        system + toolset.system,
        messages,
        toolset.tools,
        tool_choice,
        toolset.output_schema,
        settings,
        headers,
        stream=stream,
    )
    encode_request = partial(session.encoder.encode_request, resolved_request, encoding_context, changes)
    is_large_history = session.encoder.is_large_history(messages, encoding_context)
    http_request = await services.runtime.blocking(encode_request) if is_large_history else encode_request()
    return PreparedCall(resolved_model, http_request, toolset, settings, corrected_model, stream)


def _add_provider_tools(
    session: Session,
    request: Request[Any],
    context: EncodingContext,
    config_rules: RuleSets,
    toolset: Toolset,
    settings: Settings,
    changes: list[Change],
) -> tuple[Toolset, Settings]:
    """Enable the visible provider-executed tools, and select an output mode that is compatible with them."""
    tool_names = toolset.visible_tools.provider_tool_names
    tools = [tool for tool in request.tools if isinstance(tool, ProviderTool) and tool.name in tool_names]
    has_function_tools = any(tool.name != toolset.output_tool for tool in toolset.tools)
    tool_format = select_tool_format(context.route, tools, has_function_tools)
    if request.output is not None:
        dialect = restrict_output_modes(context.dialect, tool_format)
        toolset = unwrap(session.toolsets.get_toolset(request, dialect, config_rules))
    if toolset.is_soft_choice:
        toolset = evolve(toolset, tool_choice="required")
    elif not toolset.tools:
        toolset = evolve(toolset, tool_choice=adapt_tool_choice(toolset.tool_choice, tool_format, changes))
    return toolset, evolve(settings, options=add_tool_options(settings.options, tools, tool_format, changes))


def _split_system_messages(messages: tuple[Message, ...]) -> tuple[tuple[str, ...], tuple[Message, ...]]:
    """Return the text of the leading system messages, and the remaining messages (at least one)."""
    texts = []
    for message in islice(messages, len(messages) - 1):
        if not isinstance(message, SystemMessage):
            break
        texts.append(message.text)
    return tuple(texts), messages[len(texts) :]


type HookResults = tuple[tuple[str, ...], Settings, Mapping[str, str]]


def _validate_strings(value: object) -> tuple[str, ...] | None:
    entries = (value,) if isinstance(value, str) else value
    if isinstance(entries, Sequence) and all(isinstance(entry, str) for entry in entries):
        return tuple(entries)
    return None


def _validate_settings(value: object) -> Settings | None:
    if not isinstance(value, Settings):
        return None
    has_valid_floats = all(
        item is None or isinstance(item, (int, float)) for item in (value.temperature, value.top_p)
    )
    has_valid_integers = all(
        item is None or isinstance(item, int) for item in (value.top_k, value.max_output_tokens)
    )
    return value if has_valid_floats and has_valid_integers else None


def _validate_headers(value: object) -> Mapping[str, str] | None:
    if isinstance(value, Mapping) and all(isinstance(item, str) for pair in value.items() for item in pair):
        return FrozenDict({name.lower(): text for name, text in value.items()})
    return None


# For each hook name: the validator of its return value, and a description of the expected value.
_HOOK_VALIDATORS: Final[Mapping[str, tuple[Callable[[object], Any], str]]] = {
    "system": (_validate_strings, "a list of strings"),
    "params": (
        _validate_settings,
        "Settings with numeric values, such as attrs.evolve(settings, temperature=0.2)",
    ),
    "headers": (_validate_headers, "a dict of strings"),
}


async def apply_hooks(
    hooks: Sequence[Hooks],
    context: HookContext,
    system: tuple[str, ...],
    settings: Settings,
    runtime: Runtime,
) -> HookResults:
    """Apply each hook to the system prompt, then the settings, then the headers. Raise `ModelportError`."""
    values_by_hook_name: dict[str, Any] = {"system": system, "params": settings, "headers": EMPTY_OBJECT}
    for hook_name in _HOOK_VALIDATORS:
        for hook_set in hooks:
            if (hook := getattr(hook_set, hook_name)) is not None:
                values_by_hook_name[hook_name] = await _call_hook(
                    hook_name, hook, context, values_by_hook_name[hook_name], runtime
                )
    return (
        regroup_system_prompt(system, values_by_hook_name["system"]),
        values_by_hook_name["params"],
        values_by_hook_name["headers"],
    )


async def _call_hook(
    hook_name: str, hook: Callable[..., Any], context: HookContext, argument: Any, runtime: Runtime
) -> Any:
    hook_description = f"The {hook_name} hook {getattr(hook, '__qualname__', type(hook).__name__)}"
    try:
        return_value = await runtime.call_function(hook, context, argument)
    except ModelportError:
        raise
    except Exception as error:
        raise InvalidRequest(f"{hook_description} raised {type(error).__name__}: {error}") from error
    validate, expected_text = _HOOK_VALIDATORS[hook_name]
    validated_value = validate(return_value)
    if validated_value is None:
        raise InvalidRequest(
            f"{hook_description} must return {expected_text}, got an invalid {type(return_value).__name__}."
        )
    return validated_value
