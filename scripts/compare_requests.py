# /// script
# requires-python = ">=3.15"
# dependencies = [
#     "modelport",
#     "litellm==1.116.0",
#     "pydantic-ai-slim[openai,anthropic,google,bedrock,groq,mistral]==2.85.0",
# ]
#
# [tool.uv.sources]
# modelport = { path = "..", editable = true }
# ///
"""Compare modelport's request bodies with those that pydantic-ai and LiteLLM build.

    uv run scripts/compare_requests.py [PROVIDER ...]

The other libraries send to a loopback server, which records the body and returns 400. A difference is a
field whose values differ, for one provider. The script prints those that request_differences.toml does not
resolve, and then exits with status 1. JSON Schemas, prompts and file contents are not compared.
"""

import asyncio
import base64
import json
import os
import sys
import threading
import tomllib
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import httpx
lazy import litellm
lazy import openai
lazy from pydantic_ai import Agent, BinaryContent, NativeOutput, StructuredDict, Tool

import modelport as mp

OFFLINE_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_DEFAULT_REGION": "us-east-1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "NO_GCE_CHECK": "true",
    "NO_PROXY": "127.0.0.1",
    "OTEL_SDK_DISABLED": "true",
}
API_KEY = "test-key"


class ProviderCase(NamedTuple):
    """A provider's models, LiteLLM's prefix, and pydantic-ai's `module.Class` of the model and provider."""

    models: tuple[str, ...]
    litellm_prefix: str
    pydantic_model_path: str = ""
    pydantic_provider_path: str = ""


CHAT_MODEL_CLASS_PATH = "openai.OpenAIChatModel"
RESPONSES_MODEL_CLASS_PATH = "openai.OpenAIResponsesModel"
PROVIDER_CASES = {
    "openai": ProviderCase(
        ("gpt-6.1-sol", "gpt-6-luna", "gpt-5.4-mini"),
        "openai/responses",
        RESPONSES_MODEL_CLASS_PATH,
        "openai.OpenAIProvider",
    ),
    "azure": ProviderCase(
        ("gpt-6-sol", "gpt-5.1"), "azure/responses", RESPONSES_MODEL_CLASS_PATH, "azure.AzureProvider"
    ),
    "anthropic": ProviderCase(
        ("claude-opus-5-5", "claude-haiku-5-5", "claude-sonnet-4-6"),
        "anthropic",
        "anthropic.AnthropicModel",
        "anthropic.AnthropicProvider",
    ),
    "google": ProviderCase(
        ("gemini-4-argon", "gemini-3.8-flash", "gemini-2.5-flash"),
        "gemini",
        "google.GoogleModel",
        "google.GoogleProvider",
    ),
    "amazon-bedrock": ProviderCase(
        (
            *("us.anthropic.claude-sonnet-5-5", "us.openai.gpt-6-sol", "us.xai.grok-4.7"),
            *("us.amazon.nova-2-lite-v1:0", "us.zai.glm-5.3", "deepseek.v3.2", "openai.gpt-oss-120b-1:0"),
        ),
        "bedrock/converse",
        "bedrock.BedrockConverseModel",
        "bedrock.BedrockProvider",
    ),
    "openrouter": ProviderCase(
        ("anthropic/claude-sonnet-5.5", "openai/gpt-6.1-terra"),
        "openrouter",
        "openrouter.OpenRouterModel",
        "openrouter.OpenRouterProvider",
    ),
    "groq": ProviderCase(
        ("openai/gpt-oss-120b", "qwen/qwen3.8-27b"), "groq", "groq.GroqModel", "groq.GroqProvider"
    ),
    "mistral": ProviderCase(
        ("mistral-large-4", "mistral-medium-latest"),
        "mistral",
        "mistral.MistralModel",
        "mistral.MistralProvider",
    ),
    # pydantic-ai calls xAI over gRPC.
    "xai": ProviderCase(("grok-4.7", "grok-4.3"), "xai/responses"),
    "deepseek": ProviderCase(
        ("deepseek-flash", "deepseek-v4-pro"), "deepseek", CHAT_MODEL_CLASS_PATH, "deepseek.DeepSeekProvider"
    ),
    "cerebras": ProviderCase(
        ("gpt-oss-120b", "qwen-3.8-27b"), "cerebras", "cerebras.CerebrasModel", "cerebras.CerebrasProvider"
    ),
    "togetherai": ProviderCase(
        ("zai-org/GLM-5.3", "moonshotai/Kimi-K3"),
        "together_ai",
        CHAT_MODEL_CLASS_PATH,
        "together.TogetherProvider",
    ),
    "alibaba": ProviderCase(
        ("qwen3.8-max", "qwen3.7-plus"), "dashscope", CHAT_MODEL_CLASS_PATH, "alibaba.AlibabaProvider"
    ),
    "moonshotai": ProviderCase(
        ("kimi-k3", "kimi-k2.6"), "moonshot", CHAT_MODEL_CLASS_PATH, "moonshotai.MoonshotAIProvider"
    ),
    "zai": ProviderCase(("glm-5.3", "glm-5.1"), "zai", "zai.ZaiModel", "zai.ZaiProvider"),
}
USER_PROMPT = "Name a city."
TOOL_NAME = "get_weather"
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
FILE_BY_SCENARIO = {"image": (b"\x89PNG\r\n\x1a\n", "image/png"), "pdf": (b"%PDF-1.7", "application/pdf")}
REASONING_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
TOOL_SCENARIOS = ("tools", "forced-tool")
OPAQUE_FIELDS = {
    "parameters",
    "parametersJsonSchema",
    "parameters_json_schema",
    "input_schema",
    "inputSchema",
}
OPAQUE_FIELDS |= {"schema", "responseJsonSchema", "response_json_schema", "description", "name", "filename"}
OPAQUE_FIELDS |= {"text", "content", "data", "bytes", "url", "image_url", "file_data", "document_url"}


