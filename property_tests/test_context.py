from hypothesis import given, strategies as st

import modelport as mp

TEXT_STRATEGY = st.text(max_size=60)


@st.composite
def draw_history(draw):
    """Draw system messages, then tool steps. A user message can separate a call from its result."""
    messages = [mp.SystemMessage(text) for text in draw(st.lists(TEXT_STRATEGY, max_size=2))]
    for _ in range(draw(st.integers(1, 4))):
        messages.append(mp.user(draw(TEXT_STRATEGY)))
        for call_count in draw(st.lists(st.integers(0, 2), max_size=4)):
            call_ids = [f"c{len(messages)}-{index}" for index in range(call_count)]
            messages.append(
                mp.assistant(draw(TEXT_STRATEGY), *[mp.ToolCall(call_id, "t", {}) for call_id in call_ids])
            )
            if call_ids and draw(st.integers(0, 4)) == 0:
                messages.append(mp.user("Hurry."))
            messages += [mp.tool_result(call_id, draw(TEXT_STRATEGY)) for call_id in call_ids]
    return messages


TOKEN_BUDGET_STRATEGY = st.integers(1, 1500)


def get_retained_indexes(history, token_budget):
    """Return the indexes in `history` of the retained messages, or `None` if they exceed `token_budget`."""
    index_by_id = {id(message): index for index, message in enumerate(history)}
    result = mp.trim_history(history, max_input_tokens=token_budget)
    return result.map(
        lambda retained_messages: [index_by_id[id(message)] for message in retained_messages]
    ).value_or(None)


@given(draw_history(), TOKEN_BUDGET_STRATEGY)
def test_trimmed_history_is_within_budget_ordered_and_valid(history, token_budget):
    if (retained_indexes := get_retained_indexes(history, token_budget)) is None:
        assert mp.estimate_tokens(history) > token_budget
        return
    retained_messages = [history[index] for index in retained_indexes]
    roles = [message.role for message in history]
    assert mp.estimate_tokens(retained_messages) <= token_budget
    assert retained_indexes == sorted(set(retained_indexes))
    last_user_index = len(roles) - 1 - roles[::-1].index("user")
    assert {*range(roles.count("system")), last_user_index, len(history) - 1} <= set(retained_indexes)
    assert retained_messages[roles.count("system")].role == "user"
    retained_call_ids = [
        call.id for message in retained_messages if message.role == "assistant" for call in message.tool_calls
    ]
    assert retained_call_ids == [message.call_id for message in retained_messages if message.role == "tool"]
    assert mp.unwrap(mp.trim_history(retained_messages, max_input_tokens=token_budget)) == tuple(
        retained_messages
    )


@given(draw_history(), TOKEN_BUDGET_STRATEGY, TOKEN_BUDGET_STRATEGY)
def test_trimmed_history_is_monotonic_in_token_budget(history, token_budget, extra_tokens):
    assert set(get_retained_indexes(history, token_budget) or ()) <= set(
        get_retained_indexes(history, token_budget + extra_tokens) or ()
    )


@given(draw_history())
def test_history_within_budget_is_unchanged(history):
    assert get_retained_indexes(history, mp.estimate_tokens(history)) == list(range(len(history)))


@given(st.text(), st.text())
def test_estimate_is_monotonic_in_text_length(text, suffix):
    assert mp.estimate_tokens(text) <= mp.estimate_tokens(text + suffix)


@given(
    st.sampled_from(
        [
            b"\x89PNG",
            b"GIF8",
            b"\xff\xd8\xff",
            b"RIFF\0\0\0\0WEBP",
            b"RIFF\0\0\0\0WAVEfmt ",
            b"/Type/ObjStm stream\n",
        ]
    ),
    st.binary(max_size=60),
    st.sampled_from(["image/png", "application/pdf", "audio/wav", "video/mp4", "text/plain", "font/ttf"]),
)
def test_corrupt_file_has_positive_token_estimate(file_header, file_body, media_type):
    empty_message_tokens = mp.estimate_tokens([mp.user()])
    assert mp.estimate_tokens([mp.user(mp.File(file_header + file_body, media_type))]) > empty_message_tokens
