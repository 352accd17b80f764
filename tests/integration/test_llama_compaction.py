"""Compaction after llama.cpp's real context overflow."""

import pytest

import modelport as mp
from tests.support.real_servers import CAPITAL_PROMPT, make_layer, make_provider_config, make_request


@pytest.mark.timeout(400)
def test_run_compacts_history_after_server_context_overflow(llama_url):
    # `limit.context` exceeds the server's window, so only the server's rejection can trigger compaction.
    models = {"smol": {"limit": {"context": 100_000, "output": 64}}}
    layer = make_layer(chat=make_provider_config("openai-chat", f"{llama_url}/v1", models))
    history = []
    for index in range(45):
        history += [mp.user(f"Note {index}: " + "the river is long. " * 8), mp.assistant("I have noted it.")]
    request = make_request([*history, mp.user(CAPITAL_PROMPT)], model="chat/smol", max_output_tokens=16)
    with mp.LLM(layer) as llm:
        assert isinstance(llm.run(request).failure(), mp.ContextOverflow)
        run = mp.unwrap(llm.run(request, compaction=mp.Compaction()))
    assert run.reply.text and run.messages[:-1] == request.messages
    assert len(run.context) < 45 and run.context[-2].text == CAPITAL_PROMPT
