"""The default model when no API key is set, with the real engine and real weights."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import attrs
import pytest

import modelport as mp
from modelport.adapters.plugins.fixed import FixedPlugins
from modelport.domain.providers.state import DEFAULT_LOCAL_MODEL
from tests.support.real_servers import CAPITAL_PROMPT, WEATHER_TOOL, Capital, get_text_deltas, make_request

pytestmark = [pytest.mark.usefixtures("local_engine"), pytest.mark.timeout(600)]
EXPECTED_TEXT = "The capital of France is Paris."
LONG_REQUEST = make_request("Count from 1 to 2000: 1, 2, 3,", max_output_tokens=8000)


def make_keyless_layer(config=None, **env):
    return attrs.evolve(mp.layers.isolated(config, env), plugins=FixedPlugins(local_model=True))


def run_python_subprocess(code, tmp_path, **env):
    """Run `code` in a subprocess with no API key and no config."""
    inherited_env = {
        name: value for name, value in os.environ.items() if name.startswith(("HF_HUB_", "SSL_"))
    }
    env = {**inherited_env, "HOME": str(tmp_path), "MODELPORT_DISABLE_MODELS_FETCH": "1", **env}
    script = f"import modelport as mp\nllm = mp.LLM()\n{code}"
    return subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)


@pytest.fixture
def model_path():
    from modelport.adapters.local.engine import locate_weights

    return locate_weights(DEFAULT_LOCAL_MODEL, {}, threading.Event())


def test_local_model_streams_without_key(call_model):
    events, result = call_model(make_keyless_layer(), make_request(CAPITAL_PROMPT))
    reply = mp.unwrap(result)
    assert (reply.text, reply.finish, reply.cost) == (EXPECTED_TEXT, "stop", 0)
    assert (reply.usage.input, reply.usage.output) == (37, 8)
    assert len(get_text_deltas(events)) > 3


def test_first_call_shows_progress_and_second_works_offline(tmp_path):
    code = f"print(mp.unwrap(llm.generate(mp.Request({CAPITAL_PROMPT!r}, temperature=0))).text)"
    first_run = run_python_subprocess(code, tmp_path, RUST_LOG="debug")
    assert (first_run.returncode, first_run.stdout) == (0, EXPECTED_TEXT + "\n"), first_run.stderr
    assert "model.safetensors: 100%" in first_run.stderr

    second_run = run_python_subprocess(code, tmp_path, HF_ENDPOINT="http://127.0.0.1:9")
    assert (second_run.returncode, second_run.stdout, second_run.stderr) == (0, EXPECTED_TEXT + "\n", "")


def test_offline_without_cache_returns_download_error(tmp_path):
    layer = make_keyless_layer(HF_ENDPOINT="http://127.0.0.1:9", HF_HUB_CACHE=str(tmp_path))
    with mp.LLM(layer) as llm:
        error = llm.generate(CAPITAL_PROMPT).failure()
    assert error.kind == "api_error"
    assert "could not be downloaded" in str(error)


def test_config_accepts_model_path(model_path):
    layer = make_keyless_layer({"provider": {"local": {"models": {"mine": {"id": str(model_path)}}}}})
    with mp.LLM(layer) as llm:
        reply = mp.unwrap(llm.generate(make_request(CAPITAL_PROMPT)))
    assert (str(reply.model.ref), reply.text) == ("local/mine", EXPECTED_TEXT)


def test_gguf_file_generates_text(llama_url):
    gguf_path = Path(__file__).parents[2] / ".servers" / "llama" / "smol.gguf"
    with mp.LLM(make_keyless_layer(), f"local/{gguf_path}") as llm:
        # Whether the quantized model continues after that sentence depends on the CPU.
        assert mp.unwrap(llm.generate(make_request(CAPITAL_PROMPT))).text.startswith(EXPECTED_TEXT)


def test_corrupt_weights_return_init_error(model_path, tmp_path):
    for json_path in model_path.glob("*.json"):
        (tmp_path / json_path.name).write_bytes(json_path.read_bytes())
    (tmp_path / "model.safetensors").write_bytes(b"not weights")
    with mp.LLM(make_keyless_layer(), f"local/{tmp_path}") as llm:
        error = llm.generate(CAPITAL_PROMPT).failure()
    assert error.kind == "init_error"
    assert f"{tmp_path} could not be loaded" in str(error)


def test_forced_tool_call_runs_and_result_is_sent():
    request = make_request("What is the weather in Paris?", tools=[WEATHER_TOOL], tool_choice="get_weather")
    with mp.LLM(make_keyless_layer()) as llm:
        reply = mp.unwrap(llm.generate(request))
        [tool_call] = reply.tool_calls
        history = [*request.messages, reply.message, mp.tool_result(tool_call.id, "Sunny.")]
        follow_up_reply = mp.unwrap(
            llm.generate(make_request(history, tools=[WEATHER_TOOL], max_output_tokens=2))
        )
    assert (tool_call.name, tool_call.input, reply.finish) == ("get_weather", {"city": "Paris"}, "tool-calls")
    assert follow_up_reply.usage.input > reply.usage.input + 20


def test_structured_output_is_typed():
    with mp.LLM(make_keyless_layer()) as llm:
        assert mp.unwrap(llm.generate(make_request(CAPITAL_PROMPT, output=Capital))).output == Capital(
            "Paris", "Europe"
        )


def test_oversized_prompt_returns_context_overflow(call_model):
    error = call_model(make_keyless_layer(), make_request("word " * 9000))[1].failure()
    assert error.kind == "context_overflow"
    assert "8192 tokens" in str(error)


def test_abort_stops_engine():
    with mp.LLM(make_keyless_layer()) as llm, llm.stream(LONG_REQUEST) as stream:
        first_delta = next(stream.text())
        stream.abort()
        error = stream.result().failure()
    assert (error.kind, error.partial.text[: len(first_delta)]) == ("aborted", first_delta)

    def measure_cpu_s_while_sleeping():
        start_cpu_s = time.process_time()
        time.sleep(0.5)
        return time.process_time() - start_cpu_s

    assert any(measure_cpu_s_while_sleeping() < 0.03 for _ in range(10))


def test_concurrent_calls_share_model():
    async def main():
        async with mp.AsyncLLM(make_keyless_layer()) as llm:
            return await asyncio.gather(*(llm.generate(make_request(CAPITAL_PROMPT)) for _ in range(3)))

    assert [mp.unwrap(result).text for result in asyncio.run(main())] == [EXPECTED_TEXT] * 3


def test_process_exits_cleanly_mid_stream(model_path, tmp_path):
    request = f"mp.Request('Count to 2000.', model='local/{model_path}')"
    code = f"stream = llm.stream({request})\nnext(stream.text())"
    process = run_python_subprocess(code, tmp_path)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


def test_forked_child_error_includes_spawn_hint(model_path, tmp_path):
    code = f"""
import os
request = mp.Request("Hi", model="local/{model_path}", max_output_tokens=1)
mp.unwrap(llm.generate(request))
if os.fork() == 0:
    print(llm.generate(request).failure(), flush=True)
    os._exit(0)
os.wait()
"""
    assert "Start worker processes with `spawn`" in run_python_subprocess(code, tmp_path).stdout
