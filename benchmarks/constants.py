"""Constants shared by the server and every client: the protocols, their models, and the reply text."""

API_KEY = "benchmark-key-0123456789"
# For each protocol: a provider id in modelport's catalog, and a real model id of that provider.
MODEL_BY_PROTOCOL = {
    "openai-chat": ("openai", "gpt-4.1"),
    "openai-responses": ("openai", "gpt-5"),
    "anthropic-messages": ("anthropic", "claude-sonnet-4-6"),
    "gemini": ("google", "gemini-2.5-flash"),
    "bedrock-converse": ("amazon-bedrock", "us.anthropic.claude-sonnet-4-6"),
    "cohere-chat": ("cohere", "command-a-03-2025"),
}
ALL_PROTOCOLS = tuple(MODEL_BY_PROTOCOL)
# The two most used protocols. Every peer supports them, and the slowest workloads run only on them.
MAIN_PROTOCOLS = ("openai-chat", "anthropic-messages")
CONCURRENCY_MODES = ("sync", "async")
# The server counts these in a request, to check that each client sent the full history and every tool.
RESULT_MARKER = "RESULT#"
TOOL_MARKER = "TOOL#"
# The reply to this prompt has one delta, so that a client can warm up before a long reply.
WARMUP_PROMPT = "BRIEFLY#"


def build_deltas(delta_count):
    """Return `delta_count` text deltas of a reply."""
    return [f" w{index}" for index in range(delta_count)]


def build_script_url(server_url, protocol, script_name, **sizes):
    """Return the base URL under which the server responds with `script_name`. See `scripts.py`."""
    return (
        f"{server_url}/{protocol}/{script_name}/{'_'.join(f'{name}-{size}' for name, size in sizes.items())}"
    )


def build_modelport_config(protocol, base_url):
    """Return a modelport config with `base_url` as the base URL of the provider of `protocol`."""
    provider_id, model_id = MODEL_BY_PROTOCOL[protocol]
    protocol_override = {"protocol": protocol} if protocol == "openai-chat" else {}
    return {
        "model": f"{provider_id}/{model_id}",
        "provider": {provider_id: {"options": {"baseURL": base_url}, **protocol_override}},
    }
