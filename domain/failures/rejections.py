"""The mapping from a provider's rejection to the corrections that may resolve it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Final

from attrs import evolve, frozen

from ..changes import Change
from ..corrections import (
    DUMMY_TOOL_CORRECTION,
    CorrectedModel,
    Correction,
    CorrectionKind,
    get_default_headers,
    is_litellm_response,
    remove_option,
)
from ..errors import ContextOverflow, ModelportError, ProviderError
from ..ids import ANTHROPIC_MESSAGES, OPENAI_CHAT
from ..request import Settings
from ..transforms.options import BUDGET_OPTION_BY_PROTOCOL, get_thinking_budget
from ..wire.codec import WireCall
from .classify import is_reasoning_rejection
from .error_body import parse_error_body

_CHANGE_RULE_NAME: Final = "rejected-default"
_DROP_REASONING_CORRECTION: Final = Correction(
    "replay",
    change=Change("drop-refused-reasoning", "The provider rejected its own reasoning, so it was omitted."),
    is_persistent=False,
)
_UNSUPPORTED_FEATURE_PATTERN: Final = (
    r"unsupported"
    r"|(?:not|n't) (?:\w+ ){0,2}(?:support|allow|permit|accept|available|compatible|implement)"
    r"|unrecogni[sz]ed|unknown (?:param|field|name|arg|key)|unexpected (?:keyword|field|param)|extra inputs"
    r"|extraneous|incompatible|only support|no endpoints found|cannot (?:use|be used)"
    r"|must be (?:set|verified)|requires? (?:the )?--"
)
# Omitting one of these fields may enable data retention, or change the recipient of the data.
_PROTECTED_FIELD_PATTERN: Final = r"store|retention|zdr|datacollection|privacy|safety|^provider"
# Keys that identify no field by themselves.
_GENERIC_KEYS: Final = frozenset(
    {"type", "enabled", "text", "generationconfig", "inferenceconfig", "additionalmodelrequestfields"}
)
_OUTPUT_LIMIT_KEYS: Final = frozenset({"maxtokens", "maxcompletiontokens", "maxoutputtokens", "maxnewtokens"})
_OUTPUT_SCHEMA_KEYS: Final = frozenset(
    {"responseformat", "jsonschema", "responseschema", "responsejsonschema", "responsemimetype"}
    | {"outputconfig", "outputformat", "format"}
)
_MIN_OUTPUT_TOKENS: Final = 1000
_FALLBACK_OUTPUT_TOKENS: Final = 4096


@frozen
class SentRequest:
    """A rejected request: its `model` and `settings`, and the choices that modelport made.

    `output_method` is how structured output was requested: `native`, `tool` or `None`. `has_tools` is
    whether the caller's tools were sent, and `is_output_forced` whether modelport chose `tool_choice`.
    """

    model: CorrectedModel
    settings: Settings
    stream: bool
    output_method: str | None = None
    has_tools: bool = False
    is_output_forced: bool = False


@frozen
class _Rejection:
    """An error's lower-case `text`, and the normalized `field_names` in its `param` or else its text."""

    text: str
    field_names: frozenset[str]
    is_unsupported: bool


def list_corrections(error: ModelportError, sent_request: SentRequest) -> list[tuple[Correction, ...]]:
    """Return the alternative sets of corrections for `error`, the most likely first.

    Each changes only defaults. If it leaves the request unchanged, the caller set the rejected value.
    """
    if not isinstance(error, ProviderError) or error.status is None:
        return []
    alternatives: list[tuple[Correction, ...]] = []
    if is_litellm_response(error.headers):
        alternatives.append((DUMMY_TOOL_CORRECTION,))
    if is_reasoning_rejection(error):
        alternatives.append((_DROP_REASONING_CORRECTION,))
    for rejection in _parse_rejections(error):
        if not isinstance(error, ContextOverflow):
            if not sent_request.stream:
                # Streaming keeps every default, including one that the error names, such as thinking.
                alternatives.append(_correct_streaming(rejection, sent_request))
            alternatives += [
                _correct_output_method(rejection, sent_request),
                tuple(_correct_fields(rejection, sent_request)),
                _correct_streaming(rejection, sent_request),
            ]
        alternatives += [(correction,) for correction in _correct_output_limit(rejection, sent_request)]
    applied_corrections, configured_fields = (
        sent_request.model.corrections,
        sent_request.model.profile.configured_dialect_fields,
    )
    applicable_alternatives = (
        tuple(
            correction
            for correction in corrections
            if correction not in applied_corrections
            and not (correction.kind == "dialect" and correction.path[0] in configured_fields)
        )
        for corrections in dict.fromkeys(alternatives)
    )
    return [corrections for corrections in applicable_alternatives if corrections]


