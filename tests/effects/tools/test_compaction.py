"""Tests that a run with `compaction=` does not exceed the context window."""

from itertools import count, pairwise

import pytest

import modelport as mp
from modelport.testing import Call, HttpError, ScriptedModel

CONTEXT_WINDOW_TOKENS = 32_000
OVERFLOW_ERROR = HttpError(
    400, "This model's maximum context length is 32000 tokens. Your request was longer."
)


def make_config(token_limits):
    prices = {"input": 1, "output": 1}
    models = {
        "main": {"limit": token_limits, "cost": prices},
        "small": {"limit": {"context": 8000}, "cost": prices},
    }
    provider = {"options": {"baseURL": "https://llm.example/v1"}, "models": models}
    return {"model": "p/main", "small_model": "p/small", "provider": {"p": provider}}


class PageReadingModel:
    """A model that calls `read_page` for `step_count` steps, and rejects oversized requests."""

    def __init__(self, step_count, summary="The pages so far were read."):
        self.step_numbers, self.step_count, self.summary = count(1), step_count, summary
        self.overflow_count, self.histories = 0, []
        self.model = ScriptedModel(then=self.build_turn)

    def build_turn(self, sent_request):
        token_count = sum(len(message.text) for message in sent_request.messages) // 4
        is_summary = sent_request.request.small
        if token_count > (8000 if sent_request.model == "p/small" else CONTEXT_WINDOW_TOKENS):
            self.overflow_count += 1
            return OVERFLOW_ERROR
        usage = mp.Usage(token_count, 10)
        if is_summary:
            return [self.summary if sent_request.model == "p/small" else "A fallback summary.", usage]
        self.histories.append(sent_request.request.messages)
        page_number = next(self.step_numbers)
        if page_number == self.step_count:
            return ["Done.", usage]
        return ["I will read the next page. " * 10, Call("read_page", {"number": page_number}), usage]

    def run_loop(self, token_limits, **options):
        request = mp.Request([mp.SystemMessage("Be exact."), mp.user("Read every page.")], tools=[read_page])
        with mp.LLM(self.model.layer(make_config(token_limits))) as llm:
            stream = llm.stream(request, self.step_count, compaction=mp.Compaction(**options))
            self.events = [event for event in stream if event.type == "compaction"]
            return mp.unwrap(stream.run())


def read_page(number: int) -> str:
    return "line of text " * (160_000 if number == 7 else 100) + f"End of page {number}."


def test_long_run_with_oversized_result_finishes_and_retains_complete_history():
    page_model = PageReadingModel(500)
    run = page_model.run_loop({"context": CONTEXT_WINDOW_TOKENS, "output": 4000})
    assert (run.reply.text, run.stopped, page_model.overflow_count, len(run.messages)) == (
        "Done.",
        None,
        0,
        1001,
    )
    assert len(run.messages[15].text) > 2_000_000
    assert run.context[:2] == run.messages[:2] and run.context[-2:] == run.messages[-2:]
    assert "The pages so far were read." in run.context[2].text
    assert page_model.histories[7][-1].text.endswith("End of page 7.")
    cache_breaks = [
        history
        for previous_history, history in pairwise(page_model.histories)
        if history[: len(previous_history)] != previous_history
    ]
    assert len(cache_breaks) < 20 and len(page_model.events) == len(cache_breaks) + 1


def test_summary_usage_and_cost_are_counted():
    page_model = PageReadingModel(150)
    run = page_model.run_loop({"context": CONTEXT_WINDOW_TOKENS, "output": 4000})
    summary_events = [event for event in page_model.events if event.summary]
    assert summary_events and all(
        event.cost > 0 and event.tokens_after < 0.45 * CONTEXT_WINDOW_TOKENS for event in summary_events
    )
    assert run.usage.output == 10 * len(page_model.model.sent)
    assert run.cost * 1_000_000 == run.usage.input + run.usage.output


