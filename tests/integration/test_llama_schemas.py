"""Tool schemas typical of MCP servers, against llama.cpp's grammar converter."""

import pytest

import modelport as mp
from tests.support.real_servers import make_layer, make_provider_config, make_request

STRING_PATTERNS = [
    "[a-z0-9=,]+",
    r"^(?!\.)[a-z.]+@[a-z.]+$",
    r"^\d{4}-\w+$",
    "^(?:a|b)$",
    "^a$|^b$",
    r"^[a-z]\.txt$",
]
SCHEMA_PROPERTIES = [
    *({"value": {"type": "string", "pattern": pattern}} for pattern in STRING_PATTERNS),
    {"$top": {"type": "integer"}},
    {
        "rows": {
            "type": "array",
            "items": [{"type": "integer"}],
            "additionalItems": {"$ref": "#/properties/rows/items/0"},
        }
    },
]


@pytest.mark.parametrize("protocol", ["openai-chat", "anthropic-messages", "openai-responses"])
@pytest.mark.parametrize("properties", SCHEMA_PROPERTIES, ids=str)
def test_server_accepts_tool_schema(llama_url, protocol, properties):
    tool = mp.Tool(
        "search", "Search.", {"type": "object", "properties": properties, "required": [*properties]}
    )
    request = make_request(
        "Search.", model="own/smol", tools=[tool], tool_choice="required", max_output_tokens=2
    )
    with mp.LLM(make_layer(own=make_provider_config(protocol, f"{llama_url}/v1", {"smol": {}}))) as llm:
        assert mp.unwrap(llm.generate(request)).usage.output > 0