def _parse_rejections(error: ProviderError) -> list[_Rejection]:
    """Parse `error` into one rejection for its `param`, if it has one, and one for its message text."""
    body = parse_error_body(error.body, error.headers)
    text = body.normalized_text
    is_unsupported = bool(re.search(_UNSUPPORTED_FEATURE_PATTERN, f"{text} ; {body.labels}"))
    # llama.cpp and gateways report a rejection as 500, OpenRouter as 404, and others inside a stream.
    is_rejection = error.status in (400, 413, 422) or body.status in (400, 413, 422) or is_unsupported
    if not is_rejection or error.status in (401, 402, 403, 429):
        return []
    sources = (body.fields.get("param", "").lower(), text)
    return [_Rejection(text, _parse_field_names(source), is_unsupported) for source in sources if source]


def _parse_field_names(text: str) -> frozenset[str]:
    """Return the last significant key of each key path in `text`: `summary` for `reasoning.summary`."""
    field_names = set()
    for key_path in re.findall(r"[\w.-]+", text):
        keys = [key for key in map(_normalize_key, key_path.split(".")) if key and not key.isdigit()]
        field_names.update([key for key in keys if key not in _GENERIC_KEYS][-1:])
        if "cachecontrol" in keys:
            field_names.add("cachecontrol")
    return frozenset(field_names)


def _normalize_key(key: str) -> str:
    return re.sub(r"[_-]", "", key).lower()


def _make_rejection_change(detail: str) -> Change:
    return Change(_CHANGE_RULE_NAME, f"The server rejected {detail}.")


def _make_omission_correction(
    kind: CorrectionKind, path: tuple[str, ...], label: str, value: Any = None
) -> Correction:
    return Correction(kind, path, value, _make_rejection_change(f"the default {label}, so it is omitted"))


def _correct_fields(rejection: _Rejection, sent_request: SentRequest) -> Iterator[Correction]:
    """Yield a correction for each default field and header that `rejection` names."""
    field_names, context = rejection.field_names, sent_request.model.context
    for correction, wire_paths in _list_default_fields(sent_request):
        keys = {_normalize_key(key) for path in wire_paths for key in path}
        if keys & field_names and not any(re.search(_PROTECTED_FIELD_PATTERN, key) for key in keys):
            yield correction
    dialect = context.dialect
    if field_names & {"streamoptions", "includeusage"}:
        yield _make_omission_correction("dialect", ("stream_usage",), "stream_options", False)
    if dialect.cache_marker and (
        field_names & {"cachecontrol", "cachepoint", _normalize_key(dialect.cache_marker)}
        or (rejection.is_unsupported and "prompt caching" in rejection.text)
    ):
        yield _make_omission_correction("dialect", ("cache_marker",), f"cache marker {dialect.cache_marker}")
    if field_names & {"include", "encryptedcontent"} and rejection.is_unsupported and dialect.reasoning_model:
        yield _make_omission_correction(
            "dialect", ("reasoning_model",), "include of encrypted reasoning", False
        )
    if "strict" in field_names and dialect.loose_tools:
        yield _make_omission_correction("dialect", ("loose_tools",), "strict flag of tools", False)
    if "eagerinputstreaming" in field_names:
        yield _make_omission_correction("option", ("toolStreaming",), "eager_input_streaming", False)
    if "developer" in field_names and dialect.system_role == "developer":
        change = _make_rejection_change("the role developer, so the role system is sent")
        yield Correction("dialect", ("system_role",), "system", change)
    for header in get_default_headers(context.route):
        if _normalize_key(header) in field_names or (header.endswith("-beta") and "beta" in field_names):
            yield _make_omission_correction("header", (header,), f"value of the header {header}")


