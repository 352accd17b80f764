"""Rate limits, exhausted quotas and other transient or permanent failures."""

import re
from enum import Enum, auto
from typing import Final

from ..errors import APIError, ModelportError
from .error_body import ErrorBody, parse_error_body

# The HTTP status implied by the code of an error inside a stream.
_STATUS_BY_LABEL: Final = (
    (r"authenticat|unauthorized|api key|expired token|unrecognized client", 401),
    (r"permission|access denied|forbidden", 403),
    (r"not found", 404),
    (r"too large", 413),
    (r"rate limit|throttl|resource exhausted|too many requests", 429),
    (r"overloaded|unavailable|not ready", 503),
    (r"timeout|deadline", 504),
    (r"server error|internal|stream error", 500),
    (
        r"invalid|validation|bad request|precondition|unsupported|not supported|policy|filter|safety|image",
        400,
    ),
)
_TRANSIENT_ERROR_PATTERN: Final = (
    r"overloaded|(?:service|temporarily) unavailable|(?:at|over|no|insufficient) capacity|capacity exceeded"
    r"|server (?:is )?(?:too )?busy|(?:try (?:your request )?again|retry) (?:later|shortly)"
    r"|retry your request|try your request again"
    r"|upstream connect|connection (?:error|refused|reset|lost)|socket hang up|internal server error"
    r"|(?:request|response|connection|read|stream) timed? ?out|model is (?:currently |still )?loading|稍后"
)
# Local servers report these request or configuration errors with status 500.
_DETERMINISTIC_ERROR_PATTERN: Final = (
    r"jinja|template ?error|(?:chat|prompt) template|roles must alternate|raise_exception"
    r"|(?:system message|system role) (?:must|not supported)|does not support (?:tools|images|thinking)"
    r"|(?:image|audio) input is not supported|unsupported param|requires more system memory"
)
_CLIENT_ERROR_PATTERN: Final = (
    r"invalid|not supported|unsupported|does not (?:support|exist)|not found|not allowed|must (?:be|have)"
    r"|unauthorized|forbidden|content (?:policy|filter|management)|moderation|flagged|inappropriate|safety"
)


def infer_status(status: int, error_body: ErrorBody) -> int | None:
    """Return the HTTP status or, for an error inside a 200 response, the status that its body implies."""
    if status >= 300:
        return status
    if error_body.status is not None:
        return error_body.status
    labels = error_body.labels
    return next(
        (implied_status for pattern, implied_status in _STATUS_BY_LABEL if re.search(pattern, labels)), None
    )


def is_transient(status: int | None, error_body: ErrorBody) -> bool:
    """Return whether a retry may succeed at the inferred `status`. An unrecognized stream error may."""
    if status == 500 and re.search(_DETERMINISTIC_ERROR_PATTERN, error_body.normalized_text):
        return False
    if status is not None and (status >= 500 or status in (408, 409, 425, 429, 498)):
        return True
    if status in (401, 402, 403, 404, 413) or (status is not None and status < 400):
        return False
    if (
        re.search(_TRANSIENT_ERROR_PATTERN, f"{error_body.normalized_text} ; {error_body.labels}")
        or "model stream error" in error_body.labels
    ):
        return True
    return status is None and not re.search(_CLIENT_ERROR_PATTERN, error_body.normalized_text)


def is_transient_404(error_body: ErrorBody) -> bool:
    """Return whether a 404 from OpenAI is spurious. A permanent 404 names the missing resource."""
    missing_resource_pattern = (
        r"\bmodel\b|\bitem\b|\bid\b|previous response|\bfile\b|vector store|container|invalid url"
    )
    return not re.search(missing_resource_pattern, f"{error_body.normalized_text} ; {error_body.labels}")


MAX_ERROR_BYTES: Final = 1024 * 1024
_MIN_QUOTA_RESET_S: Final = 3600.0

