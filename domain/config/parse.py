"""Config parsing: errors, JSONC, `{env:}` and `{file:}` substitution, and documents."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Final
lazy from difflib import get_close_matches

from attrs import frozen
from msgspec import field

from ..errors import InitError
from ..jsonvalue import RedactedStruct

type KeyPath = tuple[str | int, ...]

_JSON_TYPE_NAMES: Final[dict[Any, str]] = {
    type(None): "null",
    bool: "a boolean",
    str: "a string",
    int | float: "a number",
    list | tuple: "a list",
    Mapping: "an object",
}


@frozen
class ConfigError(Exception):
    """An invalid config value. `detail` is the predicate of a sentence whose subject is `key_path`."""

    detail: str
    key_path: KeyPath = ()
    line: int | None = None

    def prepend_key_path(self, *parents: str | int) -> ConfigError:
        """Return the same error with `parents` prepended to its key path."""
        return ConfigError(self.detail, (*parents, *self.key_path))


def make_type_error(expected_description: str, value: object, key_path: KeyPath = ()) -> ConfigError:
    """Return an error that names the expected type and the type of `value`."""
    type_names = (name for value_type, name in _JSON_TYPE_NAMES.items() if isinstance(value, value_type))
    return ConfigError(
        f"must be {expected_description}, got {next(type_names, f'a {type(value).__name__}')}.", key_path
    )


def format_key_path(key_path: KeyPath) -> str:
    """Format a path such as `provider.mine.env[0]`, with control characters escaped."""
    segments = (
        f"[{segment}]" if isinstance(segment, int) else f".{repr(segment[:100])[1:-1]}"
        for segment in key_path
    )
    return "".join(segments).removeprefix(".")


def reject_misspelling(key: str, valid_names: Collection[str], key_path: KeyPath = ()) -> None:
    """Raise `ConfigError` if `key` is similar to one of `valid_names`. An unrelated key is accepted."""
    name_by_normalized_key = {normalize_key(name): name for name in valid_names}
    normalized_key = normalize_key(key[:100])
    matches = get_close_matches(normalized_key, name_by_normalized_key, 1, 0.8) or [
        name for name in name_by_normalized_key if sorted(name) == sorted(normalized_key)
    ]
    if matches:
        raise make_misspelling_error(key, name_by_normalized_key[matches[0]], key_path)


def make_misspelling_error(key: str, suggestion: str, key_path: KeyPath) -> ConfigError:
    """Return an error that suggests replacing `key` with `suggestion`."""
    return ConfigError(f'is not a known key. Did you mean "{suggestion}"?', (*key_path, key))


def normalize_key(key: str) -> str:
    """Remove case and separators, so that `base_url` and `baseURL` compare equal."""
    return "".join(filter(str.isalnum, key.lower()))


_ENV_REFERENCE_PATTERN: Final = re.compile(r"\{env:([^{}]+)\}")
_REFERENCE_PATTERN: Final = re.compile(r"\{env:([^{}]+)\}|\{file:((?:[^{}]|\{env:[^{}]+\})++)\}")
_MAX_CONFIG_DEPTH: Final = 100
# The names of the settings that determine the host of a request. An empty reference in one is an error.
URL_SETTING_PATTERN: Final = r"api|endpoint|issuer|resourceName|\w*(?:URL|Url)"


class ReferenceResolver(RedactedStruct, frozen=True):
    """Substitutes `{env:}` and `{file:}`. `read_file` returns a file's text or raises `ConfigError`.

    `unset_variables` collects the empty variables by key path, and `empty_files` the empty file references.
    """

    env: Mapping[str, str]
    read_file: Callable[[str], str]
    unset_variables: dict[KeyPath, list[str]] = field(default_factory=dict)
    empty_files: dict[KeyPath, list[str]] = field(default_factory=dict)

    def substitute_references(self, value: Any, key_path: KeyPath) -> Any:
        """Return a copy of `value`, in plain dicts and lists, with every reference replaced."""
        if isinstance(value, str):
            return (
                _REFERENCE_PATTERN.sub(lambda match: self._resolve_reference(match, key_path), value)
                if "{" in value
                else value
            )
        if len(key_path) > _MAX_CONFIG_DEPTH:
            raise ConfigError(
                f"is nested more than {_MAX_CONFIG_DEPTH} levels deep, or is cyclic.", key_path[:4]
            )
        if isinstance(value, Mapping):
            if not all(isinstance(key, str) for key in value):
                raise ConfigError("has a key that is not a string. Put the key in quotes.", key_path)
            return {
                self.substitute_references(key, key_path): self.substitute_references(child, (*key_path, key))
                for key, child in value.items()
            }
        if isinstance(value, (list, tuple)):
            return [
                self.substitute_references(child, (*key_path, index)) for index, child in enumerate(value)
            ]
        return value

    def list_unset_variables(self, key_path: KeyPath) -> tuple[str, ...]:
        """Return the empty variables that are referenced at or below `key_path`."""
        variable_names = (
            name
            for path, names in self.unset_variables.items()
            if path[: len(key_path)] == key_path
            for name in names
        )
        return tuple(dict.fromkeys(variable_names))

    def _resolve_reference(self, match: re.Match[str], key_path: KeyPath) -> str:
        if match[1] is not None:
            name = match[1].strip()
            if not (value := self.env.get(name, "")).strip():
                self.unset_variables.setdefault(key_path, []).append(name)
            return value
        path = _ENV_REFERENCE_PATTERN.sub(
            lambda variable_match: self._resolve_reference(variable_match, key_path), match[2]
        ).strip()
        try:
            text = self.read_file(path).strip()
        except ConfigError as error:
            raise ConfigError(f"names the file {match[2]!r:.200}, which {error.detail}", key_path) from None
        if not text:
            self.empty_files.setdefault(key_path, []).append(match[0])
        return text


_STRING_PATTERN: Final = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT_OR_REFERENCE_PATTERN: Final = re.compile(
    rf"{_STRING_PATTERN}|(?P<comment>//[^\n]*|/\*[\s\S]*?(?:\*/|(?P<open>\Z)))|\{{env:(?P<variable>\w+)\}}"
)
_TRAILING_COMMA_PATTERN: Final = re.compile(rf"({_STRING_PATTERN})|,(?=\s*+[\]}}])")
_LITERAL_PATTERN: Final = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?|true|false")
_URL_KEY_PATTERN: Final = re.compile(rf'"(?:{URL_SETTING_PATTERN})"\s*:\s*\Z')
_MAX_URL_KEY_LENGTH: Final = 200
_TOKEN_PATTERN: Final = re.compile(rf"{_STRING_PATTERN}|[\[\]{{}},:]")


def to_strict_json(text: str, env: Mapping[str, str]) -> str:
    """Convert JSONC to plain JSON with the same line numbers.

    An unquoted `{env:NAME}` becomes the variable's number or boolean, or else a quoted reference, so that no
    variable can add structure.
    """

    def replace_jsonc_token(match: re.Match[str]) -> str:
        if match["comment"] and match["open"] is None:
            return re.sub(r"[^\n]", " ", match[0])
        if match["variable"]:
            value = env.get(match["variable"], "").strip()
            # `null` would discard a URL setting, so its reference is kept and rejected in substitution.
            is_url = _URL_KEY_PATTERN.search(
                match.string, max(0, match.start() - _MAX_URL_KEY_LENGTH), match.start()
            )
            return (
                value if _LITERAL_PATTERN.fullmatch(value) else f'"{match[0]}"' if value or is_url else "null"
            )
        return match[0]

    text = _COMMENT_OR_REFERENCE_PATTERN.sub(
        replace_jsonc_token, text.replace("\r\n", "\n").replace("\r", "\n")
    )
    return _TRAILING_COMMA_PATTERN.sub(lambda match: match[1] or " ", text)


def parse_json(strict_json: str) -> Any:
    """Parse `strict_json`; a blank file is `{}`. Raise a `ConfigError` that quotes none of the text."""
    try:
        return json.loads(strict_json) if strict_json.strip() else {}
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        error_message = (
            f"is not valid JSON: {cause}. Check the commas, double quotes and brackets before that column."
        )
        config_error = ConfigError(error_message, line=error.lineno)
    except RecursionError, ValueError:
        config_error = ConfigError("is nested too deeply, or contains an integer with too many digits.")
    # Raised outside the handler to have no `__context__`: a `JSONDecodeError` contains the file's text.
    raise config_error


def find_line_number(strict_json: str, key_path: KeyPath) -> int:
    """Return the line of the key at `key_path` in valid JSON, or of its nearest ancestor."""
    current_path: list[str | int] = []
    matched_depth = key_offset = 0
    previous_token: re.Match[str] | None = None
    for token in _TOKEN_PATTERN.finditer(strict_json):
        symbol = token[0]
        if symbol in ("{", "["):
            current_path.append("" if symbol == "{" else 0)
        elif symbol in ("}", "]"):
            current_path.pop()
        elif symbol == "," and isinstance(current_path[-1], int):
            current_path[-1] += 1
        elif symbol == ":" and previous_token:
            current_path[-1] = json.loads(previous_token[0])
            if len(current_path) >= matched_depth and tuple(current_path) == key_path[: len(current_path)]:
                matched_depth, key_offset = len(current_path), previous_token.start()
        previous_token = token
    return strict_json.count("\n", 0, key_offset) + 1


CODE_SOURCE_NAME: Final = "The config= dict"


class ConfigDocument(RedactedStruct, frozen=True):
    """A config file or the `config=` dict. `read_file` resolves its `{file:}`, and raises `ConfigError`."""

    name: str
    content: Any
    read_file: Callable[[str], str]
    text: str | None = None

    def make_error(self, error: ConfigError) -> InitError:
        """Return `error` as an `InitError` that names the file and line."""
        line = find_line_number(self.text, error.key_path) if self.text and error.key_path else error.line
        source = f"{self.name}, line {line}" if line else self.name
        if error.key_path:
            return InitError(f"{source}: {format_key_path(error.key_path)} {error.detail}")
        return InitError(f"{source}{': the file' if line else ''} {error.detail}")


def parse_document(
    name: str, text: str, env: Mapping[str, str], read_file: Callable[[str], str]
) -> ConfigDocument:
    """Parse the JSONC `text` of the config file `name`. Raise `ConfigError` if it is malformed."""
    strict_json = to_strict_json(text, env)
    return ConfigDocument(name, parse_json(strict_json), read_file, strict_json)
