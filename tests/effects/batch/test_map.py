import asyncio
import sqlite3
import threading
import time
from itertools import count

import attrs
import pytest
from returns.result import Failure, Success

import modelport as mp
from modelport.effects.batch import LOOKAHEAD_COUNT
from tests.support.batches import (
    MAP_FUNCTIONS,
    echo_prompt,
    get_prompt,
    get_text_or_error_kind,
    make_server_layer,
    map_async,
    map_sync,
)
from tests.support.server import STALL_STEP, Server, respond_with_body, respond_with_raw_bytes, wait_until
from tests.support.turns import encode_turn, make_scripted_layer

parametrize_map_functions = pytest.mark.parametrize("run_batch", MAP_FUNCTIONS)


def stall_on_prompts(*prompts):
    return lambda exchange: (
        respond_with_raw_bytes(STALL_STEP) if get_prompt(exchange) in prompts else echo_prompt
    )(exchange)


def delay_first_response(release_event):
    def handle_request(exchange):
        if get_prompt(exchange) == "0":
            release_event.wait(20)
        echo_prompt(exchange)

    return handle_request


@parametrize_map_functions
def test_results_preserve_input_order_and_reuse_connections(run_batch):
    prompts = [str(number) for number in range(100)]
    with Server(echo_prompt) as server:
        assert [
            get_text_or_error_kind(result)
            for result in run_batch(make_server_layer(server), prompts, concurrency=4)
        ] == prompts
    assert len(server.requests) == 100
    assert server.connection_count <= 4


@parametrize_map_functions
def test_active_call_count_equals_concurrency(run_batch):
    barrier, active_prompts, active_counts = threading.Barrier(5), set(), []

    def handle_request(exchange):
        active_prompts.add(get_prompt(exchange))
        active_counts.append(len(active_prompts))
        barrier.wait(10)
        active_prompts.remove(get_prompt(exchange))
        echo_prompt(exchange)

    with Server(handle_request) as server:
        assert all(
            map(mp.is_successful, run_batch(make_server_layer(server), map(str, range(20)), concurrency=5))
        )
    assert max(active_counts) == 5


@parametrize_map_functions
def test_invalid_item_fails_without_affecting_other_items(run_batch):
    input_error = mp.InvalidRequest("Line 3 is not JSON.")
    items = [
        *("a", mp.Request("b"), [mp.user("c")], mp.user("d"), Success("e")),
        *(
            input_error,
            Failure(input_error),
            Failure(ValueError("no row")),
            None,
            {"prompt": "x"},
            b"x",
            [],
            [3],
        ),
        *(mp.Request("x", model="no/such"), "refuse", "z"),
    ]
    reject_request = respond_with_body({"error": {"message": "No."}}, 400)
    with Server(
        lambda exchange: (reject_request if get_prompt(exchange) == "refuse" else echo_prompt)(exchange)
    ) as server:
        results = run_batch(make_server_layer(server), items)
    assert [get_text_or_error_kind(result) for result in results] == [
        *"abcde",
        *["invalid_request"] * 8,
        *("model_not_found", "api_error", "z"),
    ]
    assert results[5].failure() is results[6].failure() is input_error
    assert "no row" in str(results[7].failure())
    assert "got dict" in str(results[9].failure())


@parametrize_map_functions
def test_unexpected_exception_fails_only_its_item(run_batch):
    errors = iter([ZeroDivisionError("oops")])

    def get_base_prompt(model):
        for error in errors:
            raise error
        return ""

    layer = attrs.evolve(make_scripted_layer(encode_turn(text="ok"))[0], base_prompt=get_base_prompt)
    first_result, second_result = run_batch(layer, ["a", "b"], concurrency=1)
    assert isinstance(first_result.failure().__cause__, ZeroDivisionError)
    assert get_text_or_error_kind(second_result) == "ok"


@parametrize_map_functions
def test_structured_output_is_parsed_per_item(run_batch):
    @attrs.frozen
    class Label:
        name: str

    layer, _ = make_scripted_layer(
        encode_turn(text='{"name": "spam"}'), model_config={"structured_output": True}
    )
    results = run_batch(layer, [mp.Request("x", output=Label)] * 3)
    assert [result.unwrap().output for result in results] == [Label("spam")] * 3


