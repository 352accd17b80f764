import asyncio
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import attrs
import httpx
import pytest

import modelport as mp
from tests.support.batches import echo_prompt, get_text_or_error_kind, make_server_layer
from tests.support.calls import (
    ScriptedTransport,
    call_sync,
    encode_sse,
    make_custom_layer,
    make_stream_response,
)
from tests.support.server import Server
from tests.support.streams import openai_chat
from tests.support.turns import FINAL_TURN, encode_turn, make_scripted_layer


def copy_via_pickle(value):
    return pickle.loads(pickle.dumps(value))


def add_numbers(a: int, b: int) -> int:
    """Return the sum."""
    return a + b


@attrs.frozen
class Label:
    name: str


async def get_label_name(label: Label, /) -> str:
    return label.name


@pytest.mark.parametrize("make_layer", [mp.layers.live, mp.layers.isolated])
@pytest.mark.parametrize("client_class", [mp.LLM, mp.AsyncLLM])
def test_used_client_pickles_without_caches_and_generates_after_unpickling(
    make_layer, client_class, monkeypatch, tmp_path
):
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))

    def generate_text(llm, prompt):
        async def generate_reply_async():
            async with llm:
                return await llm.generate(prompt)

        return get_text_or_error_kind(
            llm.generate(prompt) if client_class is mp.LLM else asyncio.run(generate_reply_async())
        )

    with Server(echo_prompt) as server:
        provider = {"protocol": "openai-chat", "options": {"baseURL": server.url}, "models": {"m": {}}}
        llm = client_class(make_layer(config={"provider": {"mine": provider}}), "mine/m")
        assert generate_text(llm, "before") == "before"
        assert len(pickle.dumps(llm)) < 50_000
        assert generate_text(copy_via_pickle(llm), "after") == "after"


def test_requests_pickle_with_tools_and_files():
    message = mp.user("Hi", mp.File(b"\x89PNG", "image/png"))
    request = mp.Request(
        message,
        tools=[add_numbers, mp.Tool("t", "", {"type": "object", "required": ["a"]}, add_numbers)],
        output=Label,
        options={"a": {"b": [1]}},
        agent=mp.Agent("coder", permission={"bash": "ask"}),
    )
    assert copy_via_pickle(request) == request


def test_function_tool_pickles_and_runs():
    tool = copy_via_pickle(mp.tool(add_numbers, name="plus"))
    assert (tool.name, tool.execute(a=1, b=2)) == ("plus", 3)
    assert asyncio.run(copy_via_pickle(mp.tool(get_label_name)).execute(label={"name": "spam"})) == "spam"


def test_events_replies_and_runs_pickle():
    first_turn = b"".join(
        openai_chat.encode_reply(text=["a"], reasoning=["r"], calls=[("c", "add_numbers", ['{"a":1,"b":2}'])])
    )
    events, result = call_sync(
        make_scripted_layer(first_turn, FINAL_TURN)[0], mp.Request("Hi", tools=[add_numbers]), max_steps=3
    )
    assert len({event.type for event in events}) >= 12
    assert (copy_via_pickle(events), copy_via_pickle(result)) == (events, result)
    run = mp.unwrap(
        mp.LLM(make_scripted_layer(encode_turn(("t", {})))[0]).run(
            mp.Request("Hi", tools=[mp.Tool("t", "", {})])
        )
    )
    assert (copy_via_pickle(run), len(copy_via_pickle(run).pending)) == (run, 1)


def test_catalog_records_and_prepared_requests_pickle():
    llm = mp.LLM(mp.layers.isolated(env={"ANTHROPIC_API_KEY": "test-key"}), "anthropic/claude-sonnet-4-5")
    model, request = mp.unwrap(llm.default_model()), mp.unwrap(llm.prepare("Hi"))
    assert copy_via_pickle(model) == model
    masked_headers = {**request.headers, "x-api-key": "***"}
    assert copy_via_pickle(request) == attrs.evolve(request, headers=masked_headers, secrets=())
    providers = mp.unwrap(llm.providers())
    assert dict(copy_via_pickle(providers)["anthropic"].models) == dict(providers["anthropic"].models)


def iter_failure_cases():
    def make_rejecting_layer(status, error_message):
        return make_custom_layer(
            transport=ScriptedTransport(httpx.Response(status, json={"error": {"message": error_message}}))
        )

    truncated_response = make_stream_response(
        encode_sse({"choices": [{"delta": {"content": "so far"}}]}), httpx.ReadError("reset")
    )
    request_without_retries = mp.Request("Hi", retries=0)
    yield make_rejecting_layer(429, "Rate limit reached."), request_without_retries
    yield make_rejecting_layer(400, "prompt is too long: 9 tokens > 8 maximum"), request_without_retries
    yield make_custom_layer(transport=ScriptedTransport(truncated_response)), request_without_retries
    yield make_scripted_layer(FINAL_TURN)[0], mp.Request("Hi", output=Label)
    yield make_custom_layer(), mp.Request("Hi", model="custom/mm")
    yield make_custom_layer(), mp.Request([])
    yield mp.layers.isolated(), mp.Request("Hi", model="openai/gpt-5")
    yield mp.layers.isolated(config={"provider": 3}), request_without_retries


@pytest.mark.parametrize(("layer", "request_"), list(iter_failure_cases()))
def test_error_pickles_with_all_fields(layer, request_):
    error = mp.LLM(layer).generate(request_).failure()
    unpickled_error = copy_via_pickle(error)
    assert type(unpickled_error) is type(error)
    assert attrs.asdict(unpickled_error, recurse=False) == attrs.asdict(error, recurse=False)


def test_client_and_results_unpickle_in_new_interpreter():
    spawn_context = multiprocessing.get_context("spawn")
    with Server(echo_prompt) as server, ProcessPoolExecutor(1, spawn_context) as pool:
        results = pool.map(mp.LLM(make_server_layer(server)).generate, ["a", mp.Request([])])
        assert [get_text_or_error_kind(result) for result in results] == ["a", "invalid_request"]
