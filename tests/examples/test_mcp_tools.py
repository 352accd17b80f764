"""Tests of the tool loop with a real MCP server in a subprocess."""

import asyncio
import subprocess
import sys

import modelport as mp
from examples import mcp_tools
from modelport.testing import Call, ScriptedModel


def test_mcp_tools_return_results_errors_and_images():
    model = ScriptedModel(
        [
            Call("math_divide", {"dividend": 1, "divisor": 4}),
            Call("math_divide", {"dividend": 1, "divisor": 0}),
            Call("count_words", {"text": 7}),
            Call("render_colour", {"red": 1, "green": 2, "blue": 3}),
        ],
        "Done.",
    )
    llm = mp.AsyncLLM(model.layer(), "anthropic/claude-sonnet-4-5")
    assert (
        asyncio.run(mcp_tools.run_tool_loop(llm, mcp_tools.DEMO_SERVER_COMMAND, "Go")).reply.text == "Done."
    )
    first_request, second_request = model.sent
    assert first_request.system == ("Use the tools. Do not guess.",)
    assert first_request.tool_names == ["count_words", "math_divide", "render_colour"]
    quotient_result, zero_divisor_result, invalid_type_result, image_result = second_request.messages[2:]
    assert (quotient_result.text, quotient_result.is_error) == ("0.25", False)
    assert zero_divisor_result.is_error and "The divisor must not be 0." in zero_divisor_result.text
    assert "RuntimeError" not in zero_divisor_result.text
    assert invalid_type_result.is_error and "do not fit the tool's schema" in invalid_type_result.text
    assert [(part.media_type, part.data[13:16]) for part in image_result.parts] == [("image/gif", b"\1\2\3")]


def test_demo_runs_without_api_key():
    command = [sys.executable, mcp_tools.__file__, "--demo", "Count these four words"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("Word count: 4\n", "")
