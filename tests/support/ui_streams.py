"""Streams that exercise the browser encoders."""

import modelport as mp
from modelport.testing import Call, HttpError, ScriptedModel

SSE_INJECTION_TEXT = 'x\n\ndata: {"type": "finish"}\r\r\u2028<script>'


def get_weather(city: str) -> dict[str, int]:
    """Return the weather."""
    if city == "Atlantis":
        raise OSError("/srv/private is missing")
    return {"celsius": 21}


def open_tool_stream(client_class=mp.LLM):
    """Return a stream with reasoning, a tool result, a tool's exception and a restart in its second step."""
    calls = [Call("get_weather", {"city": city}) for city in ("Rome", "Atlantis")]
    model = ScriptedModel(
        [mp.Reasoning("Hmm."), "Checking.", *calls], ["Discarded", HttpError(529, "Busy")], SSE_INJECTION_TEXT
    )
    request = mp.Request("Hi", tools=[get_weather])
    return client_class(model.layer()).stream(request, max_steps=3, restart=True)


def open_failing_stream():
    return mp.LLM(ScriptedModel(["So far", HttpError(529, "Cluster 7 is down.")]).layer()).stream("Hi")


def open_approval_stream(messages="Hi", approvals=None):
    """Return a stream that pauses with a deferred call and a call of a client-side tool."""
    calls = [Call("get_weather", {"city": "Rome"}), Call("locate", {})]
    tools = [get_weather, mp.Tool("locate", "Locate the user.", {"type": "object"})]
    request = mp.Request(messages, tools=tools, permission={"get_weather": "ask"})
    llm = mp.LLM(ScriptedModel(calls).layer())
    return llm.stream(request, max_steps=3, approve=lambda call: mp.DEFER, approvals=approvals)