def test_unknown_context_window_is_inferred_from_overflow_errors():
    page_model = PageReadingModel(300)
    assert page_model.run_loop({}).reply.text == "Done."
    assert 0 < page_model.overflow_count < 15


def test_run_model_summarizes_if_small_model_fails():
    run = PageReadingModel(150, summary=HttpError(404, "No such model.")).run_loop(
        {"context": CONTEXT_WINDOW_TOKENS, "output": 4000}
    )
    assert "A fallback summary." in run.context[2].text


def test_uncompactable_history_fails_with_context_overflow():
    model = ScriptedModel(then=OVERFLOW_ERROR)
    with mp.LLM(model.layer(make_config({"context": CONTEXT_WINDOW_TOKENS}))) as llm:
        error = llm.run("word " * 100_000, compaction=mp.Compaction()).failure()
    assert isinstance(error, mp.ContextOverflow)
    assert (len(model.sent), len(error.messages)) == (1, 1)


@pytest.mark.parametrize("fields", [{"target": 0.9}, {"threshold": "1"}, {"max_input_tokens": 0}])
def test_invalid_settings_are_rejected(fields):
    with pytest.raises(mp.InvalidRequest, match=next(iter(fields))):
        mp.Compaction(**fields)


LONG_HISTORY = [mp.user("Start."), *[mp.assistant("word " * 2000), mp.user("Next.")] * 60]


