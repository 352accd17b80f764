"""The `allowed_tools` form of `tool_choice` in a Chat Completions request."""

import pytest

import modelport as mp
from modelport.domain.chat_completions import parse_chat_request

READ_TOOL, WRITE_TOOL = ({"type": "function", "function": {"name": name}} for name in ("read", "write"))


def parse_request_with_allowed_tools(allowed_tools):
    return parse_chat_request(
        {
            "messages": [{"role": "user", "content": "Hi"}],
            "tools": [READ_TOOL, WRITE_TOOL],
            "tool_choice": {"allowed_tools": {"mode": "required", "tools": allowed_tools}},
        }
    )


def test_allowed_tools_filter_the_declared_tools():
    request = parse_request_with_allowed_tools([READ_TOOL])
    assert ([tool.name for tool in request.tools], request.tool_choice) == (["read"], "required")


def test_allowed_tool_that_is_not_an_object_is_rejected():
    with pytest.raises(
        mp.InvalidRequest, match=r"`tool_choice.allowed_tools.tools` must be .* got \['read'\]"
    ):
        parse_request_with_allowed_tools(["read"])