# Alibaba sends OpenAI's billing error for its per-minute limit. Only the link's anchor differs.
_SHORT_WINDOW_PATTERN: Final = (
    r"(?:per|/|\ba|every|\b1)[ _-]?(?:min(?:ute)?|sec(?:ond)?)(?![a-z])|\b[io]?(?:tpm|rpm|rps|qps|qpm)\b"
    r"|#token-limit|throttling allocation|每分钟"
)
_LONG_WINDOW_PATTERN: Final = (
    r"(?:per|/|this|\d|five|seven)[ _-]?(?:hour|day|week|month)(?![a-z])|per 86400s|billing (?:cycle|period)"
    r"|\b(?:hourly|daily|weekly|monthly|today|tomorrow|tpd|rpd)\b|每[日天周月]|今日|小时"
)
_RATE_LIMIT_PATTERN: Final = (
    r"rate[ _-]?limit|too many (?:concurrent )?requests|throttl|resource[ _](?:has been )?exhausted"
    r"|concurren(?:cy|t)\b.{0,30}(?:limit|exceed)|rate increased|request rate|slow down|please wait before"
    r"|限流|频率|并发|速率"
)
_LIMIT_AND_REQUEST_SIZE_PATTERN: Final = r"limit:? (\d{1,12}),.{0,30}?requested:? ~?(\d{1,12})"
_BILLING_ERROR_PATTERN: Final = (
    r"insufficient[ _](?:\w+[ _])?(?:quota|balance|credit|fund)|(?:balance|credits?) (?:is |are )?"
    r"(?:too low|insufficient|exhausted|depleted|not enough)"
    r"|(?:more|out of|no|no remaining|enough|available) credits"
    r"|(?:spend(?:ing)?|billing|credit|hard) (?:limit|cap)|budget (?:has been |limit )?exceeded"
    r"|exceeded ?budget|payment required|arrearage|please recharge|billing (?:error|not active)"
    r"|usage not included|exceeded current quota|extra usage|余额|欠费|充值|额度"
    r"|(?:account|service|plan|subscription|package) (?:is|has)(?: been)? "
    r"(?:not active|suspended|paused|expired)"
)
_QUOTA_EXHAUSTED_PATTERN: Final = (
    r"usage[ _]?(?:limit|quota)|exceeded your current quota|(?:free|plan|subscription) (?:\w+ )?quota"
    r"|no quota|out of quota|quota (?:is |has been )?(?:exhausted|used up)|使用上限"
    r"|\bkey(?:'s)? (?:\w+ )?limit (?:\w+ ){0,2}(?:exceeded|reached)|free ?tier ?only"
    r"|free (?:tier|trial|allowance)\b[^.;]{0,40}(?:exhausted|used up|expired|ended)"
    r"|\bresets? (?:at|on) \d{4}-"
)
_LIMIT_TERM_PATTERN: Final = r"limit|quota|exceed|too many|exhaust|allowance|allocation|上限|限制"


class LimitKind(Enum):
    """The kind of limit that rejected a request."""

    RATE_LIMIT = auto()
    QUOTA_EXHAUSTED = auto()
    # A single request exceeds the per-minute limit, so a retry cannot succeed.
    REQUEST_TOO_LARGE = auto()


def detect_limit_kind(status: int | None, error_body: ErrorBody, delay_s: float | None) -> LimitKind | None:
    """Return the kind of limit that the error mentions, or `None`, which is possible even for a 429."""
    # Links and upgrade offers mention plans and billing for every kind of limit.
    text = re.sub(
        r"https?://[^\s#]+|need more tokens\?[^;]*",
        " ",
        f"{error_body.normalized_text} ; {error_body.labels}",
    )
    sizes_match = re.search(_LIMIT_AND_REQUEST_SIZE_PATTERN, text)
    has_short_window = re.search(_SHORT_WINDOW_PATTERN, text) and re.search(_LIMIT_TERM_PATTERN, text)
    has_rate_limit_text = bool(sizes_match or has_short_window or re.search(_RATE_LIMIT_PATTERN, text))
    if status == 402 and re.search(r"in[ _-]flight", text) and (delay_s or 0) < _MIN_QUOTA_RESET_S:
        # Concurrent requests have reserved the credit, and release it when they end.
        return LimitKind.RATE_LIMIT
    if status == 402 or _has_long_reset_period(
        text, delay_s, is_rate_limited=has_rate_limit_text or status == 429
    ):
        return LimitKind.QUOTA_EXHAUSTED
    if not has_short_window and (
        re.search(_BILLING_ERROR_PATTERN, text)
        or (delay_s is None and re.search(_QUOTA_EXHAUSTED_PATTERN, text))
    ):
        return LimitKind.QUOTA_EXHAUSTED
    if not has_rate_limit_text:
        return None
    is_too_large = (
        int(sizes_match[2]) > int(sizes_match[1])
        if sizes_match
        else status == 413 or "request too large" in text
    )
    return LimitKind.REQUEST_TOO_LARGE if is_too_large else LimitKind.RATE_LIMIT


def _has_long_reset_period(text: str, delay_s: float | None, *, is_rate_limited: bool) -> bool:
    if is_rate_limited and ((delay_s or 0) >= _MIN_QUOTA_RESET_S or re.search(r"\blimit: 0\b", text)):
        return True
    # The first window named is the exhausted one, but Gemini lists every exhausted quota.
    window_match = re.search(f"({_LONG_WINDOW_PATTERN})|{_SHORT_WINDOW_PATTERN}", text)
    is_long_window = bool(window_match and window_match[1]) or re.search(
        r"per day per|per model per day", text
    )
    return bool(
        is_long_window
        and (is_rate_limited or re.search(r"quota|usage|(?:ly|day|token) (?:\w+ )?limit", text))
    )


def is_rate_limit(error: ModelportError) -> bool:
    """Return whether `error` is a short-term rate limit on requests or tokens."""
    return _get_limit_kind(error) in (LimitKind.RATE_LIMIT, LimitKind.REQUEST_TOO_LARGE)


def is_spent_quota(error: ModelportError) -> bool:
    """Return whether `error` is an exhausted balance, or a quota that resets only in hours or days."""
    return _get_limit_kind(error) is LimitKind.QUOTA_EXHAUSTED


def _get_limit_kind(error: ModelportError) -> LimitKind | None:
    if not isinstance(error, APIError) or error.status is None:
        return None
    error_body = parse_error_body(error.body, error.headers)
    status = infer_status(error.status, error_body)
    return detect_limit_kind(status, error_body, error.retry_after_s) or (
        LimitKind.RATE_LIMIT if status == 429 else None
    )
