"""The benchmarked libraries, and the protocols that each supports."""

from typing import NamedTuple

from ..constants import ALL_PROTOCOLS, CONCURRENCY_MODES, MAIN_PROTOCOLS

MODELPORT_ENTRY_NAME = "modelport"
BASELINE_ENTRY_NAME = "floor"
VENDOR_SDK_NAMES = ("openai", "anthropic", "google-genai", "boto3", "cohere")
FRAMEWORK_NAMES = ("litellm", "pydantic-ai", "any-llm")


class LibraryEntry(NamedTuple):
    """`class_path` is a class under `libraries/`. With no `packages`, it runs in modelport's environment."""

    class_path: str
    packages: tuple[str, ...] = ()
    protocols: tuple[str, ...] = ALL_PROTOCOLS
    modes: tuple[str, ...] = CONCURRENCY_MODES


_OPENAI_PROTOCOLS = ("openai-chat", "openai-responses")
LIBRARY_ENTRIES = {
    MODELPORT_ENTRY_NAME: LibraryEntry("modelport_library.ModelportAdapter"),
    BASELINE_ENTRY_NAME: LibraryEntry("curl_baseline.CurlBaselineAdapter"),
    "lm15": LibraryEntry(
        "lm15_library.Lm15Adapter", ("lm15==1.5.0",), (*_OPENAI_PROTOCOLS, "anthropic-messages", "gemini")
    ),
    "aimux": LibraryEntry(
        "aimux_library.AimuxAdapter", ("arcships-aimux==0.5.0",), MAIN_PROTOCOLS, ("sync",)
    ),
    "openai": LibraryEntry("openai_sdk.OpenAIAdapter", ("openai==3.79.0",), _OPENAI_PROTOCOLS),
    "openai-aiohttp": LibraryEntry(
        "openai_sdk.AiohttpOpenAIAdapter",
        ("openai[aiohttp]==3.79.0", "aiohttp==3.14.5"),
        _OPENAI_PROTOCOLS,
        ("async",),
    ),
    "anthropic": LibraryEntry(
        "anthropic_sdk.AnthropicAdapter", ("anthropic==2.25.0",), ("anthropic-messages",)
    ),
    "google-genai": LibraryEntry("google_sdk.GoogleAdapter", ("google-genai==3.12.0",), ("gemini",)),
    "boto3": LibraryEntry("boto3_sdk.Boto3Adapter", ("boto3==1.45.14",), ("bedrock-converse",), ("sync",)),
    "cohere": LibraryEntry("cohere_sdk.CohereAdapter", ("cohere==7.5.0",), ("cohere-chat",)),
    # LiteLLM parses Cohere responses as JSON lines, but the server sends the SSE events of Cohere's SDK.
    "litellm": LibraryEntry(
        "lite_llm.LiteLLMAdapter", ("litellm==1.116.0",), tuple(set(ALL_PROTOCOLS) - {"cohere-chat"})
    ),
    "pydantic-ai": LibraryEntry(
        "pydantic.PydanticAIAdapter", ("pydantic-ai-slim[openai,anthropic,google,bedrock,cohere]==2.85.0",)
    ),
    "any-llm": LibraryEntry(
        "anyllm.AnyLLMAdapter", ("any-llm-sdk==1.40.2", "google-genai", "boto3", "cohere")
    ),
}
