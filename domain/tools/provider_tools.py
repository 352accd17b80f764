"""Tools that the provider executes within a model call."""

import re
from collections.abc import Callable, Iterable
from typing import Any, Final

from attrs import field, frozen

from ..errors import InvalidRequest
from ..jsonvalue import JsonObject, freeze_object
from .tool import Tool

_EMPTY_OBJECT_SCHEMA: Final = freeze_object({"type": "object"})
_DOMAIN_PATTERN: Final = re.compile(r"[^\s/:,-][^\s/:,]*(?:/\S*)?")


@frozen
class ProviderTool(Tool):
    """A tool with a fixed declaration. Permission rules and `tool_switches` match its `name`."""

    schema: JsonObject = field(default=_EMPTY_OBJECT_SCHEMA, init=False, repr=False)
    execute: Callable[..., Any] | None = field(default=None, init=False, repr=False)
    subject: tuple[str, ...] = field(default=(), init=False, repr=False)
    timeout_s: float | None = field(default=None, init=False, repr=False)
    sequential: bool = field(default=False, init=False, repr=False)
    strict: bool = field(default=False, init=False, repr=False)


def _convert_domains(value: str | Iterable[str] | None) -> tuple[str, ...]:
    if value is None:
        return ()
    domains = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    for domain in domains:
        if not (isinstance(domain, str) and _DOMAIN_PATTERN.fullmatch(domain)):
            raise InvalidRequest(
                f"Each domain of WebSearch must be a host name without a scheme, such as 'python.org', "
                f"got {domain!r:.80}."
            )
    return domains


@frozen(kw_only=True)
class WebSearch(ProviderTool):
    """The provider's web search, for `tools=`. Its name is `web_search`. See `Reply.citations`.

    A setting that the provider does not support is dropped with a `Change`.

    Args:
        allowed_domains: The only domains to search, without a scheme. Default: no restriction.
        blocked_domains: The domains to exclude, without a scheme. Default: none.
        max_uses: The maximum number of searches per model call. Default: `None`, the provider's limit.

    Raises:
        InvalidRequest: If a value is invalid, or both domain lists are set.
    """

    name: str = field(default="web_search", init=False, repr=False)
    description: str = field(default="Searches the web. The provider executes it.", init=False, repr=False)
    allowed_domains: tuple[str, ...] = field(default=(), converter=_convert_domains)
    blocked_domains: tuple[str, ...] = field(default=(), converter=_convert_domains)
    max_uses: int | None = None

    def __attrs_post_init__(self) -> None:
        if self.allowed_domains and self.blocked_domains:
            raise InvalidRequest(
                "WebSearch accepts `allowed_domains` or `blocked_domains`, not both. Omit one."
            )
        if self.max_uses is not None and (type(self.max_uses) is not int or self.max_uses < 1):
            raise InvalidRequest(f"max_uses must be a positive integer or None, got {self.max_uses!r:.40}.")


@frozen(kw_only=True)
class WebSearchOptions(WebSearch):
    """A `WebSearch` with the `web_search_options` of Chat Completions, in the format of the Responses API."""

    user_location: JsonObject | None = None
    search_context_size: str | None = None


@frozen
class CodeExecution(ProviderTool):
    """The provider's code interpreter, for `tools=`. Its name is `code_execution`."""

    name: str = field(default="code_execution", init=False, repr=False)
    description: str = field(default="Runs code. The provider executes it.", init=False, repr=False)
