"""Shared helpers for the tests against real servers and the local model."""

from dataclasses import dataclass
from typing import Literal

import modelport as mp

SERVER_API_KEY = "sk-integration-key"
CAPITAL_PROMPT = "What is the capital of France?"
WEATHER_TOOL = mp.Tool(
    "get_weather",
    "The weather in a city.",
    {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    },
    lambda city: f"Sunny in {city}.",
)


@dataclass
class Capital:
    city: str
    continent: Literal["Europe"]


def make_request(messages, **fields):
    """Return a short, deterministic request."""
    return mp.Request(messages, **{"temperature": 0, "max_output_tokens": 48, **fields})


def make_provider_config(protocol, url, models, key=SERVER_API_KEY, **options):
    return {"protocol": protocol, "options": {"baseURL": url, "apiKey": key, **options}, "models": models}


def make_layer(**providers):
    return mp.layers.isolated(config={"provider": providers}, catalog={})


def get_text_deltas(events):
    return [event.text for event in events if event.type == "text-delta"]
