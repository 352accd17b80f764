"""The Runtime service: threads under `LLM`, tasks under `AsyncLLM`."""
