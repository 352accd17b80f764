"""Completeness checks of a reply, for `run` and `batch`."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Final

from attrs import evolve, frozen

from ..domain.changes import Change
from ..domain.errors import InvalidRequest, ModelportError
from ..domain.messages import File, Message, UserMessage
from ..domain.reply import Reply
from ..domain.request import Request
from ..domain.wire.fields import UNSUPPORTED_FILE_RULE, describe_unsupported_file
from ..layers.blocking import LLM

_MESSAGES_BY_FINISH_REASON: Final = {
    "content-filter": "The provider's content filter stopped the reply.",
    "error": "The provider ended the reply with an error.",
    "length": "The reply was truncated at the model's output limit. Set --max-tokens, or request less text.",
}
_OUTPUT_LIMIT_OPTION_NAMES: Final = ("max_tokens", "max_completion_tokens", "max_output_tokens")


@frozen
class IncompleteReply(ModelportError):
    """The reply in `partial` is truncated, filtered or empty, or was generated without an attachment."""

    kind: ClassVar[str] = "incomplete_reply"


def get_output_limit(request: Request[Any]) -> int | None:
    """Return the output limit in tokens that the user set, directly or through `options`."""
    limits = (*map(request.options.get, _OUTPUT_LIMIT_OPTION_NAMES), request.max_output_tokens)
    return next((limit for limit in limits if isinstance(limit, int)), None)


def describe_incompleteness(finish: str, *, has_content: bool, has_user_limit: bool) -> str | None:
    """Return why a reply is incomplete, or `None`. Text that ends at the user's own limit is complete."""
    if finish == "length" and has_user_limit:
        return None if has_content else "The reply reached --max-tokens before any text. Increase the limit."
    return _MESSAGES_BY_FINISH_REASON.get(finish) or (None if has_content else "The model returned no text.")


def has_content(reply: Reply[Any]) -> bool:
    """Return whether `reply` has structured output, or text other than whitespace."""
    return reply.output is not None or bool(reply.text.strip())


def find_reply_error(
    reply: Reply[Any], output_limit: int | None, changes: Iterable[Change]
) -> IncompleteReply | None:
    """Return the error for an incomplete `reply`, or `None`.

    `output_limit` is the user's limit in tokens. `changes` are searched for files that were not sent.
    """
    # A limit above the model's maximum is clamped, so the user's limit is not the one that was reached.
    has_user_limit = output_limit is not None and not 0 < reply.model.limit.output < output_limit
    message = _describe_unsent_file(changes) or describe_incompleteness(
        reply.finish, has_content=has_content(reply), has_user_limit=has_user_limit
    )
    if message is None:
        return None
    return IncompleteReply(f"{reply.model.ref}: {message}", partial=reply, usage=reply.usage, cost=reply.cost)


def list_file_changes(llm: LLM, request: Request[Any], messages: Sequence[Message]) -> Sequence[Change]:
    """Return the changes that encoding the files in `messages` for `request` produces, without sending."""
    files = [
        part
        for message in messages
        if isinstance(message, UserMessage)
        for part in message.parts
        if isinstance(part, File)
    ]
    if not files:
        return ()
    # If preparation fails, the call itself reports the error or uses a fallback.
    prepared_request = llm.prepare(evolve(request, messages=[UserMessage(files)])).value_or(None)
    return prepared_request.changes if prepared_request else ()


def check_attachments(llm: LLM, request: Request[Any], messages: Sequence[Message]) -> None:
    """Raise `InvalidRequest`, before anything is billed, if the model cannot read a file in `messages`."""
    if message := _describe_unsent_file(list_file_changes(llm, request, messages)):
        raise InvalidRequest(message)


def _describe_unsent_file(changes: Iterable[Change]) -> str | None:
    for change in changes:
        if change.rule == UNSUPPORTED_FILE_RULE:
            cause = describe_unsupported_file(change)
            return f"{cause} Convert the file, or select a model from `modelport models --can TYPE`."
    return None