def _list_default_fields(sent_request: SentRequest) -> Iterator[tuple[Correction, set[tuple[str, ...]]]]:
    """Yield the correction that omits each default setting, with its key paths in the encoded body."""
    defaults, context = sent_request.model.profile.defaults, sent_request.model.context

    def encode_paths(settings: Settings) -> set[tuple[str, ...]]:
        call = WireCall(context.route.wire_id, context.dialect, (), (), (), None, settings)
        return set(_iter_key_paths(context.codec.encode_body(call)))

    all_paths = encode_paths(sent_request.settings)
    for name in ("temperature", "top_p", "top_k"):
        if getattr(defaults.standard_settings, name) is not None:
            omitted_setting: dict[str, Any] = {name: None}
            yield (
                _make_omission_correction("setting", (name,), name),
                all_paths - encode_paths(evolve(sent_request.settings, **omitted_setting)),
            )
    cache_key = {"promptCacheKey": ""} if defaults.supports_cache_key else {}
    default_paths = [
        *_iter_key_paths(
            cache_key | {**defaults.small_settings.options, **defaults.standard_settings.options}
        )
    ]
    for path in dict.fromkeys([*default_paths, *_iter_key_paths(defaults.small_settings.options)]):
        options = remove_option(sent_request.settings.options, path)
        wire_paths = all_paths - encode_paths(evolve(sent_request.settings, options=options))
        label = ".".join(min(wire_paths, default=path))
        yield _make_omission_correction("option", path, label), wire_paths


