import gc

import pytest

import modelport as mp
from tests.support.calls import CALL_FUNCTIONS, ScriptedTransport, make_custom_layer
from tests.support.streams.openai_chat import encode_reply


def get_status() -> str:
    """Return a constant status."""
    return "idle"


def count_live_requests():
    return sum(isinstance(instance, mp.HttpRequest) for instance in gc.get_objects())


@pytest.mark.parametrize("call_model", CALL_FUNCTIONS)
def test_tool_loop_frees_request_bodies_without_gc(call_model):
    responses = [
        b"".join(encode_reply(calls=[(f"call_{index}", "get_status", ["{}"])])) for index in range(12)
    ]
    layer = make_custom_layer(transport=ScriptedTransport(*responses, b"".join(encode_reply(text=["Done."]))))
    gc.collect()
    gc.disable()
    try:
        initial_request_count = count_live_requests()
        _, result = call_model(layer, mp.Request("Go", tools=[get_status]), max_steps=20)
        retained_request_count = count_live_requests() - initial_request_count
    finally:
        gc.enable()
    assert mp.unwrap(result).text == "Done."
    assert retained_request_count <= 2
