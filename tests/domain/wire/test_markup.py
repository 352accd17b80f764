"""Reasoning tags and tool call markup in reply text."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, strategies as st

from modelport.domain.jsonvalue import thaw
from modelport.domain.messages import Origin
from modelport.domain.wire.markup.draft import MarkupDraft

TOOL_SCHEMAS = {"find": {"properties": {"query": {"type": "string"}, "limit": {"type": "integer"}}}}
EXPECTED_ARGUMENTS = {"query": "42", "limit": 3}
ARGUMENTS_JSON = json.dumps(EXPECTED_ARGUMENTS)
QWEN_MARKUP = (
    "<function=find>\n<parameter=query>\n42\n</parameter>\n<parameter=limit>\n3\n</parameter>\n</function>"
)
MARKUP_BY_MODEL = {
    "hermes-4": f'<tool_call>\n{{"name": "find", "arguments": {ARGUMENTS_JSON}}}\n</tool_call>',
    "qwen3-coder": f"<tool_call>\n{QWEN_MARKUP}\n</tool_call>",
    "qwen3-coder-30b": f"{QWEN_MARKUP}\n</tool_call>",
    "glm-4.6": "<tool_call>find\n<arg_key>query</arg_key>\n<arg_value>42</arg_value>\n"
    "<arg_key>limit</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
    "kimi-k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0<|tool_call_argument_begin|>"
    f"{ARGUMENTS_JSON}<|tool_call_end|><|tool_calls_section_end|>",
    "deepseek-r1": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>find\n"
    f"```json\n{ARGUMENTS_JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek-v3.1": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>find<｜tool▁sep｜>{ARGUMENTS_JSON}"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek-v3.2": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="find">\n'
    '<｜DSML｜parameter name="query" string="true">42</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="limit" string="false">3</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "devstral": f"[TOOL_CALLS]find[ARGS]{ARGUMENTS_JSON}",
    "mistral-nemo": f'[TOOL_CALLS][{{"name": "find", "arguments": {ARGUMENTS_JSON}}}]',
}
MARKUP_TOKENS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "`",
    "```",
    "\n",
    " ",
    "a",
    "<",
    '"',
    "\\",
    "{",
]


def create_draft(model_name):
    return MarkupDraft(
        "seed",
        lambda call: call,
        None,
        False,
        model_name=model_name,
        schemas=TOOL_SCHEMAS,
        reads_reasoning=True,
    )


def decode_fragments(model_name, fragments):
    """Return the reasoning, the text and the arguments of each call."""
    draft = create_draft(model_name)
    for fragment in fragments:
        draft.running_text().add(fragment)
        draft.take_events()
    draft.complete()
    message = draft.to_message(Origin("custom", model_name, "openai-chat"))
    return message.reasoning, message.text, [thaw(call.input) for call in message.tool_calls]


@pytest.mark.parametrize("model_name", MARKUP_BY_MODEL)
def test_several_calls_are_parsed_with_typed_arguments(model_name):
    markup = MARKUP_BY_MODEL[model_name]
    actual = decode_fragments(model_name, f"Before.\n{markup}\n{markup}\nAfter.")
    assert actual == ("", "Before.\nAfter.", [EXPECTED_ARGUMENTS, EXPECTED_ARGUMENTS])


@pytest.mark.parametrize("model_name", MARKUP_BY_MODEL)
def test_fenced_undeclared_or_truncated_markup_is_decoded_as_text(model_name):
    markup = MARKUP_BY_MODEL[model_name]
    for text in (f"```\n{markup}\n```", markup.replace("find", "erase"), markup[: markup.rindex("3") + 1]):
        assert decode_fragments(model_name, text) == ("", text, [])


def test_closing_tag_inside_json_string_does_not_end_call():
    text = '<tool_call>{"name": "find", "arguments": {"query": "\\"</tool_call>"}}</tool_call>'
    assert decode_fragments("hermes", text) == ("", "", [{"query": '"</tool_call>'}])


@pytest.mark.parametrize(
    ("text", "expected_reasoning", "expected_text"),
    [
        ("\n<think>Plan.</think>\n\nHi.", "Plan.", "Hi."),
        ("[THINK]Plan.[/THINK]Hi.", "Plan.", "Hi."),
        ("<think>\n\n</think>\n\nHi.", "", "Hi."),
        ("<think>Is `</think>` a tag?</think>Yes.", "Is `</think>` a tag?", "Yes."),
        ("Plan.\n</think>\nHi.", "Plan.\n", "Hi."),
        (f"Maybe {QWEN_MARKUP}\nNo.</think>Hi.", f"Maybe {QWEN_MARKUP}No.", "Hi."),
    ],
)
def test_tagged_block_becomes_reasoning(text, expected_reasoning, expected_text):
    assert decode_fragments("qwen3", text) == (expected_reasoning, expected_text, [])


@pytest.mark.parametrize(
    "text",
    ["Use <think>this</think> form.", "End with `</think>`.", "The </think> tag.", "<think> is a tag."],
)
def test_quoted_tag_is_decoded_as_text(text):
    assert decode_fragments("qwen3", text) == ("", text, [])


@pytest.mark.parametrize("text", ["1 < 2", "<b>", "The <tool_call> tag", "```\n<tool_"])
def test_text_that_cannot_be_markup_is_not_buffered(text):
    draft = create_draft("qwen3")
    draft.running_text().add(text)
    assert "".join(event.text for event in draft.events if event.type == "text-delta") == text


@given(st.sampled_from(list(MARKUP_BY_MODEL)), st.data())
def test_reply_is_independent_of_chunk_boundaries(model_name, data):
    text = "".join(data.draw(st.lists(st.sampled_from([*MARKUP_TOKENS, MARKUP_BY_MODEL[model_name]]))))
    boundary_indexes = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    fragments = [text[start_index:end_index] for start_index, end_index in pairwise(boundary_indexes)]
    expected = decode_fragments(model_name, [text])
    assert decode_fragments(model_name, fragments) == decode_fragments(model_name, text) == expected


@given(st.sampled_from(list(MARKUP_BY_MODEL)), st.lists(st.text("<>[]/`\n thinkol_ca|é")))
def test_text_without_markup_is_unchanged(model_name, fragments):
    text = "".join(fragments)
    if "think>" not in text:
        assert decode_fragments(model_name, fragments) == ("", text, [])
