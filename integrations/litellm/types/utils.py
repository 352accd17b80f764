"""LiteLLM's response types, with attribute and key access. They are plain objects, with no validation."""

# ruff: noqa: RUF012 (`Record` declares the class attributes as `ClassVar`.)

import os
import time
from collections.abc import Collection, Iterator, Mapping
from copy import copy, deepcopy
from typing import TYPE_CHECKING, Any, ClassVar, Self
lazy import json


class Record:
    """The base class of the response types. As in LiteLLM, an unset optional field has no attribute."""

    __slots__ = ("__dict__", "__weakref__", "_hidden_params")
    _defaults: ClassVar[Mapping[str, Any]] = {}
    # The class to which a field's dict, or each dict in its list, is converted.
    _field_types: ClassVar[Mapping[str, type[Record]]] = {}

    def __init__(self, /, **fields: Any) -> None:
        self._hidden_params: dict[str, Any] = fields.pop("hidden_params", None) or {}
        for name, field_type in self._field_types.items():
            if type(value := fields.get(name)) is dict:
                fields[name] = field_type(**value)
            elif type(value) is list:
                fields[name] = [field_type(**item) if type(item) is dict else item for item in value]
        self.__dict__ = {**self._defaults, **fields}

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def __getitem__(self, name: str) -> Any:
        return self._hidden_params if name == "_hidden_params" else self.__dict__[name]

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def __contains__(self, name: str) -> bool:
        return name in self.__dict__

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.__dict__.items())

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == self.__dict__

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join([f'{name}={value!r}' for name, value in self])})"

    def get(self, name: str, default: Any = None) -> Any:
        """Return the field `name`, or `default` if it is not set."""
        return self.__dict__.get(name, default)

    def items(self) -> Collection[tuple[str, Any]]:
        """Return the names and values of the fields."""
        return self.__dict__.items()

    def model_dump(
        self,
        *,
        include: Collection[str] | None = None,
        exclude: Collection[str] | None = None,
        exclude_none: bool = False,
        exclude_unset: bool = False,
        **_pydantic_options: Any,
    ) -> dict[str, Any]:
        """Return the fields as JSON values. `include` and `exclude` select top-level fields by name."""
        fields: dict[str, Any] = _dump_value(self, exclude_none or exclude_unset)
        return {
            name: value
            for name, value in fields.items()
            if (include is None or name in include) and name not in (exclude or ())
        }

    def model_dump_json(self, *, indent: int | None = None, **options: Any) -> str:
        """Return `model_dump(**options)` as JSON text, indented by `indent` spaces."""
        separators = (",", ":") if indent is None else None
        return json.dumps(
            self.model_dump(**options), indent=indent, separators=separators, ensure_ascii=False
        )

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy with the fields of `update`. It shares the nested values unless `deep` is set."""
        record_copy = deepcopy(self) if deep else copy(self)
        record_copy.__dict__.update(update or {})
        return record_copy

    @classmethod
    def model_validate(cls, fields: Mapping[str, Any] | Record) -> Self:
        """Return an instance with `fields`, such as the result of `model_dump`."""
        return cls(**dict(fields))

    @classmethod
    def model_validate_json(cls, text: str | bytes) -> Self:
        """Return an instance with the fields of the JSON object in `text`."""
        return cls(**json.loads(text))

    # LiteLLM's `json` returns a dict too.
    json = to_dict = model_dump
    to_json = model_dump_json
    copy = model_copy
    if not TYPE_CHECKING:
        dict = model_dump


def _dump_value(value: Any, exclude_none: bool) -> Any:
    if isinstance(value, Record):
        return {
            name: _dump_value(item, exclude_none)
            for name, item in value
            if not (exclude_none and item is None)
        }
    if isinstance(value, dict):
        return {name: _dump_value(item, exclude_none) for name, item in value.items()}
    return [_dump_value(item, exclude_none) for item in value] if isinstance(value, list) else value


class Function(Record):
    """A tool call's `name` and its `arguments` as JSON text."""

    _defaults = {"arguments": "", "name": None}


