"""A `Server` script that responds to any request in the Anthropic, OpenAI or Google format.

It calls the first tool once, returns JSON that matches an output schema, and otherwise sends `REPLY_CHUNKS`.
"""

import json

from .server import respond_with_body, respond_with_chunks
from .streams import anthropic_messages, gemini, openai_chat, openai_responses

REPLY_CHUNKS = ("Hello from ", "the fake model.")
# Environment for a child process: disables metadata service requests and catalog downloads.
OFFLINE_ENV = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "MODELPORT_DISABLE_MODELS_FETCH": "1",
}
_OUTPUT_TOOL_NAME = "structured_output"
_FORMAT_EXAMPLES = {"date": "2027-01-05", "date-time": "2027-01-05T12:00:00Z", "time": "12:00:00Z"}


def make_schema_example(schema, root_schema=None):
    """Return a small value that is valid under the JSON Schema `schema`."""
    root_schema = root_schema or schema
    if "$ref" in schema:
        target_schema = root_schema
        for name in schema["$ref"].split("/")[1:]:
            target_schema = target_schema[name]
        return make_schema_example(target_schema, root_schema)
    if "const" in schema or "enum" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    if member_schemas := schema.get("anyOf") or schema.get("oneOf"):
        return make_schema_example(member_schemas[0], root_schema)
    schema_type = schema.get("type", "string")
    match (schema_type[0] if isinstance(schema_type, list) else schema_type).lower():
        case "object":
            return {
                name: make_schema_example(schema["properties"][name], root_schema)
                for name in schema.get("required", ())
            }
        case "array":
            item_schemas = schema.get("prefixItems") or [schema.get("items") or {}] * (
                schema.get("minItems") or 1
            )
            return [make_schema_example(item_schema, root_schema) for item_schema in item_schemas]
        case "integer" | "number":
            return min(max(schema.get("minimum", 2), 2), schema.get("maximum", 1 << 30))
        case "string":
            return _FORMAT_EXAMPLES.get(schema.get("format"), "Paris")
        case type_name:
            return True if type_name == "boolean" else None


def _get_nested_value(body, *path):
    for name in path:
        body = (body or {}).get(name)
    return body


def _parse_messages_request(body):
    tool_schemas = {
        tool["name"]: tool["input_schema"] for tool in body.get("tools", ()) if "input_schema" in tool
    }
    schema = _get_nested_value(body, "output_config", "format", "schema")
    return anthropic_messages, tool_schemas, schema, '"tool_result"' in json.dumps(body["messages"][-1])


def _parse_responses_request(body):
    tool_schemas = {
        tool["name"]: tool["parameters"] for tool in body.get("tools", ()) if "parameters" in tool
    }
    has_tool_result = body["input"][-1].get("type") == "function_call_output"
    return (
        openai_responses,
        tool_schemas,
        _get_nested_value(body, "text", "format", "schema"),
        has_tool_result,
    )


def _parse_chat_request(body):
    tool_schemas = {
        tool["function"]["name"]: tool["function"]["parameters"] for tool in body.get("tools", ())
    }
    schema = _get_nested_value(body, "response_format", "json_schema", "schema")
    return openai_chat, tool_schemas, schema, body["messages"][-1]["role"] == "tool"


def _parse_gemini_request(body):
    declarations = [tool for group in body.get("tools", ()) for tool in group.get("functionDeclarations", ())]
    tool_schemas = {
        tool["name"]: tool.get("parametersJsonSchema") or {"type": "object"} for tool in declarations
    }
    schema = _get_nested_value(body, "generationConfig", "responseJsonSchema")
    return gemini, tool_schemas, schema, '"functionResponse"' in json.dumps(body["contents"][-1])


_REQUEST_PARSERS = {
    "/messages": _parse_messages_request,
    "/responses": _parse_responses_request,
    "/chat/completions": _parse_chat_request,
    ":streamGenerateContent": _parse_gemini_request,
    ":generateContent": _parse_gemini_request,
}


def handle_any_request(exchange):
    path = exchange.path.partition("?")[0]
    if path.endswith("/embeddings"):
        vector = [0.0625] * exchange.json.get("dimensions", 256)
        embedding_items = [{"embedding": vector} for _ in exchange.json["input"]]
        return respond_with_body(
            {"data": embedding_items, "usage": {"prompt_tokens": len(embedding_items)}}, 200
        )(exchange)
    parse_request = next(
        (parse_request for suffix, parse_request in _REQUEST_PARSERS.items() if path.endswith(suffix)), None
    )
    if parse_request is None or not path.startswith("/"):
        return respond_with_body({"error": {"message": f"Unknown path: {path}."}}, 404)(exchange)
    stream_module, tool_schemas, schema, has_tool_result = parse_request(exchange.json)
    callable_tool_names = [name for name in tool_schemas if name != _OUTPUT_TOOL_NAME and not has_tool_result]
    if name := next(
        iter(callable_tool_names), _OUTPUT_TOOL_NAME if _OUTPUT_TOOL_NAME in tool_schemas else None
    ):
        frames = stream_module.encode_reply(
            calls=[("call_1", name, [json.dumps(make_schema_example(tool_schemas[name]))])]
        )
    else:
        frames = stream_module.encode_reply(
            text=[json.dumps(make_schema_example(schema))] if schema else REPLY_CHUNKS
        )
    return respond_with_chunks(*frames)(exchange)


def make_provider_env(url):
    """Return environment variables that set a key and the base `url` for the three providers."""
    return {
        "ANTHROPIC_BASE_URL": url,
        "OPENAI_BASE_URL": f"{url}/v1",
        "GOOGLE_GEMINI_BASE_URL": url,
        **dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"), "fake-key-0123456789"),
    }