def _iter_key_paths(value: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    for key, item in value.items():
        if isinstance(item, Mapping) and item:
            yield from ((key, *path) for path in _iter_key_paths(item))
        else:
            yield (key,)


def _correct_output_method(rejection: _Rejection, sent_request: SentRequest) -> tuple[Correction, ...]:
    """Select the next method of structured output: native, a forced tool, an optional tool, the prompt."""
    field_names, text = rejection.field_names, rejection.text
    if sent_request.output_method == "native":
        if not (
            field_names & _OUTPUT_SCHEMA_KEYS
            or re.search(r"structured output|json (?:mode|schema)|mime type", text)
        ):
            return ()
        name = "native_output_with_tools" if sent_request.has_tools else "native_output"
        change = _make_rejection_change(
            "native structured output, so a tool or the prompt is used for output"
        )
        # A rejection of one specific schema does not apply to later requests.
        is_persistent = rejection.is_unsupported and not re.search(r"invalid schema|in context|keyword", text)
        return (Correction("dialect", (name,), False, change, is_persistent),)
    if (
        sent_request.output_method != "tool"
        or not rejection.is_unsupported
        or _has_streaming_field(rejection)
    ):
        return ()
    if (
        sent_request.is_output_forced
        and sent_request.model.forces_output_tool
        and re.search(r"tool[ _]?choice", text + " ".join(field_names))
    ):
        return (
            Correction(
                "forced-output", change=_make_rejection_change("a forced output tool, so tool_choice is auto")
            ),
        )
    if not sent_request.has_tools and re.search(
        r"\btools?\b|tool[_-]?(?:call|config|choice)|function[ _]call", text
    ):
        change = _make_rejection_change("the output tool, so the output schema is in the prompt")
        return (Correction("dialect", ("takes_tools",), False, change),)
    return ()


def _has_streaming_field(rejection: _Rejection) -> bool:
    return not rejection.field_names.isdisjoint({"stream", "streaming", "nonstream", "nonstreaming"})


def _correct_streaming(rejection: _Rejection, sent_request: SentRequest) -> tuple[Correction, ...]:
    # DashScope rejects a non-streaming request to a stream-only model as an "http call".
    is_http_call = not sent_request.stream and "not support http call" in rejection.text
    is_streaming_named = (
        is_http_call
        or rejection.field_names == {"stream"}
        or (
            _has_streaming_field(rejection)
            and (
                rejection.is_unsupported
                or re.search(r"must be|required|disabled|only supports?", rejection.text)
            )
        )
    )
    if (
        not is_streaming_named
        or "streamoptions" in rejection.field_names
        or sent_request.model.required_stream_mode is not None
    ):
        return ()
    rejected_form, replacement_form = (
        ("streaming", "non-streaming") if sent_request.stream else ("non-streaming", "streaming")
    )
    change = _make_rejection_change(f"a {rejected_form} request, so the {replacement_form} form is used")
    return (Correction("stream", (), not sent_request.stream, change),)


def _correct_output_limit(rejection: _Rejection, sent_request: SentRequest) -> Iterator[Correction]:
    """Rename the output limit's field, or lower or omit its default value."""
    text, context, output_limit = (
        rejection.text,
        sent_request.model.context,
        sent_request.settings.max_output_tokens,
    )
    if output_limit is None:
        return
    protocol = context.route.protocol
    numbers = [
        int(re.sub(r"[,_]", "", number))
        for number in re.findall(r"(?<![\w./-])(?:\d{1,3}(?:[,_]\d{3}){1,2}|\d{1,9})(?![\w-]|\.\d)", text)
    ]
    is_limit_named = bool(
        rejection.field_names & _OUTPUT_LIMIT_KEYS
        or re.search(r"max(?:imum)? (?:\w+ )?tokens|output tokens", text)
    )
    if is_limit_named and protocol == OPENAI_CHAT and output_limit not in numbers:
        field_name = context.dialect.output_limit_field
        alternative_field = "max_completion_tokens" if field_name == "max_tokens" else "max_tokens"
        # A server that ignores `max_completion_tokens` applies no limit, so the error must name that field.
        if alternative_field in text or (alternative_field == "max_tokens" and rejection.is_unsupported):
            change = _make_rejection_change(f"the field {field_name}, so {alternative_field} is sent")
            yield Correction("dialect", ("output_limit_field",), alternative_field, change)
    # The limit may count, with the prompt, against a context window or a per-minute quota.
    is_token_quota = bool(re.search(r"per minute|\btpm\b", text)) and max(numbers, default=0) > output_limit
    is_combined_limit = is_token_quota or bool(
        re.search(r"context|inputs?`? (?:length|token)|prompt|in the messages", text)
    )
    if not (is_limit_named or is_token_quota or (is_combined_limit and output_limit in numbers)):
        return
    is_limit_required = protocol == ANTHROPIC_MESSAGES
    if is_combined_limit:
        reduced_limit = _compute_remaining_tokens(numbers, output_limit) if is_limit_required else None
        if (is_limit_required and reduced_limit is None) or _is_prompt_over_limit(numbers, output_limit):
            return
    else:
        fallback_limit = _FALLBACK_OUTPUT_TOKENS if is_limit_required else None
        reduced_limit = max(
            (number for number in numbers if _MIN_OUTPUT_TOKENS <= number < output_limit),
            default=fallback_limit,
        )
    if reduced_limit is not None:
        # The thinking budget is added to the default afterwards.
        reduced_limit -= (
            get_thinking_budget(sent_request.settings.options, BUDGET_OPTION_BY_PROTOCOL.get(protocol, ""))
            or 0
        )
        if not _MIN_OUTPUT_TOKENS <= reduced_limit < output_limit:
            return
    change = _make_rejection_change(
        f"the default output limit of {output_limit} tokens, so {reduced_limit or 'none'} is sent"
    )
    yield Correction(
        "setting", ("max_output_tokens",), reduced_limit, change, is_token_quota or not is_combined_limit
    )


def _compute_remaining_tokens(numbers: list[int], output_limit: int) -> int | None:
    """Return the context window minus the prompt tokens, from an error such as `190000 + 32000 > 200000`."""
    other_counts = sorted(
        {number for number in numbers if number != output_limit and number - output_limit not in numbers}
    )
    return other_counts[-1] - other_counts[-2] if len(other_counts) > 1 else None


def _is_prompt_over_limit(numbers: list[int], output_limit: int) -> bool:
    """Return whether the requested total exceeds the stated maximum by `output_limit` or more.

    The maximum precedes the total in the errors that state both.
    """
    token_counts = [number for number in numbers if number >= _MIN_OUTPUT_TOKENS and number != output_limit]
    return len(token_counts) > 1 and token_counts[1] - output_limit >= token_counts[0]
