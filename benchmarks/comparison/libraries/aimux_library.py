"""aimux, a Python binding of a Rust core. It has no async client."""

import aimux

from ...constants import API_KEY
from .base import GENERATE_MAX_TOKENS, EventStreamAdapter, omit_empty_arguments

_MODEL_FACTORIES = {"openai-chat": aimux.openai, "anthropic-messages": aimux.anthropic}


class MessageBuilder:
    """A conversation in aimux's JSON."""

    def build_user_message(self, text):
        return {"role": "user", "content": text}

    def build_turn(self, turn):
        call_fields = {"tool_call_id": turn.call_id, "tool_name": turn.tool_name}
        call = {"type": "tool_call", **call_fields, "input": turn.arguments}
        return [
            {"role": "assistant", "content": [{"type": "text", "text": turn.text}, call]},
            {"role": "tool", "content": [{"type": "tool_result", **call_fields, "result": turn.result}]},
        ]

    def build_tool(self, tool_spec):
        return {
            "type": "function",
            "name": tool_spec.name,
            "description": tool_spec.description,
            "input_schema": tool_spec.schema,
        }


class AimuxAdapter(EventStreamAdapter):
    def create_client(self, url, is_async):
        self.builder = MessageBuilder()
        return _MODEL_FACTORIES[self.protocol](API_KEY, self.model, url)

    def open_stream(self, messages, tools):
        return aimux.stream_text(self.client, messages, omit_empty_arguments(tools=tools))

    def get_delta_text(self, part):
        return part["TextDelta"]["delta"] if "TextDelta" in part else None

    def generate_reply(self, messages):
        return aimux.generate_text(self.client, messages, {"max_output_tokens": GENERATE_MAX_TOKENS})

    def get_reply_text(self, reply):
        return reply["text"]
