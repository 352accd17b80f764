"""Detection of context window overflow errors.

Messages differ between servers, so the patterns match their components: a measure of the input, and a word
or two numbers that indicate an excess. Each gap in a pattern is bounded, so matching is linear.
"""

import re
from typing import Final

from .error_body import ErrorBody

_OVERFLOW_CODE_PATTERN: Final = (
    r"context (?:(?:length|window|size|limit) )?(?:exceed|overflow)|exceed\w* context"
    r"|content length exceed"
    r"|(?:prompt|input) (?:(?:length|tokens?|limit) )*(?:exceed|too long)"
)
_CONTEXT_WINDOW_PATTERN: Final = (
    r"context[ _-]?(?:length|window|size|limit|overflow)|\b(?:max(?:imum)?|model'?s?|available) context"
    r"|max(?:imum)?[ _](?:supported )?(?:model|seq(?:uence)?|prompt|input|message)[ _](?:len|tokens)"
    r"|model(?:'s)? max(?:imum)? length|\bn_ctx\b|上下文"
)
_INPUT_TERM_PATTERN: Final = (
    r"(?:\b|_)(?:prompts?|inputs?|messages?|conversation|history|context|sequence|query)(?:\b|_)"
    r"|\btotal (?:\w+ ){0,2}tokens|\b(?:request|payload) (?:body|size|payload|(?:is )?too|exceed|token)"
    r"|tokens (?:in|per) (?:the )?request|输入|提示|对话|消息"
)
_SIZE_TERM_PATTERN: Final = r"token|length|\blen\b|size|\blong|large|\bbig|bytes|characters|长|大小"
_LIMIT_EXCEEDED_PATTERN: Final = (
    r"exceed|too (?:long|large|big|many)|overflow|\bis full\b|(?:not|n't) fit|\d (?:\w+ )?>=? ?\d"
    r"|(?:longer|larger|greater|more|bigger) than(?! [01]\b| or equal)"
    r"|(?:over|above|beyond) the .{0,25}(?:limit|max)"
    r"|must (?:be|have) (?:<|less|fewer|at most)|reduce the|shorten|shorter|not enough|\bis (?:only|just) \d"
    r"|(?:limit|length|window) (?:was |has been )?reached|should be \[1,|maxlength: \d|max \d+ tokens"
    r"|超|过长|太长"
)
_GENERIC_OVERFLOW_PATTERN: Final = (
    r"too many (?:\w+ ){0,2}(?:tokens|bytes)|(?:exceed|reach)\w* .{0,20}token limit"
    r"|token limit (?:\w+ ){0,2}exceed"
    r"|(?:entity|payload|content) too large|max tokens of \d+ exceeded|reached (?:its|the) (?:\w+ )?context"
)
# vLLM uses the window minus the prompt as the output limit, and then rejects the negative value.
_DEFINITE_OVERFLOW_PATTERN: Final = (
    r"prompt is too long|maximum (?:context|prompt|input) length is \d|must be at least 1, got -\d"
    r"|(?:messages|input)'?: array too long|context shift(?:ing)? is disabled"
)
_OUTPUT_LIMIT_PATTERN: Final = (
    r"max[ _]?(?:new[ _]?|output[ _]?|completion[ _]?)?tokens|(?:output|completion) (?:tokens?|limit|length)"
    r"|maximum tokens you requested|n(?:um)?_predict|budget_tokens|thinking.?budget"
)
_INPUT_MEASURE_PATTERN: Final = (
    r"(?:prompt|inputs?|messages?)[`'\"]?[ _](?:\w+ )?"
    r"(?:token|length|len\b|size|is too|too|contains|has|exceed)"
    r"|(?:in|from|of) (?:the |your )?(?:text )?(?:messages|prompt|input|request more)|输入"
    r"|\b(?:prompt|input|messages)(?:, \w+)? (?:and|\+|plus|\()|tokens per request|max tokens of \d+ exceeded"
)
_REQUEST_PART_PATTERN: Final = (
    r"\b(?:images?|audio|video|pdf|files?|documents?|tools?|functions?|schema|grammar|stop|name|description|id"
    r"|url|uri|headers?|metadata|cache_control|enum)(?:\b|_)"
)
# One part of the request, such as an image or a tool, exceeds its own limit.
_OVERSIZED_PART_PATTERN: Final = (
    r"string too long|string should have|array too long|list should have|member must|at most \d+ image"
    r"|too (?:many|much) (?:\w+ )?(?:images|tools|functions|documents|files|states|properties|param|media)"
    rf"|{_REQUEST_PART_PATTERN}(?! and )[^,;]{{0,60}}?(?:exceed|too |must |(?:longer|larger) than)"
    r"|(?:file|image) size"
    r"|(?:number|maximum) of (?:\d+ )?(?:\w+ )?(?:images|tools|functions|pages|blocks|files)|\d images"
)
_SERVER_ERROR_PATTERN: Final = (
    r"out of memory|deadline|timed? ?out|took too long|stack|queue|unavailable|overloaded"
)
_COUNT_PATTERN: Final = r"(\d{1,12})"
_WINDOW_SIZE_PATTERNS: Final = (
    (
        r"(?:context (?:length|window|size|limit)|max_model_len|max_total_tokens)\D{0,16}"
        rf"{_COUNT_PATTERN}(?! \+|\d)"
    ),
    rf"{_COUNT_PATTERN}[ -](?:tokens?[ -])?(?:maximum )?context",
    (
        r"(?:supports?|accepts?|allows?) (?:only )?(?:up to|at most|a maximum of) "
        rf"{_COUNT_PATTERN} (?:input )?tokens"
    ),
    rf"(?:<=|\+ \d{{1,12}} >) {_COUNT_PATTERN}",
)
_INPUT_SIZE_PATTERNS: Final = (
    rf"(?:prompt|input|messages|conversation|request)\D{{0,30}}{_COUNT_PATTERN} (?:\w+ )?tokens",
    rf"{_COUNT_PATTERN} (?:input|prompt) tokens",
    rf"(?:prompt|input)[ _](?:length|tokens|token count)\W{{0,3}}(?:is |of )?{_COUNT_PATTERN}",
)
_OUTPUT_SIZE_PATTERNS: Final = (
    rf"{_COUNT_PATTERN} (?:(?:tokens )?(?:in|for) the (?:completion|output)|output tokens|`?max_new_tokens)",
    rf"\d \+ {_COUNT_PATTERN} >",
    rf"max_(?:new_|completion_|output_)?tokens['`]?(?: is too large:| of|=|:| \(| is)? ?{_COUNT_PATTERN}",
)


