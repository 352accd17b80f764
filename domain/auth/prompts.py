"""The prompts that a login method shows before it starts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from attrs import field, frozen
from returns.result import Failure, Result, Success

from ..errors import InvalidRequest


@frozen
class Choice:
    """An option of a `Prompt`: the stored `value`, the displayed `label` and an optional `hint`."""

    value: str
    label: str
    hint: str = ""


@frozen
class When:
    """A condition that the input `key` equals `value` (`op="eq"`, the default) or differs (`op="neq"`)."""

    key: str
    value: str
    op: Literal["eq", "neq"] = "eq"


@frozen
class Prompt:
    """A prompt that shows `message` for the input `key`: a selection if it has `options`, else text.

    It is required if `default` is `None`, and shown only if `when` is true. `placeholder` is an example
    value. `validate` returns an error message for an invalid value, else `None`.
    """

    key: str
    message: str
    options: Sequence[Choice] = ()
    placeholder: str = ""
    default: str | None = None
    when: When | None = None
    validate: Callable[[str], str | None] | None = field(default=None, repr=False)

    def applies(self, answers: Mapping[str, str]) -> bool:
        """Return whether `when` is true for `answers`, the values of the preceding prompts by key."""
        condition = self.when
        return condition is None or (answers.get(condition.key) == condition.value) == (condition.op == "eq")

    def get_validation_error(self, answer: str) -> str | None:
        """Return the error message for `answer`, or `None` if it is valid."""
        if not answer:
            return "A value is required." if self.default is None else None
        allowed_values = [choice.value for choice in self.options]
        if allowed_values and answer not in allowed_values:
            return f"Choose one of {', '.join(allowed_values)}."
        return self.validate(answer) if self.validate else None


def validate_inputs(prompts: Sequence[Prompt], inputs: object) -> Result[dict[str, str], InvalidRequest]:
    """Return the validated value of each applicable prompt by key. Other keys in `inputs` are rejected."""
    if not isinstance(inputs, Mapping):
        message = f"`inputs` must be a dict of strings by prompt key, got {type(inputs).__name__}."
        return Failure(InvalidRequest(message))
    for key, value in inputs.items():
        if not isinstance(value, str):
            return Failure(
                InvalidRequest(f"`inputs[{key!r:.60}]` must be a str, got {type(value).__name__}.")
            )
    input_values: dict[str, str] = {}
    for prompt in prompts:
        if prompt.applies(input_values):
            input_value = input_values[prompt.key] = (
                inputs.get(prompt.key, "").strip() or prompt.default or ""
            )
            if error_message := prompt.get_validation_error(input_value):
                return Failure(
                    InvalidRequest(f"The login's input {prompt.key!r} is invalid. {error_message}")
                )
    for key, value in inputs.items():
        if value and key not in input_values:
            return Failure(
                InvalidRequest(
                    f"The login does not accept the input {key!r:.60}. {_describe_input_usage(key, prompts)}"
                )
            )
    return Success({key: input_value for key, input_value in input_values.items() if input_value})


def _describe_input_usage(key: str, prompts: Sequence[Prompt]) -> str:
    if condition := next((prompt.when for prompt in prompts if prompt.key == key), None):
        negation = "" if condition.op == "eq" else "not "
        return f"It applies only if {condition.key!r} is {negation}{condition.value!r}."
    return f"It accepts {', '.join(prompt.key for prompt in prompts) or 'no inputs'}."
