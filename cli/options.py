"""The options that `run`, `explain` and `batch` share, and the `Request` built from them."""

import errno
import json
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import click
import msgspec

from ..adapters.attachments import read_file, read_stream
from ..domain.errors import InvalidRequest
from ..domain.media_types import PLAIN_TEXT_MEDIA_TYPE
from ..domain.messages import AssistantMessage, Message, SystemMessage, Text, UserMessage, UserPart
from ..domain.request import REASONING_LEVELS, Request
from ..domain.text_encoding import decode_text
from .attachments import as_file, read_attachments
from .completion import complete_model_names, complete_variant_names
from .output import is_terminal, print_diagnostic

# `parse_settings` converts these to fields of `Request`, except `--base-url`, which configures the client.
_SETTING_OPTIONS: Final = (
    click.option(
        "--model",
        "-m",
        metavar="PROVIDER/MODEL",
        shell_complete=complete_model_names,
        help="The model to call. See `modelport models`.",
    ),
    click.option(
        "--variant",
        metavar="NAME",
        shell_complete=complete_variant_names,
        help="A level of reasoning, such as high.",
    ),
    click.option(
        "--reasoning-level",
        "--reasoning-effort",
        type=click.Choice(REASONING_LEVELS),
        help="The reasoning level. The model's nearest level is used.",
    ),
    click.option("--stop", multiple=True, metavar="TEXT", help="A stop sequence."),
    click.option("--seed", type=int, help="The sampling seed."),
    click.option(
        "--cache", type=click.Choice(["5m", "1h", "off"]), help="The TTL of the prompt cache markers."
    ),
    click.option("--base-url", metavar="URL", help="The base URL for the provider of --model."),
    click.option("--system", "-s", multiple=True, help="The system prompt."),
    click.option(
        "--temperature", "-t", type=click.FloatRange(0), metavar="NUMBER", help="The sampling temperature."
    ),
    click.option(
        "--top-p",
        type=click.FloatRange(0, 1),
        metavar="NUMBER",
        help="The nucleus sampling threshold.",
    ),
    click.option(
        "--max-output-tokens",
        "--max-tokens",
        type=click.IntRange(1),
        metavar="COUNT",
        help="The maximum number of output tokens.",
    ),
    click.option(
        "--option",
        "options",
        multiple=True,
        metavar="NAME=VALUE",
        help="A provider-specific option. VALUE is JSON, or else text.",
    ),
    click.option("--schema", type=click.Path(), help="A JSON Schema file that the reply must match."),
    click.option(
        "--fallback",
        "fallbacks",
        multiple=True,
        metavar="PROVIDER/MODEL",
        shell_complete=complete_model_names,
        help="A fallback model, for an outage, a rate limit or a context overflow.",
    ),
    click.option(
        "--retries",
        type=click.IntRange(0),
        metavar="COUNT",
        help="The maximum number of retries per model. Default: 2.",
    ),
    click.option(
        "--timeout",
        "timeout_s",
        type=click.FloatRange(0, min_open=True),
        metavar="SECONDS",
        help="The total timeout of a call.",
    ),
)
_CONVERSATION_OPTIONS: Final = (
    click.option(
        "--conversation",
        "-c",
        type=click.Path(dir_okay=False),
        help="The file of a conversation to start or continue.",
    ),
    click.option("--continue", "should_resume", is_flag=True, help="Continue the last conversation."),
    click.option("--no-save", is_flag=True, help="Store nothing for --continue. Also MODELPORT_NO_SAVE=1."),
)
_TURN_PARAMETERS: Final = (
    click.argument("prompt", nargs=-1),
    click.option(
        "--attach",
        "-a",
        "attachments",
        multiple=True,
        type=click.Path(readable=False),
        help="A text, image, PDF, audio or video file, or the URL of one.",
    ),
    *_CONVERSATION_OPTIONS,
    *_SETTING_OPTIONS,
    click.option("--json", "as_json", is_flag=True, help="Write JSON."),
    click.option(
        "--reasoning", "show_reasoning", is_flag=True, help="Show the model's reasoning on standard error."
    ),
    click.option("--quiet", "-q", "is_quiet", is_flag=True, help="Do not show usage and cost."),
)


def _apply_decorators[F: Callable[..., Any]](command: F, decorators: Sequence[Callable[[F], F]]) -> F:
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def add_setting_options[F: Callable[..., Any]](command: F) -> F:
    """Add the options for model settings to `command`."""
    return _apply_decorators(command, _SETTING_OPTIONS)