def is_context_overflow_error(status: int | None, error_body: ErrorBody) -> bool:
    """Return whether the error is a context overflow. Exclude rate limits first: they also count tokens."""
    normalized_text = re.sub(r"(?<=\d),(?=\d{3})", "", error_body.normalized_text)
    window_tokens = _find_token_count(_WINDOW_SIZE_PATTERNS, normalized_text)
    if 0 < window_tokens <= _find_token_count(_OUTPUT_SIZE_PATTERNS, normalized_text):
        # The output limit is at least the context window, so trimming the history cannot resolve the error.
        return False
    if re.search(_OVERFLOW_CODE_PATTERN, error_body.labels) or re.search(
        _DEFINITE_OVERFLOW_PATTERN, normalized_text
    ):
        return True
    if re.search(_OUTPUT_LIMIT_PATTERN, normalized_text) and not re.search(
        _INPUT_MEASURE_PATTERN, normalized_text
    ):
        return False
    if _matches_all_patterns(
        normalized_text, _CONTEXT_WINDOW_PATTERN, _LIMIT_EXCEEDED_PATTERN
    ) or 0 < window_tokens < _find_token_count(_INPUT_SIZE_PATTERNS, normalized_text):
        return True
    # A gateway may forward an overflow with any status, but these statuses require one of the matches above.
    if status in (401, 403, 404, 408, 414, 429, 431, 503, 504) or re.search(
        f"{_OVERSIZED_PART_PATTERN}|{_SERVER_ERROR_PATTERN}", normalized_text
    ):
        return False
    if (
        status == 413
        or re.search(r"(?:request|payload) too large", error_body.labels)
        or re.search(_GENERIC_OVERFLOW_PATTERN, normalized_text)
    ):
        return True
    return any(
        _matches_all_patterns(message, _INPUT_TERM_PATTERN, _SIZE_TERM_PATTERN, _LIMIT_EXCEEDED_PATTERN)
        for message in normalized_text.split(" ; ")
    )


def _matches_all_patterns(normalized_text: str, *patterns: str) -> bool:
    return all(re.search(pattern, normalized_text) for pattern in patterns)


def _find_token_count(patterns: tuple[str, ...], normalized_text: str) -> int:
    return next((int(match[1]) for pattern in patterns if (match := re.search(pattern, normalized_text))), 0)