@parametrize_map_functions
def test_as_completed_yields_indexes_without_waiting_for_slow_item(run_batch):
    release_event = threading.Event()
    with Server(delay_first_response(release_event)) as server:
        indexed_results = run_batch(
            make_server_layer(server),
            map(str, range(30)),
            lambda indexed_result: release_event.set() if indexed_result[0] == 29 else None,
            "map_as_completed",
            concurrency=2,
        )
    assert [(index, get_text_or_error_kind(result)) for index, result in indexed_results] == [
        (index, str(index)) for index in [*range(1, 30), 0]
    ]


@parametrize_map_functions
def test_lookahead_past_slow_item_is_bounded(run_batch):
    release_event, request_counts = threading.Event(), []
    with Server(delay_first_response(release_event)) as server:

        def release_when_buffer_is_full():
            wait_until(lambda: len(server.requests) > 2 * LOOKAHEAD_COUNT, 15)
            time.sleep(0.1)
            request_counts.append(len(server.requests))
            release_event.set()

        threading.Thread(target=release_when_buffer_is_full).start()
        results = run_batch(make_server_layer(server), map(str, range(200)), concurrency=2)
    assert request_counts == [2 * LOOKAHEAD_COUNT + 1]
    assert [get_text_or_error_kind(result) for result in results] == list(map(str, range(200)))


@parametrize_map_functions
@pytest.mark.parametrize("item", ["hello", mp.InvalidRequest("bad")])
def test_infinite_input_prefetch_is_bounded(run_batch, item):
    read_counter, result_counter = count(), count(1)
    infinite_items = (item for _ in read_counter)
    layer, _ = make_scripted_layer(encode_turn(text="ok"))
    run_batch(layer, infinite_items, lambda _: next(result_counter) == 20, "map_as_completed", concurrency=3)
    assert 20 <= next(read_counter) <= 20 + 2 * 3 + 1


def test_map_is_lazy_until_first_result():
    layer, transport = make_scripted_layer(encode_turn(text="ok"))
    items = iter("abc")
    mp.LLM(layer).map(items)
    assert (list(items), transport.requests) == (["a", "b", "c"], [])


@parametrize_map_functions
def test_empty_input_yields_no_results(run_batch):
    assert run_batch(make_scripted_layer()[0], []) == []


@parametrize_map_functions
def test_input_iterator_is_read_on_caller_thread(run_batch):
    database = sqlite3.connect(":memory:")
    rows = database.execute("select 'a' union select 'b'")
    with Server(echo_prompt) as server:
        assert [
            get_text_or_error_kind(result)
            for result in run_batch(make_server_layer(server), (row[0] for row in rows))
        ] == ["a", "b"]
    database.close()


@parametrize_map_functions
def test_input_exception_preserves_earlier_results(run_batch):
    def generate_rows():
        yield from "abc"
        raise OSError("disk")

    received_results = []
    with Server(echo_prompt) as server, pytest.raises(OSError, match="disk"):
        run_batch(make_server_layer(server), generate_rows(), received_results.append)
    assert [get_text_or_error_kind(result) for result in received_results] == ["a", "b", "c"]


@parametrize_map_functions
def test_early_exit_closes_open_calls(run_batch):
    with Server(stall_on_prompts("b", "c")) as server:
        results = run_batch(
            make_server_layer(server), iter("abc"), lambda _: wait_until(lambda: len(server.requests) == 3)
        )
        assert [get_text_or_error_kind(result) for result in results] == ["a"]
        assert wait_until(lambda: not server.open_connections)


def test_break_stops_batch_without_closing_client():
    with Server(stall_on_prompts("b")) as server, mp.LLM(make_server_layer(server)) as llm:
        for _ in llm.map(["a", "b"]):
            assert wait_until(lambda: len(server.requests) == 2)
            break
        stalled_socket = next(exchange.socket for exchange in server.requests if get_prompt(exchange) == "b")
        assert wait_until(lambda: stalled_socket not in server.open_connections)
        assert get_text_or_error_kind(llm.generate("again")) == "again"


@parametrize_map_functions
def test_abort_preserves_finished_results_and_stops_reading_input(run_batch):
    abort, items = mp.Abort(), iter("abcdefgh")
    with Server(stall_on_prompts("a", "d")) as server:
        threading.Thread(
            target=lambda: (wait_until(lambda: len(server.requests) == 4), abort.abort())
        ).start()
        results = run_batch(make_server_layer(server), items, concurrency=2, abort=abort)
    assert [get_text_or_error_kind(result) for result in results] == ["aborted", "b", "c", "aborted"]
    assert next(items) == "e"


