"""Large requests are encoded in a worker thread, and a first call imports no optional module."""

import asyncio
import subprocess
import sys
import threading

import pytest

import modelport as mp
from modelport.domain.wire.encoder import LARGE_BODY_BYTES, RequestEncoder
from modelport.effects.providers import bedrock

CREDENTIAL_ENV = {
    "OPENAI_API_KEY": "sk-example",
    "AWS_ACCESS_KEY_ID": "AKIAEXAMPLE",
    "AWS_SECRET_ACCESS_KEY": "example",
    "AWS_REGION": "us-east-1",
}


def record_caller_threads(monkeypatch, owner, function_name):
    """Return a list that receives the thread of each call of `function_name` on `owner`."""
    caller_threads, original_function = [], getattr(owner, function_name)

    def record_call(*arguments, **keywords):
        caller_threads.append(threading.current_thread())
        return original_function(*arguments, **keywords)

    monkeypatch.setattr(owner, function_name, record_call)
    return caller_threads


@pytest.mark.parametrize("size_bytes", [100, LARGE_BODY_BYTES + 1])
@pytest.mark.parametrize(
    ("model", "owner", "function_name"),
    [
        ("openai/gpt-5", RequestEncoder, "encode_request"),
        ("amazon-bedrock/us.anthropic.claude-sonnet-4-6", bedrock, "sign_request"),
    ],
)
def test_only_large_bodies_are_processed_in_worker_thread(
    monkeypatch, model, owner, function_name, size_bytes
):
    caller_threads = record_caller_threads(monkeypatch, owner, function_name)
    document = mp.File(b"%PDF-" + bytes(size_bytes), "application/pdf")
    history = [mp.user("Read this.", document), mp.assistant("Done."), mp.user("Summarize it.")]

    async def prepare_two_requests():
        """Prepare `history` twice. In the second call, `document` is in the cached prefix."""
        async with mp.AsyncLLM(mp.layers.isolated(env=CREDENTIAL_ENV), model) as llm:
            return [mp.unwrap(await llm.prepare(mp.Request(history))) for _ in range(2)]

    first_request, second_request = asyncio.run(prepare_two_requests())
    assert first_request.body == second_request.body
    assert len(first_request.body) > size_bytes
    assert [thread is not threading.current_thread() for thread in caller_threads] == [
        size_bytes > LARGE_BODY_BYTES
    ] * 2


def test_first_call_does_not_import_optional_modules():
    program = """
import sys
import modelport as mp
config = {"provider": {"openai": {"options": {"apiKey": "sk-example"}}}}
message = '{"role":"user","parts":[{"type":"text","text":"Hi"}]}'
history_json = '{"kind":"modelport-history","format":1,"messages":[' + message + ']}'
history = mp.unwrap(mp.loads(history_json))
mp.unwrap(mp.LLM(mp.layers.isolated(config), "openai/gpt-5").prepare(mp.Request(history)))
print(*sys.modules)
"""
    module_names = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "modelport.domain.config.schema" in module_names
    assert not module_names & {"asyncio", "attr.validators", "cattrs", "httpx", "logging", "structlog"}
