"""pydantic-ai through its lowest-overhead API: a direct model request, with no agent and no debouncing."""

from importlib import import_module

from pydantic_ai import direct, messages as parts
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.tools import ToolDefinition

from ...constants import API_KEY
from .base import GENERATE_MAX_TOKENS, LibraryAdapter

_CLASS_NAMES_BY_PROTOCOL = {
    "openai-chat": ("openai", "OpenAIChatModel", "OpenAIProvider"),
    "openai-responses": ("openai", "OpenAIResponsesModel", "OpenAIProvider"),
    "anthropic-messages": ("anthropic", "AnthropicModel", "AnthropicProvider"),
    "gemini": ("google", "GoogleModel", "GoogleProvider"),
    "bedrock-converse": ("bedrock", "BedrockConverseModel", "BedrockProvider"),
    "cohere-chat": ("cohere", "CohereModel", "CohereProvider"),
}


class MessageBuilder:
    """A conversation in pydantic-ai's types."""

    def build_user_message(self, text):
        return parts.ModelRequest([parts.UserPromptPart(text)])

    def build_turn(self, turn):
        call = parts.ToolCallPart(turn.tool_name, turn.arguments, turn.call_id)
        result = parts.ToolReturnPart(turn.tool_name, turn.result, turn.call_id)
        return [parts.ModelResponse([parts.TextPart(turn.text), call]), parts.ModelRequest([result])]

    def build_tool(self, tool_spec):
        return ToolDefinition(
            name=tool_spec.name, description=tool_spec.description, parameters_json_schema=tool_spec.schema
        )


class PydanticAIAdapter(LibraryAdapter):
    def create_client(self, url, is_async):
        self.builder = MessageBuilder()
        self._request_function = direct.model_request if is_async else direct.model_request_sync
        module_name, model_class_name, provider_class_name = _CLASS_NAMES_BY_PROTOCOL[self.protocol]
        key_arguments = {} if module_name == "bedrock" else {"api_key": API_KEY}
        provider_instance = getattr(
            import_module(f"pydantic_ai.providers.{module_name}"), provider_class_name
        )(base_url=url, **key_arguments)
        return getattr(import_module(f"pydantic_ai.models.{module_name}"), model_class_name)(
            self.model, provider=provider_instance
        )

    def iter_deltas(self, messages, tools):
        with direct.model_request_stream_sync(self.client, messages, **_build_parameters(tools)) as stream:
            yield from map(_get_delta_text, stream)

    async def iter_deltas_async(self, messages, tools):
        async with direct.model_request_stream(self.client, messages, **_build_parameters(tools)) as stream:
            async for event in stream:
                yield _get_delta_text(event)

    def generate_reply(self, messages):
        return self._request_function(
            self.client, messages, model_settings={"max_tokens": GENERATE_MAX_TOKENS}
        )

    def get_reply_text(self, reply):
        return reply.text

    def dump_history(self, messages):
        return parts.ModelMessagesTypeAdapter.dump_json(messages)

    def load_history(self, text):
        return parts.ModelMessagesTypeAdapter.validate_json(text)


def _build_parameters(tools):
    return {"model_request_parameters": ModelRequestParameters(function_tools=tools)}


def _get_delta_text(event):
    if isinstance(event, parts.PartDeltaEvent):
        return getattr(event.delta, "content_delta", None)
    return event.part.content if isinstance(event, parts.PartStartEvent) else None
