"""History trimming to the size of a context window."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Final

from returns.result import Failure, Result, Success

from ..errors import ContextOverflow, InvalidRequest, ModelportError
from ..jsonvalue import EMPTY_OBJECT, merge_objects
from ..messages import AssistantMessage, Message, SystemMessage, ToolResultMessage, UserMessage
from ..model import Model
from ..request import Request, RequestLike, as_request
from ..transforms.options import get_thinking_budget
from ..transforms.profile import MAX_DEFAULT_OUTPUT_TOKENS
from .estimate import TokenRates, estimate_fixed_tokens, estimate_message_tokens, get_token_rates

_DEFAULT_OUTPUT_TOKENS: Final = 4096


def get_input_token_budget(request: Request[Any], model: Model) -> int | None:
    """Return the context window minus the output tokens, capped at the input limit. `None` if unknown."""
    limit = model.limit
    if not limit.context:
        return limit.input or None
    return min(limit.context - _get_reserved_output_tokens(request, model), limit.input or limit.context)


def _get_reserved_output_tokens(request: Request[Any], model: Model) -> int:
    limit = model.limit
    variant = model.variants.get(request.variant or "", EMPTY_OBJECT)
    options = merge_objects(
        model.options, request.agent.options if request.agent else EMPTY_OBJECT, variant, request.options
    )
    output_tokens = request.max_output_tokens or options.get("maxOutputTokens")
    if not (isinstance(output_tokens, int) and output_tokens > 0):
        output_tokens = min(limit.output or _DEFAULT_OUTPUT_TOKENS, MAX_DEFAULT_OUTPUT_TOKENS)
        # A default above 75% of the context window is not sent.
        output_tokens = output_tokens if output_tokens * 4 <= limit.context * 3 else limit.context // 2
    thinking_tokens = max([get_thinking_budget(options, name) or 0 for name in options], default=0)
    return min(output_tokens + thinking_tokens, limit.output or limit.context)


def trim_history(
    request: RequestLike[Any], model: Model | None = None, *, max_input_tokens: int | None = None
) -> Result[tuple[Message, ...], ModelportError]:
    """Return `Success` with the messages within the context window of `model`, dropping the oldest turns.

    Pass a `Request` to reserve tokens for its system prompt, tools and output. System messages and the
    latest user messages are always kept. If the latest turn exceeds the budget, its oldest tool steps are
    dropped. `max_input_tokens` (default: none) sets a lower limit. The failure is `ContextOverflow` if the
    required messages exceed the budget, or `InvalidRequest` if an argument is invalid or no limit is known.
    """
    try:
        normalized_request, rates = as_request(request), get_token_rates(model)
        return Success(
            _trim_messages(
                normalized_request, rates, _resolve_token_budget(normalized_request, model, max_input_tokens)
            )
        )
    except ModelportError as error:
        return Failure(error.with_traceback(None))


def _resolve_token_budget(request: Request[Any], model: Model | None, max_input_tokens: int | None) -> int:
    if max_input_tokens is not None and not (type(max_input_tokens) is int and max_input_tokens > 0):
        raise InvalidRequest(f"max_input_tokens must be a positive integer, got {max_input_tokens!r}.")
    limits = [
        limit
        for limit in (max_input_tokens, get_input_token_budget(request, model) if model else None)
        if limit is not None
    ]
    if not limits:
        reason = f"The context window of {model.ref} is unknown" if model else "`model` is None"
        raise InvalidRequest(f"{reason}. Pass max_input_tokens, or a model whose config sets limit.context.")
    return min(limits)


def _trim_messages(request: Request[Any], rates: TokenRates, token_budget: int) -> tuple[Message, ...]:
    messages = request.messages
    # A system message still applies after the turn that contains it is dropped.
    system_indexes = {index for index, message in enumerate(messages) if isinstance(message, SystemMessage)}

    def count_tokens(block: range) -> int:
        return sum(
            [
                estimate_message_tokens(messages[index], rates)
                for index in block
                if index not in system_indexes
            ]
        )

    first_turn_index = next(
        (index for index, message in enumerate(messages) if not isinstance(message, SystemMessage)),
        len(messages),
    )
    turns, steps = _split_turns(messages, first_turn_index)
    # A user message can also occur inside a step, between a call and its result.
    user_steps = [step for step in steps if any(isinstance(messages[index], UserMessage) for index in step)]
    opening_steps = [step for step in steps[:1] if isinstance(messages[step.start], UserMessage)]
    kept_blocks = {*opening_steps, *user_steps[-1:], *steps[-1:]}
    required_tokens = estimate_fixed_tokens(request, rates) + sum(map(count_tokens, kept_blocks))
    required_tokens += sum([estimate_message_tokens(messages[index], rates) for index in system_indexes])
    if required_tokens > token_budget:
        raise ContextOverflow(
            f"The minimal form of this history requires about {required_tokens:,} tokens with its system "
            f"prompt and tools, and the budget is {max(token_budget, 0):,}. "
            "Shorten the latest user message or tool result, lower max_output_tokens, "
            "or use a model with a larger window.",
            messages=messages,
        )
    optional_blocks = [*turns, *[step for step in steps if step not in kept_blocks]]
    kept_blocks.update(_select_newest_blocks(optional_blocks, token_budget - required_tokens, count_tokens))
    return tuple([messages[index] for index in sorted(system_indexes.union(*kept_blocks))])


def _select_newest_blocks(
    blocks: list[range], token_budget: int, count_tokens: Callable[[range], int]
) -> list[range]:
    for block_count, block in enumerate(reversed(blocks)):
        token_budget -= count_tokens(block)
        if token_budget < 0:
            return blocks[len(blocks) - block_count :]
    return blocks


def _split_turns(messages: Sequence[Message], start_index: int) -> tuple[list[range], list[range]]:
    """Return the index ranges of earlier turns and of the last turn's steps, never splitting a tool step."""
    boundaries = {start_index, len(messages)}
    turn_starts = {start_index}
    has_following_result = False
    # The first message of the next turn, while only user and system messages precede it.
    next_turn_start = None
    for index in reversed(range(start_index, len(messages))):
        message = messages[index]
        if isinstance(message, ToolResultMessage):
            has_following_result, next_turn_start = True, None
        elif isinstance(message, AssistantMessage):
            has_following_result, next_turn_start = False, None
            # Adjacent assistant messages may be merged when they are encoded.
            if not isinstance(messages[index - 1], AssistantMessage):
                boundaries.add(index)
        elif isinstance(message, UserMessage) and not has_following_result:
            # Consecutive user messages are one turn, as with a document and the question about it.
            if next_turn_start is not None:
                turn_starts.remove(next_turn_start)
            turn_starts.add(next_turn_start := index)
    latest_turn_start = max(turn_starts)
    return _to_ranges(turn_starts), _to_ranges(
        {latest_turn_start, *[boundary for boundary in boundaries if boundary > latest_turn_start]}
    )


def _to_ranges(boundaries: set[int]) -> list[range]:
    return [range(start, end) for start, end in pairwise(sorted(boundaries))]