def build_turn_with_usage(sent_request):
    return ["A summary.", mp.Usage(sum(len(message.text) for message in sent_request.messages) // 4, 10)]


def run_with_compaction(build_turn, request, **options):
    model = ScriptedModel(then=build_turn)
    with mp.LLM(model.layer(make_config({"context": CONTEXT_WINDOW_TOKENS, "output": 4000}))) as llm:
        return model, llm.run(request, compaction=mp.Compaction(), **options)


def test_summary_requests_respect_max_cost():
    _, result = run_with_compaction(build_turn_with_usage, LONG_HISTORY, max_cost=0.01)
    assert "max_cost" in str(result.failure()) and result.failure().cost <= 0.01


def run_with_unpriced_small_model(compaction):
    config = make_config({"context": CONTEXT_WINDOW_TOKENS, "output": 4000})
    del config["provider"]["p"]["models"]["small"]["cost"]
    model = ScriptedModel(then=build_turn_with_usage)
    with mp.LLM(model.layer(config)) as llm:
        result = llm.run(LONG_HISTORY, compaction=compaction, max_cost=5)
    return [sent_request.model for sent_request in model.sent], result


def test_max_cost_skips_an_unpriced_default_summarizer():
    model_names, result = run_with_unpriced_small_model(mp.Compaction())
    assert set(model_names) == {"p/main"} and 0.1 < mp.unwrap(result).cost < 5


def test_max_cost_fails_after_one_request_to_an_unpriced_explicit_summarizer():
    model_names, result = run_with_unpriced_small_model(mp.Compaction(model="p/small"))
    assert model_names == ["p/small"] and "p/small has no cost" in str(result.failure())


def test_max_cost_estimates_an_interrupted_summary_attempt():
    summary_turns = iter([["A partial summary. " * 20, HttpError(503)]])
    main_turns = iter([[Call("read_page", {"number": 2}), mp.Usage(10, 10)], ["Done.", mp.Usage(10, 10)]])

    def build_turn(sent_request):
        is_summary = sent_request.request.small
        return next(summary_turns, ["A summary.", mp.Usage(10, 10)]) if is_summary else next(main_turns)

    request = mp.Request(LONG_HISTORY, tools=[read_page])
    _, result = run_with_compaction(build_turn, request, max_cost=5)
    assert (mp.unwrap(result).reply.text, mp.unwrap(result).cost) == ("Done.", None)


def test_max_cost_uses_the_compacted_size():
    turns = iter([[Call("read_page", {"number": 1}), mp.Usage(27_000, 10)], ["Done.", mp.Usage(5000, 10)]])
    request = mp.Request(LONG_HISTORY[:13], tools=[read_page])
    _, result = run_with_compaction(
        lambda sent_request: ["A summary.", mp.Usage(10, 10)] if sent_request.request.small else next(turns),
        request,
        max_cost=0.05,
    )
    assert (mp.unwrap(result).stopped, mp.unwrap(result).reply.text) == (None, "Done.")


def test_fallback_summarizes_without_the_primary_credential():
    step_numbers = count(1)

    def build_turn(sent_request):
        if sent_request.model.startswith("p/"):
            return HttpError(503)
        if sent_request.request.small or next(step_numbers) == 20:
            return "Done."
        return ["word " * 4000, Call("read_page", {"number": 1})]

    request = mp.Request(
        LONG_HISTORY, tools=[read_page], headers={"x-api-key": "secret"}, fallbacks=["q/other"], retries=0
    )
    model = ScriptedModel(then=build_turn)
    with mp.LLM(model.layer(make_config({"context": CONTEXT_WINDOW_TOKENS}))) as llm:
        run = mp.unwrap(llm.run(request, compaction=mp.Compaction(max_input_tokens=CONTEXT_WINDOW_TOKENS)))
    assert run.reply.text == "Done."
    assert not [
        sent_request
        for sent_request in model.sent
        if sent_request.model.startswith("q/") and "x-api-key" in sent_request.headers
    ]


def test_large_system_prompt_leaves_capacity_for_task_and_summary():
    def build_turn(sent_request):
        return (
            "A summary." if sent_request.request.small else ["word " * 250, Call("read_page", {"number": 1})]
        )

    model = ScriptedModel(then=build_turn)
    request = mp.Request("Read every page.", system="Be exact here. " * 3200, tools=[read_page])
    with mp.LLM(model.layer(make_config({"context": CONTEXT_WINDOW_TOKENS, "output": 4000}))) as llm:
        run = mp.unwrap(llm.run(request, 60, compaction=mp.Compaction()))
    assert run.context[0].text == "Read every page."
    assert min(entry.settings.max_output_tokens for entry in model.sent if entry.request.small) > 1000


RETENTION_OPTIONS = {"provider": {"zdr": True}}


@pytest.mark.parametrize(
    ("model_options", "agent_options", "request_options"),
    [
        ({}, {}, {**RETENTION_OPTIONS, "user": "a"}),
        ({}, {}, {"p": {**RETENTION_OPTIONS, "user": "a"}}),
        ({}, {}, {"openaiCompatible": RETENTION_OPTIONS}),
        ({}, RETENTION_OPTIONS, {"provider": {"sort": "price"}}),
        (RETENTION_OPTIONS, {}, {}),
    ],
)
def test_summary_request_retains_privacy_options(model_options, agent_options, request_options):
    config = make_config({"context": CONTEXT_WINDOW_TOKENS})
    config["provider"]["p"]["models"]["main"]["options"] = model_options
    model = ScriptedModel(then="Done.")
    request = mp.Request(LONG_HISTORY, agent=mp.Agent(options=agent_options), options=request_options)
    with mp.LLM(model.layer(config)) as llm:
        mp.unwrap(llm.run(request, compaction=mp.Compaction()))
    options = model.sent[0].settings.options
    assert (model.sent[0].model, options["provider"]["zdr"], "user" in options) == ("p/small", True, False)


def test_summary_request_marks_failed_calls_and_states_length_limit():
    failed_step = [mp.assistant(mp.ToolCall("a", "deploy")), mp.tool_result("a", "v2", is_error=True)]
    model = ScriptedModel(then="Done.")
    with mp.LLM(model.layer(make_config({"context": CONTEXT_WINDOW_TOKENS}))) as llm:
        mp.unwrap(llm.run([mp.user("Deploy."), *failed_step, *LONG_HISTORY], compaction=mp.Compaction()))
    summary_request = model.sent[0]
    assert "[tool error] v2" in summary_request.text
    assert summary_request.text.endswith(f"at most {summary_request.settings.max_output_tokens // 2} words.")
