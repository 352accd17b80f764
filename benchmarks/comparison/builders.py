"""A conversation in each protocol's JSON, which the vendor SDKs also accept."""

from json import dumps


class ChatRequestBuilder:
    """Builds a user message, the messages of a tool turn, and a tool declaration."""

    def build_user_message(self, text):
        return {"role": "user", "content": text}

    def build_turn(self, turn):
        function = {"name": turn.tool_name, "arguments": dumps(turn.arguments)}
        call = {"id": turn.call_id, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": turn.text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": turn.call_id, "content": turn.result},
        ]

    def build_tool(self, tool_spec):
        return {"type": "function", "function": _build_function_declaration(tool_spec, "parameters")}


class ResponsesRequestBuilder(ChatRequestBuilder):
    def build_turn(self, turn):
        call = {"call_id": turn.call_id, "name": turn.tool_name, "arguments": dumps(turn.arguments)}
        return [
            {"role": "assistant", "content": turn.text},
            {"type": "function_call", **call},
            {"type": "function_call_output", "call_id": turn.call_id, "output": turn.result},
        ]

    def build_tool(self, tool_spec):
        return {"type": "function", "strict": False, **_build_function_declaration(tool_spec, "parameters")}


class MessagesRequestBuilder(ChatRequestBuilder):
    def build_turn(self, turn):
        call = {"type": "tool_use", "id": turn.call_id, "name": turn.tool_name, "input": turn.arguments}
        result = {"type": "tool_result", "tool_use_id": turn.call_id, "content": turn.result}
        return [
            {"role": "assistant", "content": [{"type": "text", "text": turn.text}, call]},
            {"role": "user", "content": [result]},
        ]

    def build_tool(self, tool_spec):
        return _build_function_declaration(tool_spec, "input_schema")


class GeminiRequestBuilder:
    def build_user_message(self, text):
        return {"role": "user", "parts": [{"text": text}]}

    def build_turn(self, turn):
        call = {"id": turn.call_id, "name": turn.tool_name}
        return [
            {
                "role": "model",
                "parts": [{"text": turn.text}, {"function_call": {**call, "args": turn.arguments}}],
            },
            {"role": "user", "parts": [{"function_response": {**call, "response": {"output": turn.result}}}]},
        ]

    def build_tool(self, tool_spec):
        return _build_function_declaration(tool_spec, "parameters_json_schema")


class ConverseRequestBuilder:
    def build_user_message(self, text):
        return {"role": "user", "content": [{"text": text}]}

    def build_turn(self, turn):
        call = {"toolUseId": turn.call_id, "name": turn.tool_name, "input": turn.arguments}
        result = {"toolUseId": turn.call_id, "content": [{"text": turn.result}]}
        return [
            {"role": "assistant", "content": [{"text": turn.text}, {"toolUse": call}]},
            {"role": "user", "content": [{"toolResult": result}]},
        ]

    def build_tool(self, tool_spec):
        return {
            "toolSpec": {
                **_build_function_declaration(tool_spec, "inputSchema"),
                "inputSchema": {"json": tool_spec.schema},
            }
        }


def _build_function_declaration(tool_spec, schema_key):
    return {"name": tool_spec.name, "description": tool_spec.description, schema_key: tool_spec.schema}


BUILDER_BY_PROTOCOL = {
    "openai-chat": ChatRequestBuilder(),
    "openai-responses": ResponsesRequestBuilder(),
    "anthropic-messages": MessagesRequestBuilder(),
    "gemini": GeminiRequestBuilder(),
    "bedrock-converse": ConverseRequestBuilder(),
    "cohere-chat": ChatRequestBuilder(),
}