def add_conversation_options[F: Callable[..., Any]](command: F) -> F:
    """Add the options that select and save a conversation to `command`."""
    return _apply_decorators(command, _CONVERSATION_OPTIONS)


def add_turn_options[F: Callable[..., Any]](command: F) -> F:
    """Add the options for the prompt, model settings and output to `command`."""
    return _apply_decorators(command, _TURN_PARAMETERS)


_STDIN_NOTICE_DELAY_S: Final = 3.0


def parse_settings(option_values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `Request` keyword arguments that the options set. Raises `InvalidRequest`."""
    settings = {name: value for name, value in option_values.items() if value not in (None, ())}
    settings.pop("base_url", None)
    if "reasoning_level" in settings:
        settings["reasoning"] = settings.pop("reasoning_level")
    if settings.get("cache") == "off":
        settings["cache"] = False
    if "options" in settings:
        settings["options"] = dict(map(_parse_provider_option, settings["options"]))
    if "schema" in settings:
        settings["output"] = _load_schema(settings.pop("schema"))
    return settings


def _parse_provider_option(pair: str) -> tuple[str, Any]:
    name, separator, value = pair.partition("=")
    if not (name.strip() and separator):
        raise InvalidRequest("--option must be in the format NAME=VALUE, such as --option topK=40.")
    try:
        return name.strip(), msgspec.json.decode(value)
    except ValueError, RecursionError:
        return name.strip(), value


def _load_schema(schema_path: str) -> dict[str, Any]:
    try:
        schema = json.loads(decode_text(read_file(schema_path), f"The schema {schema_path}"))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The schema {schema_path} is not JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise InvalidRequest(f'The schema {schema_path} is not a JSON object, such as {{"type": "object"}}.')
    return schema


def read_turn(prompt_args: Sequence[str], attachments: Sequence[str]) -> UserMessage:
    """Read attachments, piped input and the prompt, in that order: a trailing prompt improves replies."""
    parts: list[UserPart] = [*read_attachments(name for name in attachments if name != "-")]
    # A dash between two words is text, as in `5 - 3`.
    prompt_words = [
        word for index, word in enumerate(prompt_args) if word != "-" or 0 < index < len(prompt_args) - 1
    ]
    prompt = " ".join(prompt_words)
    texts = [prompt] if prompt.strip() else []
    if piped_bytes := _read_piped_input(
        is_requested=len(prompt_words) < len(prompt_args) or "-" in attachments
    ):
        piped_file = as_file(piped_bytes, "standard input")
        if piped_file.media_type != PLAIN_TEXT_MEDIA_TYPE or isinstance(piped_file.data, str):
            parts.append(piped_file)
        elif piped_file.data.strip():
            texts.insert(0, piped_file.data.decode().rstrip("\r\n"))
    if texts:
        parts.append(Text("\n\n".join(texts)))
    if not parts:
        raise InvalidRequest('There is no prompt. Pass one, as in `modelport run "Hello"`, or pipe one in.')
    return UserMessage(parts)


def _read_piped_input(*, is_requested: bool) -> bytes:
    if is_terminal(sys.stdin) and not is_requested:
        return b""
    # Without this notice, a parent process that never closes standard input causes an unexplained hang.
    notice_timer = threading.Timer(
        _STDIN_NOTICE_DELAY_S,
        print_diagnostic,
        ["Waiting for standard input to end. For none, add </dev/null."],
    )
    notice_timer.daemon = True
    if not is_requested:
        notice_timer.start()
    try:
        return read_stream(sys.stdin.buffer, "standard input")
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup leaves it open, but not for reading.
            return b""
        raise InvalidRequest(f"Cannot read standard input: {error.strerror}.") from None
    finally:
        notice_timer.cancel()


def build_request(history: Sequence[Message], turn: UserMessage, settings: Mapping[str, Any]) -> Request[Any]:
    """Build the request with the conversation's system prompt and model, unless `settings` override them.

    The system prompt is stored as a message, so it is saved with the conversation.
    """
    settings = dict(settings)
    if system_prompts := settings.pop("system", None):
        start_index = next(
            (index for index, message in enumerate(history) if not isinstance(message, SystemMessage)),
            len(history),
        )
        history = [*map(SystemMessage, filter(None, system_prompts)), *history[start_index:]]
    origins = [
        message.origin for message in history if isinstance(message, AssistantMessage) and message.origin
    ]
    if origins:
        settings.setdefault("model", f"{origins[-1].provider}/{origins[-1].model}")
    return Request([*history, turn], **settings)
