import pytest

import modelport as mp
from modelport.domain.context.trim import get_input_token_budget
from tests.support.calls import make_custom_layer
from tests.support.token_limits import make_model

LONG_TEXT = "word " * 1000
SYSTEM_MESSAGE = mp.SystemMessage("Be brief.")


def make_tool_step(call_id, result_text=LONG_TEXT):
    return [mp.assistant(mp.ToolCall(call_id, "read", {})), mp.tool_result(call_id, result_text)]


def make_turn(turn_id):
    return [mp.user(turn_id), *make_tool_step(turn_id), mp.assistant("Done.")]


def trim_to_expected_token_count(history, expected_messages, margin_tokens=100):
    return list(
        mp.unwrap(
            mp.trim_history(history, max_input_tokens=mp.estimate_tokens(expected_messages) + margin_tokens)
        )
    )


def test_history_at_exact_budget_is_unchanged():
    history = [SYSTEM_MESSAGE, mp.assistant("Welcome."), *make_turn("a"), mp.user("b")]
    assert trim_to_expected_token_count(history, history, margin_tokens=0) == history
    assert trim_to_expected_token_count(history, history, margin_tokens=-1) == [SYSTEM_MESSAGE, *history[2:]]


def test_oldest_turns_are_dropped_and_system_message_is_kept():
    expected_messages = [SYSTEM_MESSAGE, *make_turn("c"), mp.user("d")]
    assert (
        trim_to_expected_token_count(
            [SYSTEM_MESSAGE, *make_turn("a"), *make_turn("b"), *expected_messages[1:]], expected_messages
        )
        == expected_messages
    )


def test_kept_turns_are_contiguous():
    history = [mp.user("a"), mp.assistant("b"), *make_turn("c"), mp.user("d")]
    assert trim_to_expected_token_count(history, history[-1:]) == history[-1:]


def test_long_tool_loop_keeps_prompt_and_newest_steps():
    step_messages = [message for call_id in "abcde" for message in make_tool_step(call_id)]
    expected_messages = [SYSTEM_MESSAGE, mp.user("task"), *step_messages[-4:]]
    assert (
        trim_to_expected_token_count(
            [SYSTEM_MESSAGE, mp.user("old"), mp.assistant("ok"), mp.user("task"), *step_messages],
            expected_messages,
        )
        == expected_messages
    )


def test_user_message_between_call_and_result_is_kept_with_both():
    call_message, result_message = make_tool_step("b", "short")
    expected_messages = [
        mp.user("task"),
        call_message,
        mp.user("hurry"),
        result_message,
        *make_tool_step("d"),
    ]
    assert (
        trim_to_expected_token_count(
            [
                expected_messages[0],
                *make_tool_step("a"),
                *expected_messages[1:4],
                *make_tool_step("c"),
                *make_tool_step("d"),
            ],
            expected_messages,
        )
        == expected_messages
    )


def test_trimmed_history_is_prepared_without_changes():
    history = [
        SYSTEM_MESSAGE,
        *make_turn("a"),
        mp.user("task"),
        *make_tool_step("b"),
        *make_tool_step("c"),
        *make_tool_step("d"),
    ]
    request = mp.Request(mp.unwrap(mp.trim_history(history, max_input_tokens=3000)))
    assert len(request.messages) == 6
    assert mp.unwrap(mp.LLM(make_custom_layer("anthropic-messages")).prepare(request)).changes == ()


def test_budget_reserves_system_prompt_tools_and_output():
    history, model = (
        [*make_turn("a"), *make_turn("b"), *make_turn("c"), mp.user("d")],
        make_model(context=5000, output=2000),
    )

    def count_retained_turns(**fields):
        return len(mp.unwrap(mp.trim_history(mp.Request(history, **fields), model))) // 4

    assert count_retained_turns(max_output_tokens=100) == 3
    assert count_retained_turns() == 2
    assert count_retained_turns(system=LONG_TEXT) == 1
    assert count_retained_turns(tools=[mp.Tool("t", LONG_TEXT * 2, {})]) == 0


THINKING_VARIANTS = {"high": {"thinking": {"type": "enabled", "budgetTokens": 16_000}}}


@pytest.mark.parametrize(
    ("model", "variant", "expected_budget"),
    [
        (make_model(context=200_000, output=64_000), None, 168_000),
        (make_model(context=200_000, output=64_000, variants=THINKING_VARIANTS), "high", 152_000),
        (make_model(context=400_000, output=128_000, input=272_000), None, 272_000),
        (make_model(context=8192, output=8192), None, 4096),
        (make_model(context=32_000), None, 32_000 - 4096),
        (make_model(input=9000), None, 9000),
        (make_model(), None, None),
    ],
)
def test_input_budget_is_derived_from_model_limits(model, variant, expected_budget):
    assert get_input_token_budget(mp.Request("Hi", variant=variant), model) == expected_budget


@pytest.mark.parametrize("history", [[mp.user(LONG_TEXT)], [mp.user("task"), *make_tool_step("a")]])
def test_overflow_error_includes_required_and_available_tokens(history):
    error = mp.trim_history([*make_turn("old"), *history], max_input_tokens=500).failure()
    assert isinstance(error, mp.ContextOverflow)
    assert f"about {mp.estimate_tokens(history):,} tokens" in str(error)
    assert "budget is 500" in str(error)


@pytest.mark.parametrize(
    ("model", "max_input_tokens", "expected_text"),
    [
        (make_model(), None, "window of p/m is unknown"),
        (None, None, "Pass max_input_tokens"),
        ("openai/gpt-5", None, "llm.model"),
        (None, 0, "positive integer"),
    ],
)
def test_unknown_or_invalid_token_budget_error_includes_hint(model, max_input_tokens, expected_text):
    error = mp.trim_history("Hi", model, max_input_tokens=max_input_tokens).failure()
    assert (error.kind, expected_text in str(error)) == ("invalid_request", True)


def test_history_of_50000_steps_is_trimmed_to_budget():
    history = [mp.user("task"), *make_tool_step("a", "ok") * 50_000]
    trimmed_messages = mp.unwrap(mp.trim_history(history, max_input_tokens=1_000_000))
    assert trimmed_messages[0] is history[0]
    assert 999_900 < mp.estimate_tokens(trimmed_messages) <= 1_000_000


def test_consecutive_user_messages_are_one_turn():
    document, question = mp.user(LONG_TEXT), mp.user("Summarize it.")
    assert isinstance(
        mp.trim_history([document, question], max_input_tokens=500).failure(), mp.ContextOverflow
    )
    expected_messages = [mp.user("next")]
    assert trim_to_expected_token_count(
        [document, SYSTEM_MESSAGE, question, mp.assistant("ok"), *expected_messages], expected_messages
    ) == [
        SYSTEM_MESSAGE,
        *expected_messages,
    ]


def test_system_messages_of_dropped_turns_and_steps_are_kept_and_counted():
    instruction = mp.SystemMessage(LONG_TEXT)
    expected_messages = [instruction, mp.user("task"), SYSTEM_MESSAGE, *make_tool_step("c")]
    history = [
        *make_turn("a"),
        instruction,
        expected_messages[1],
        *make_tool_step("b"),
        SYSTEM_MESSAGE,
        *make_tool_step("c"),
    ]
    assert trim_to_expected_token_count(history, expected_messages, margin_tokens=0) == expected_messages
    assert not mp.is_successful(
        mp.trim_history(history, max_input_tokens=mp.estimate_tokens(expected_messages) - 1)
    )
