"""The UI streams, parsed by real clients: ai and @ag-ui/client (npm), and ag-ui-protocol (PyPI)."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from ag_ui.core import Event
from pydantic import TypeAdapter

from modelport.integrations import ag_ui, vercel_ui
from tests.support.ui_streams import (
    SSE_INJECTION_TEXT,
    open_approval_stream,
    open_failing_stream,
    open_tool_stream,
)


def run_node_client(npm_directory, protocol, *responses):
    process = subprocess.run(
        ["node", Path(__file__).with_name("read_ui_stream.cjs"), protocol],
        input=json.dumps(["".join(frames) for frames in responses]),
        env={**os.environ, "NODE_PATH": f"{npm_directory}/node_modules"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-2000:]
    return json.loads(process.stdout)


def test_vercel_client_parses_steps_tools_and_restart(npm_directory):
    client_state = run_node_client(npm_directory, "vercel", vercel_ui.encode_stream(open_tool_stream()))
    assert client_state["errors"] == []
    assert [
        (part["type"], part.get("text") or part.get("output") or part.get("errorText"))
        for part in client_state["parts"]
    ] == [
        ("step-start", None),
        ("reasoning", "Hmm."),
        ("text", "Checking."),
        ("tool-get_weather", {"celsius": 21}),
        ("tool-get_weather", "The tool failed."),
        ("step-start", None),
        ("text", SSE_INJECTION_TEXT),
    ]


def test_vercel_client_parses_error(npm_directory):
    client_state = run_node_client(npm_directory, "vercel", vercel_ui.encode_stream(open_failing_stream()))
    assert (client_state["parts"][-1]["text"], client_state["errors"]) == (
        "So far",
        ["The request failed (api_error)."],
    )


def test_vercel_client_parses_approval_and_resumed_run(npm_directory):
    paused_stream = open_approval_stream()
    frames = list(vercel_ui.encode_stream(paused_stream))
    parts = run_node_client(npm_directory, "vercel", frames)["parts"]
    assert [part["state"] for part in parts[1:]] == ["approval-requested", "input-available"]
    resumed_stream = open_approval_stream(paused_stream.messages, {parts[1]["approval"]["id"]: True})
    client_state = run_node_client(npm_directory, "vercel", frames, vercel_ui.encode_stream(resumed_stream))
    assert (client_state["parts"][1]["output"], client_state["errors"]) == ({"celsius": 21}, [])


def test_ag_ui_client_parses_steps_tools_and_restart(npm_directory):
    frames = ag_ui.encode_stream(open_tool_stream(), thread_id="t", run_id="r", messages=[])
    messages = run_node_client(npm_directory, "ag-ui", frames)
    assert [(message["role"], message["content"]) for message in messages] == [
        ("reasoning", "Hmm."),
        ("assistant", "Checking."),
        ("tool", '{"celsius":21}'),
        ("tool", "The tool failed."),
        ("assistant", SSE_INJECTION_TEXT),
    ]
    assert json.loads(messages[1]["toolCalls"][0]["function"]["arguments"]) == {"city": "Rome"}


@pytest.mark.parametrize(
    ("open_stream", "expected_outcome"),
    [(open_tool_stream, "success"), (open_approval_stream, "interrupt"), (open_failing_stream, "api_error")],
)
def test_ag_ui_protocol_validates_every_event(open_stream, expected_outcome):
    adapter = TypeAdapter(Event)
    frames = ag_ui.encode_stream(open_stream(), messages=[{"id": "u", "role": "user", "content": "Hi"}])
    events = [adapter.validate_json(frame.removeprefix("data: ")) for frame in frames]
    assert not any(event.model_extra for event in events)
    assert (getattr(events[-1], "code", None) or events[-1].outcome.type) == expected_outcome
