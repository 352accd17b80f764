"""`stream.partial_output` and `mp.to_json`."""

import asyncio
import json
from dataclasses import dataclass
from decimal import Decimal
from itertools import batched

import pytest

import modelport as mp
from modelport.domain.partial_output import JsonPrefixParser, PartialOutputReader
from modelport.testing import HttpError, ScriptedModel


@dataclass
class City:
    name: str
    rivers: list[str]


def split_text(text, fragment_length):
    return ["".join(chunk) for chunk in batched(text, fragment_length, strict=False)]


@pytest.fixture(params=["sync", "async"])
def read_snapshots(request):
    def read_snapshots_sync(model, output, **options):
        return list(mp.LLM(model.layer()).stream(mp.Request("Hi", output=output), **options).partial_output())

    async def read_snapshots_async(model, output, **options):
        async with mp.AsyncLLM(model.layer()).stream(mp.Request("Hi", output=output), **options) as stream:
            return [value async for value in stream.partial_output()]

    return (
        read_snapshots_sync
        if request.param == "sync"
        else lambda *args, **kwargs: asyncio.run(read_snapshots_async(*args, **kwargs))
    )


def test_each_snapshot_is_independent_prefix_of_document(read_snapshots):
    model = ScriptedModel(['{"na', 'me": "Pa', 'ris", "rivers": ["Se', 'ine"', "]}"])
    assert read_snapshots(model, City) == [
        {},
        {"name": "Pa"},
        {"name": "Paris", "rivers": ["Se"]},
        {"name": "Paris", "rivers": ["Seine"]},
    ]


@pytest.mark.parametrize("fragments", [['{"value"', ": [1, 2", "3]}"], ["```json\n[1, 2", "3]\n```"]])
def test_wrapper_and_incomplete_numbers_are_omitted(read_snapshots, fragments):
    assert read_snapshots(ScriptedModel(fragments), list[int]) == [[1], [1, 23]]


def test_top_level_scalar_is_yielded_at_end_of_stream(read_snapshots):
    assert read_snapshots(ScriptedModel(["4", "2"]), int) == [42]


@pytest.mark.parametrize("first_turn", [['{"name": "X"}'], ['{"name": "X', HttpError(529, "Overloaded")]])
def test_correction_and_restart_begin_a_new_document(read_snapshots, first_turn):
    model = ScriptedModel(first_turn, ['{"name": "R', 'ome", "rivers": []}'])
    expected = [{"name": "X"}, {"name": "R"}, {"name": "Rome", "rivers": []}]
    assert read_snapshots(model, City, restart=True) == expected


@pytest.mark.parametrize("options", [{}, {"max_steps": 2}])
def test_request_without_output_is_rejected(read_snapshots, options):
    with pytest.raises(mp.InvalidRequest, match="requires a request with `output`"):
        read_snapshots(ScriptedModel("{}"), None, **options)


@pytest.mark.parametrize("fragment_length", [1, 2, 3, 7, 1000])
@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_parser_returns_original_document_at_any_fragment_length(fragment_length, ensure_ascii):
    document = {'k"\\': ["é😀\n\\u", -1.5e-7, True, None, {}, [], ""], "": {"a": [[0]]}}
    parser = JsonPrefixParser("{")
    for fragment in split_text(
        f"See {{this}}: {json.dumps(document, ensure_ascii=ensure_ascii)} {{", fragment_length
    ):
        parser.parse_fragment(fragment)
        assert "\ufffd" not in repr(parser.build_snapshot())
    assert parser.build_snapshot() == document


@pytest.mark.parametrize("value", [list(range(40_000)), "x" * 1_000_000], ids=["list", "string"])
def test_total_snapshot_size_is_linear(value):
    text, reader = json.dumps({"a": value}), PartialOutputReader()
    copied_item_count = sum(
        len(snapshot.get("a", ()))
        for fragment in split_text(text, 20)
        for snapshot in reader.read_event(mp.TextDelta("text-0", fragment), is_wrapped=False)
    )
    assert len(value) < copied_item_count < 300 * len(text)


def test_to_json_returns_builtin_json_types():
    finish_json = mp.to_json(mp.StepFinish(0, "stop", mp.Usage(input=3), cost=Decimal("0.25")))
    assert (finish_json["type"], finish_json["cost"], finish_json["usage"]["input"]) == (
        "step-finish",
        0.25,
        3,
    )
    result_json = mp.to_json(mp.ToolResult("1", "find", City("Rome", ["Tiber"])))
    assert result_json["result"] == {"name": "Rome", "rivers": ["Tiber"]}
    call_json = mp.to_json(mp.ToolCall("1", "find", {"a": [1]}, native={"signature": "opaque"}))
    assert type(call_json["input"]) is dict and "opaque" not in json.dumps(call_json)
    error_json = mp.to_json(mp.ToolError("1", "find", "Failed.", ValueError()))
    assert error_json == {"type": "tool-error", "id": "1", "name": "find", "message": "Failed."}


def test_to_json_rejects_non_event_value():
    with pytest.raises(mp.InvalidRequest, match="must be a stream event, got str"):
        mp.to_json("text")