def test_slow_input_does_not_delay_finished_results():
    event_log = []

    def generate_rows():
        for row in "abcdef":
            time.sleep(0.08)
            event_log.append(row)
            yield row

    map_sync(
        make_scripted_layer(encode_turn(text="ok"))[0], generate_rows(), lambda _: event_log.append("result")
    )
    assert event_log.index("result") < event_log.index("f")


def test_async_input_can_await_earlier_results():
    queue = asyncio.Queue()

    async def generate_rows():
        yield "x"
        while len(text := await queue.get()) < 4:
            yield text + "x"
        raise OSError("closed")

    received_results = []
    with Server(echo_prompt) as server, pytest.raises(OSError, match="closed"):
        map_async(
            make_server_layer(server),
            generate_rows(),
            lambda result: (
                received_results.append(get_text_or_error_kind(result)),
                queue.put_nowait(get_text_or_error_kind(result)),
            )[0],
        )
    assert received_results == ["x", "xx", "xxx", "xxxx"]


@pytest.mark.parametrize("stop_method", ["break", "abort", "cancel"])
def test_stop_interrupts_async_input_wait(stop_method):
    async def stop_batch_during_input_wait():
        abort, input_closed_event, first_result_event = mp.Abort(), asyncio.Event(), asyncio.Event()

        async def generate_rows():
            try:
                yield "a"
                await asyncio.Event().wait()
            finally:
                input_closed_event.set()

        async def read_results():
            async for _ in mp.AsyncLLM(make_scripted_layer(encode_turn(text="ok"))[0]).map(
                generate_rows(), abort=abort
            ):
                first_result_event.set()
                if stop_method == "break":
                    break

        task = asyncio.create_task(read_results())
        await first_result_event.wait()
        {"break": lambda: None, "abort": abort.abort, "cancel": task.cancel}[stop_method]()
        await asyncio.wait_for(input_closed_event.wait(), 5)
        await asyncio.wait([task])
        await asyncio.sleep(0.01)
        return task.cancelled(), len(asyncio.all_tasks())

    assert asyncio.run(stop_batch_during_input_wait()) == (stop_method == "cancel", 1)


@parametrize_map_functions
def test_progress_bar_reports_items_failures_and_cost_on_stderr(run_batch, capsys):
    layer, _ = make_scripted_layer(encode_turn(text="ok"))
    run_batch(layer, ["a", None, "c"])
    assert capsys.readouterr() == ("", "")
    run_batch(layer, ["a", None, "c"], progress=True)
    stdout, stderr = capsys.readouterr()
    assert (stdout, "3/3" in stderr, "1 failed, $0.0400" in stderr) == ("", True, True)
    run_batch(layer, iter("ab"), progress=2)
    assert "2/2" in capsys.readouterr().err


@parametrize_map_functions
@pytest.mark.parametrize(
    ("items", "concurrency", "expected_message"),
    [
        ("hello", 8, "got str"),
        (mp.Request("hello"), 8, "got Request"),
        ({"a": "b"}, 8, "got dict"),
        (["a"], 0, "concurrency must be an integer of 1 or more, got 0"),
        (["a"], 2.5, "concurrency must be an integer of 1 or more, got 2.5"),
    ],
)
def test_invalid_arguments_are_rejected_eagerly(run_batch, items, concurrency, expected_message):
    with pytest.raises(mp.InvalidRequest, match=expected_message):
        run_batch(make_scripted_layer()[0], items, concurrency=concurrency)


def test_sync_client_rejects_async_input_with_hint():
    async def generate_rows():
        yield "a"

    with pytest.raises(mp.InvalidRequest, match="Use AsyncLLM"):
        map_sync(make_scripted_layer()[0], generate_rows())


@pytest.mark.parametrize("progress", ["yes", -1, print])
def test_invalid_progress_is_rejected_before_request(progress):
    with pytest.raises(mp.InvalidRequest, match="progress must be"):
        mp.LLM(mp.layers.isolated()).map(["a"], progress=progress)


@pytest.mark.parametrize("client_class", [mp.LLM, mp.AsyncLLM])
@pytest.mark.parametrize("method_name", ["map", "stream"])
def test_invalid_abort_type_is_rejected_eagerly(client_class, method_name):
    with pytest.raises(mp.InvalidRequest, match=r"`abort` must be a modelport\.Abort, got bool"):
        getattr(client_class(mp.layers.isolated()), method_name)(["a"], abort=True)