class ChatCompletionMessageToolCall(Record):
    """A tool call, with its `id` and `function`."""

    _defaults = {"id": None, "type": "function", "function": None}
    _field_types = {"function": Function}


class ChatCompletionDeltaToolCall(ChatCompletionMessageToolCall):
    """A fragment of the tool call at `index`."""


class Message(Record):
    """An assistant message, which can be appended to `messages`."""

    _defaults = {"role": "assistant", "tool_calls": None, "function_call": None}
    _field_types = {"tool_calls": ChatCompletionMessageToolCall}
    provider_specific_fields: Any = None

    def __init__(self, /, content: Any = None, **fields: Any) -> None:
        super().__init__(content=content, **fields)


class Delta(Record):
    """The part of a message that one chunk contains."""

    _defaults = dict.fromkeys(("content", "role", "function_call", "tool_calls", "audio"))
    _field_types = {"tool_calls": ChatCompletionDeltaToolCall}
    provider_specific_fields: Any = None


class Choices(Record):
    """One choice: its `message` and `finish_reason`."""

    _defaults = {"finish_reason": "stop", "index": 0}
    _field_types = {"message": Message}

    def __init__(self, /, **fields: Any) -> None:
        super().__init__(**{"message": {}, **fields})


class StreamingChoices(Record):
    """One choice of a chunk: its `delta`, and at the end its `finish_reason`."""

    _defaults = {"finish_reason": None, "index": 0, "logprobs": None}
    _field_types = {"delta": Delta}


class PromptTokensDetailsWrapper(Record):
    """The breakdown of `prompt_tokens`."""

    _defaults = dict.fromkeys(("audio_tokens", "cached_tokens", "text_tokens", "image_tokens"))


class CompletionTokensDetailsWrapper(Record):
    """The breakdown of `completion_tokens`."""

    _defaults = dict.fromkeys(
        (
            "accepted_prediction_tokens",
            "audio_tokens",
            "reasoning_tokens",
            "rejected_prediction_tokens",
            "text_tokens",
        )
    )


class Usage(Record):
    """Token counts. `prompt_tokens` includes the cached tokens."""

    _defaults = {
        **dict.fromkeys(("completion_tokens", "prompt_tokens", "total_tokens"), 0),
        **dict.fromkeys(("completion_tokens_details", "prompt_tokens_details")),
    }
    _field_types = {
        "prompt_tokens_details": PromptTokensDetailsWrapper,
        "completion_tokens_details": CompletionTokensDetailsWrapper,
    }


def _add_id_and_timestamp(fields: dict[str, Any]) -> dict[str, Any]:
    if "id" in fields and "created" in fields:
        return fields
    return {"id": f"chatcmpl-{os.urandom(12).hex()}", "created": int(time.time()), **fields}


class ModelResponse(Record):
    """A completion. `_hidden_params["response_cost"]` is its cost in USD, or `None` if that is unknown."""

    _defaults = {"model": None, "object": "chat.completion", "system_fingerprint": None}
    _field_types = {"choices": Choices, "usage": Usage}

    def __init__(self, /, **fields: Any) -> None:
        super().__init__(**{"choices": [{}], **_add_id_and_timestamp(fields)})


class ModelResponseStream(Record):
    """One chunk of a streamed completion."""

    _defaults = {"model": None, "object": "chat.completion.chunk", "system_fingerprint": None}
    _field_types = {"choices": StreamingChoices, "usage": Usage}

    def __init__(self, /, **fields: Any) -> None:
        super().__init__(**_add_id_and_timestamp(fields))


class Embedding(Record):
    """The `embedding` of the input at `index`."""

    _defaults = {"object": "embedding"}


class EmbeddingResponse(Record):
    """The embeddings in `data`, in input order, and their `usage`."""

    _defaults = {"model": None, "object": "list"}
    _field_types = {"data": Embedding, "usage": Usage}


ModelInfo = dict[str, Any]
