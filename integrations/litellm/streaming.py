"""The stream that `completion(stream=True)` returns, and the assembly of its chunks."""

from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from typing import Any, Self

from ...domain.errors import ModelportError
from ...domain.jsonvalue import JsonDict
from .exceptions import BadRequestError, convert_error
from .names import ModelName
from .types.utils import ModelResponse, ModelResponseStream
from .utils import token_counter


class CustomStreamWrapper:
    """The chunks of one completion. Iterate it with `for`, or with `async for` after `acompletion`.

    Closing it, or exiting its `with` block, closes the connection.
    """

    def __init__(
        self,
        chunks: Generator[JsonDict] | AsyncGenerator[JsonDict],
        first_chunk: JsonDict,
        model_name: ModelName,
        build_final_hidden_params: Callable[[], JsonDict],
    ) -> None:
        self.model, self.custom_llm_provider = model_name.model, model_name.provider
        self._chunks: Any = chunks
        self._first_chunk: JsonDict | None = first_chunk
        self._build_final_hidden_params = build_final_hidden_params
        # Every chunk shares this dict, which receives the usage and the cost at the end.
        self._hidden_params: JsonDict = {"custom_llm_provider": model_name.provider, "response_cost": None}

    def __iter__(self) -> Self:
        if isinstance(self._chunks, AsyncGenerator):
            raise TypeError("The stream of `acompletion` requires `async for`.")
        return self

    def __aiter__(self) -> Self:
        if isinstance(self._chunks, Generator):
            raise TypeError("The stream of `completion` requires `for`. For `async for`, call `acompletion`.")
        return self

    def __next__(self) -> ModelResponseStream:
        try:
            return self._convert_chunk(self._first_chunk or next(self._chunks))
        except ModelportError as error:
            raise convert_error(error, self.custom_llm_provider, self.model) from error

    async def __anext__(self) -> ModelResponseStream:
        try:
            return self._convert_chunk(self._first_chunk or await anext(self._chunks))
        except ModelportError as error:
            raise convert_error(error, self.custom_llm_provider, self.model) from error

    def _convert_chunk(self, chunk: JsonDict) -> ModelResponseStream:
        self._first_chunk = None
        if not chunk["choices"]:
            chunk["usage"] = self._hidden_params["usage"]
        elif chunk["choices"][0]["finish_reason"]:
            self._hidden_params.update(self._build_final_hidden_params())
        return ModelResponseStream(hidden_params=self._hidden_params, **chunk)

    def close(self) -> None:
        """Close the connection of a blocking stream."""
        self._first_chunk = None
        self._chunks.close()

    async def aclose(self) -> None:
        """Close the connection."""
        self._first_chunk = None
        if isinstance(self._chunks, Generator):
            self._chunks.close()
        else:
            await self._chunks.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.aclose()


def stream_chunk_builder(
    chunks: Iterable[Any], messages: list[Any] | None = None, **_options: Any
) -> ModelResponse | None:
    """Assemble streamed chunks into the response that the same call returns without `stream`.

    Args:
        chunks: The chunks, or their dicts.
        messages: The request's messages, for an estimate if no chunk has the usage. Default: none.

    Returns:
        The response, or `None` if there are no chunks.
    """
    if not isinstance(chunks, Iterable | None):
        raise BadRequestError(f"`chunks` must be a list of stream chunks, got {type(chunks).__name__}.")
    parsed_chunks = [_parse_chunk(chunk) for chunk in chunks or ()]
    if not parsed_chunks:
        return None
    choices = [choice for chunk in parsed_chunks for choice in chunk.choices]
    message = _merge_deltas([choice.delta for choice in choices])
    last_chunk = parsed_chunks[-1]
    hidden_params = dict(last_chunk._hidden_params)
    usage = hidden_params.pop("usage", None) or last_chunk.get("usage")
    if usage is None:
        input_token_count = token_counter(messages=messages) if messages else 0
        output_token_count = token_counter(text=message["content"] or "")
        usage = {"prompt_tokens": input_token_count, "completion_tokens": output_token_count}
        usage["total_tokens"] = input_token_count + output_token_count
    finish_reason = next(
        (choice.finish_reason for choice in reversed(choices) if choice.finish_reason), "stop"
    )
    return ModelResponse(
        id=last_chunk.id,
        created=last_chunk.created,
        model=last_chunk.model,
        choices=[{"message": message, "finish_reason": finish_reason}],
        usage=usage,
        hidden_params=hidden_params,
    )


def _parse_chunk(chunk: Any) -> Any:
    parsed_chunk = ModelResponseStream(**chunk) if isinstance(chunk, dict) else chunk
    if not hasattr(parsed_chunk, "choices"):
        raise BadRequestError(f"Each item of `chunks` must have `choices`, got {chunk!r:.60}.")
    return parsed_chunk


def _merge_deltas(deltas: list[Any]) -> JsonDict:
    fragments_by_index: dict[int, list[Any]] = {}
    for delta in deltas:
        for fragment in delta.tool_calls or ():
            fragments_by_index.setdefault(fragment.index, []).append(fragment)
    tool_calls = [
        {
            "id": fragments[0].id,
            "function": {
                key: _join_field([fragment.function for fragment in fragments], key)
                for key in ("name", "arguments")
            },
        }
        for fragments in fragments_by_index.values()
    ]
    optional_fields = {
        "tool_calls": tool_calls,
        "reasoning_content": _join_field(deltas, "reasoning_content"),
        **{
            key: [item for delta in deltas for item in delta.get(key) or ()]
            for key in ("thinking_blocks", "annotations", "images")
        },
        "provider_specific_fields": {
            key: value for delta in deltas for key, value in (delta.provider_specific_fields or {}).items()
        },
    }
    return {
        "content": _join_field(deltas, "content") or (None if tool_calls else ""),
        **{key: value for key, value in optional_fields.items() if value},
    }


def _join_field(records: list[Any], key: str) -> str:
    return "".join([record.get(key) or "" for record in records])