class RecordingHandler(BaseHTTPRequestHandler):
    """Appends each request's body to `bodies`."""

    bodies: list[Any] = []  # noqa: RUF012

    def do_POST(self) -> None:
        """Record the body and return 400, which no library retries."""
        self.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(400)
        self.send_header("content-length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, format: str, *args: Any) -> None:
        """Disable request logging."""


def require_loopback(event: str, arguments: tuple[Any, ...]) -> None:
    """Raise `PermissionError` before any library resolves or connects to another host."""
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise PermissionError(f"Only 127.0.0.1 is allowed, got {host!r}.")


def build_modelport_body(llm: mp.LLM, model_name: str, scenario: str) -> Any:
    """Return the request body that modelport prepares for `model_name` and `scenario`."""
    request = mp.Request(
        [
            mp.user(
                USER_PROMPT, *([mp.File(*FILE_BY_SCENARIO[scenario])] if scenario in FILE_BY_SCENARIO else [])
            )
        ],
        model=model_name,
        tools=[mp.Tool(TOOL_NAME, "Get the weather.", CITY_SCHEMA)] if scenario in TOOL_SCENARIOS else [],
        tool_choice=TOOL_NAME if scenario == "forced-tool" else None,
        output=CITY_SCHEMA if scenario == "output" else None,
        variant=scenario if scenario in REASONING_LEVELS else None,
        stream=False,
    )
    return json.loads(mp.unwrap(llm.prepare(request)).body)


async def send_litellm_request(provider_case: ProviderCase, model: str, scenario: str, url: str) -> None:
    """Send LiteLLM's request to `url`."""
    content: Any = USER_PROMPT
    options: dict[str, Any] = {}
    if scenario in FILE_BY_SCENARIO:
        file_bytes, media_type = FILE_BY_SCENARIO[scenario]
        data_url = f"data:{media_type};base64,{base64.b64encode(file_bytes).decode()}"
        image = {"type": "image_url", "image_url": {"url": data_url}}
        document = {"type": "file", "file": {"file_data": data_url, "filename": "document.pdf"}}
        content = [{"type": "text", "text": USER_PROMPT}, image if scenario == "image" else document]
    if scenario in TOOL_SCENARIOS:
        function = {"name": TOOL_NAME, "description": "Get the weather.", "parameters": CITY_SCHEMA}
        options["tools"] = [{"type": "function", "function": function}]
    if scenario == "forced-tool":
        options["tool_choice"] = {"type": "function", "function": {"name": TOOL_NAME}}
    if scenario == "output":
        json_schema = {"name": "output", "schema": CITY_SCHEMA, "strict": True}
        options["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    if scenario in REASONING_LEVELS:
        options["reasoning_effort"] = scenario
    litellm.telemetry, litellm.suppress_debug_info = False, True
    await litellm.acompletion(
        model=f"{provider_case.litellm_prefix}/{model}",
        messages=[{"role": "user", "content": content}],
        api_base=url,
        api_key=API_KEY,
        max_retries=0,
        **json.loads(json.dumps(options)),
    )


def import_pydantic_class(package: str, path: str) -> Any:
    """Return the class at `path`, a `module.Class` under `pydantic_ai.<package>`."""
    module, name = path.split(".")
    return getattr(import_module(f"pydantic_ai.{package}.{module}"), name)


async def send_pydantic_ai_request(provider_case: ProviderCase, model: str, scenario: str, url: str) -> None:
    """Send pydantic-ai's request to `url`."""
    provider_class = import_pydantic_class("providers", provider_case.pydantic_provider_path)
    model_class = import_pydantic_class("models", provider_case.pydantic_model_path)
    if provider_case.pydantic_model_path.startswith("bedrock"):
        pydantic_provider = provider_class(
            aws_access_key_id=API_KEY, aws_secret_access_key=API_KEY, base_url=url, region_name="us-east-1"
        )
    elif provider_case.pydantic_model_path.startswith(("anthropic", "google", "groq", "mistral")):
        pydantic_provider = provider_class(api_key=API_KEY, base_url=url)
    else:
        pydantic_provider = provider_class(openai_client=openai.AsyncOpenAI(api_key=API_KEY, base_url=url))
    settings: Any = {"thinking": scenario != "none" and scenario} if scenario in REASONING_LEVELS else {}
    if scenario == "forced-tool":
        # An agent accepts a forced tool only from a callable.
        settings = lambda _context: {"tool_choice": [TOOL_NAME]}  # noqa: E731
    tool = Tool.from_schema(str, TOOL_NAME, "Get the weather.", CITY_SCHEMA)
    model_instance = model_class(model, provider=pydantic_provider)
    output: Any = StructuredDict(CITY_SCHEMA, name="output") if scenario == "output" else str
    if scenario == "output" and model_instance.profile.get("supports_json_schema_output"):
        output = NativeOutput(output)
    agent = Agent(model_instance, tools=[tool] if scenario in TOOL_SCENARIOS else [], output_type=output)
    files = (
        [BinaryContent(FILE_BY_SCENARIO[scenario][0], media_type=FILE_BY_SCENARIO[scenario][1])]
        if scenario in FILE_BY_SCENARIO
        else []
    )
    await agent.run([USER_PROMPT, *files] if files else USER_PROMPT, model_settings=settings)


def iter_fields(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield the path and value of each scalar. Paths omit list indexes and use snake case."""
    field_name = path.rpartition(".")[2]
    if isinstance(value, list):
        for item in value:
            yield from iter_fields(item, path)
    elif isinstance(value, dict):
        if not value:
            yield path, "{}"
        for key, item in value.items():
            snake_key = "".join(f"_{char.lower()}" if char.isupper() else char for char in key)
            item_path = f"{path}.{snake_key}".lstrip(".")
            is_schema = key in OPAQUE_FIELDS and "properties" in json.dumps(item)
            yield from iter_fields("..." if is_schema else item, item_path)
    elif field_name in ("text", "content", "input") or (
        field_name == "type" and value in ("text", "input_text", "message")
    ):
        return  # A string and a list of one text part are equivalent.
    elif value is not None and path not in ("model", "stream"):
        yield path, "..." if field_name in OPAQUE_FIELDS or value == "..." else json.dumps(value)


def collect_fields(body: Any) -> dict[str, str]:
    """Return the values at each path of `body`."""
    fields = defaultdict(set)
    for path, value in iter_fields(body):
        fields[path].add(value)
    return {path: "|".join(sorted(values)) for path, values in fields.items()}


async def find_differences(provider_ids: list[str], url: str) -> dict[tuple[str, str], list[str]]:
    """Return the examples of each difference, by provider id and field path."""
    config = {
        "provider": {
            name: {"options": {"apiKey": API_KEY, "resourceName": "demo"}} for name in PROVIDER_CASES
        }
    }
    transport = httpx.MockTransport(lambda _request: httpx.Response(400))
    differences = defaultdict(list)
    request_counts = Counter[str]()
    with mp.LLM(mp.layers.isolated(config, transport=transport)) as llm:
        for provider_id in provider_ids:
            provider_case = PROVIDER_CASES[provider_id]
            senders = {"litellm": send_litellm_request}
            if provider_case.pydantic_model_path:
                senders["pydantic-ai"] = send_pydantic_ai_request
            for name in provider_case.models:
                model = mp.unwrap(llm.model(f"{provider_id}/{name}"))
                file_scenarios = [kind for kind in FILE_BY_SCENARIO if kind in model.capabilities.input]
                reasoning_levels = [level for level in REASONING_LEVELS if level in model.variants]
                for scenario in ("text", *TOOL_SCENARIOS, "output", *file_scenarios, *reasoning_levels):
                    modelport_fields = collect_fields(
                        build_modelport_body(llm, f"{provider_id}/{name}", scenario)
                    )
                    for library, send_request in senders.items():
                        RecordingHandler.bodies.clear()
                        (error,) = await asyncio.gather(
                            send_request(provider_case, name, scenario, url), return_exceptions=True
                        )
                        label = f"{name} {scenario} {library}"
                        if not RecordingHandler.bodies:
                            is_unsupported = "support" in repr(error).lower() or "Invalid `" in repr(error)
                            kind = "(not sent)" if is_unsupported else "(error)"
                            differences[provider_id, kind].append(f"{label}: {error!r:.200}")
                            continue
                        request_counts[library] += 1
                        peer_fields = collect_fields(RecordingHandler.bodies[0])
                        for path in modelport_fields.keys() | peer_fields.keys():
                            modelport_value, peer_value = modelport_fields.get(path), peer_fields.get(path)
                            if modelport_value != peer_value:
                                example = f"{label}: modelport={modelport_value} peer={peer_value}"
                                differences[provider_id, path].append(example)
    print(f"Requests compared: {dict(request_counts)}")
    return differences


def find_resolution_status(resolutions: list[dict[str, Any]], provider_id: str, path: str) -> str:
    """Return the `status` of the first resolution that matches `provider_id` and `path`."""
    for resolution in resolutions:
        if provider_id in resolution.get("providers", PROVIDER_CASES) and any(
            fnmatchcase(path, pattern) for pattern in resolution["fields"]
        ):
            return str(resolution["status"])
    return "unresolved"


def main() -> int:
    """Print the unresolved differences and the count of each status."""
    os.environ.update(OFFLINE_ENVIRONMENT)
    sys.addaudithook(require_loopback)
    warnings.simplefilter("ignore")
    server = ThreadingHTTPServer(("127.0.0.1", 0), RecordingHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    differences = asyncio.run(find_differences(sys.argv[1:] or list(PROVIDER_CASES), url))
    resolutions = tomllib.loads(Path(__file__).with_name("request_differences.toml").read_text())[
        "resolution"
    ]
    statuses = {key: find_resolution_status(resolutions, *key) for key in sorted(differences)}
    for key, status in statuses.items():
        if status == "unresolved":
            print(*key)
            print(*(f"    {example}" for example in differences[key]), sep="\n")
    print(f"Differences: {len(statuses)}, {dict(Counter(statuses.values()))}")
    return int("unresolved" in statuses.values())


if __name__ == "__main__":
    sys.exit(main())
