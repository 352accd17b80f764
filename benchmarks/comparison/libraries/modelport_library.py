"""modelport as a user configures it: the live layer, a key in the environment and a catalog model."""

import modelport as mp

from ...constants import MODEL_BY_PROTOCOL, build_modelport_config
from .base import GENERATE_MAX_TOKENS, LibraryAdapter


class MessageBuilder:
    """A conversation in modelport's types."""

    def build_user_message(self, text):
        return mp.user(text)

    def build_turn(self, turn):
        call = mp.ToolCall(turn.call_id, turn.tool_name, turn.arguments)
        return [mp.assistant(turn.text, call), mp.tool_result(turn.call_id, turn.result)]

    def build_tool(self, tool_spec):
        return mp.Tool(*tool_spec)


class ModelportAdapter(LibraryAdapter):
    def create_client(self, url, is_async):
        self.builder = MessageBuilder()
        self.model = "/".join(MODEL_BY_PROTOCOL[self.protocol])
        return (mp.AsyncLLM if is_async else mp.LLM)(self.build_layer(url))

    def build_layer(self, url):
        return mp.layers.live(build_modelport_config(self.protocol, url))

    def iter_deltas(self, messages, tools):
        with self.client.stream(mp.Request(messages, model=self.model, tools=tools)) as stream:
            yield from stream.text()

    async def iter_deltas_async(self, messages, tools):
        async with self.client.stream(mp.Request(messages, model=self.model, tools=tools)) as stream:
            async for delta in stream.text():
                yield delta

    def generate_reply(self, messages):
        request = mp.Request(messages, model=self.model, max_output_tokens=GENERATE_MAX_TOKENS)
        return self.client.generate(request)

    def get_reply_text(self, result):
        return mp.unwrap(result).text

    def dump_history(self, messages):
        return mp.dumps(messages)

    def load_history(self, text):
        return mp.unwrap(mp.loads(text))
