"""Config from files or from code."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Final

from returns.result import Failure, Result, Success

from ..domain.config.parse import CODE_SOURCE_NAME, ConfigDocument, ConfigError, parse_document
from ..domain.config.records import Config
from ..domain.errors import InitError, InvalidRequest
from ..domain.jsonvalue import RedactedStruct
from .files import expand_home, get_xdg_directory
lazy from ..domain.config.merge import merge_documents
lazy from ..domain.text_encoding import decode_text


class FixedConfig(RedactedStruct, frozen=True):
    """Config from a dict `config` in `opencode.json`'s schema. `{env:...}` reads `env`; no file is read."""

    config: Mapping[str, Any] | None = None
    env: Mapping[str, str] | None = None

    def load(self) -> Result[Config, InitError]:
        """Validate `config` and return the result."""
        documents = (
            []
            if self.config in (None, {})
            else [ConfigDocument(CODE_SOURCE_NAME, self.config, _reject_file_reference)]
        )
        return merge_config(documents, self.env or {})


def merge_config(documents: Sequence[ConfigDocument], env: Mapping[str, str]) -> Result[Config, InitError]:
    """Merge `documents` into one config. If there are none, cattrs is not imported."""
    if not documents:
        return Success(Config())
    return merge_documents(documents, env)


def _reject_file_reference(_path: str) -> str:
    raise ConfigError("an isolated layer does not read. Use layers.live(), or pass the value itself.")


MAX_FILE_BYTES: Final = 16 * 1024 * 1024

_USER_FILE_NAMES: Final = ("modelport.json", "modelport.jsonc")
_PROJECT_FILE_NAMES: Final = (
    "opencode.json",
    "opencode.jsonc",
    ".opencode/opencode.json",
    ".opencode/opencode.jsonc",
    *_USER_FILE_NAMES,
)


class FileConfig(RedactedStruct, frozen=True):
    """Config files in increasing precedence: the user's file, `MODELPORT_CONFIG`, `project`, then `config`.

    A project's config can redirect API keys, so only explicitly named directories are searched.
    """

    config: Mapping[str, Any] | None
    project: str | os.PathLike[str] | None
    env: Mapping[str, str]

    def list_paths(self) -> list[Path]:
        """Return the paths that `load` reads, in order."""
        config_paths = _find_existing_files(get_xdg_directory("config", self.env), _USER_FILE_NAMES)
        for configured_path in (self.env.get("MODELPORT_CONFIG"), self.project):
            if configured_path:
                path = expand_home(os.fspath(configured_path), self.env)
                config_paths += (
                    _find_existing_files(path, _PROJECT_FILE_NAMES) if os.path.isdir(path) else [path]
                )
        return config_paths

    def load(self) -> Result[Config, InitError]:
        """Read and merge all config files, without caching."""
        documents = []
        for path in self.list_paths():
            read_file = partial(_read_relative_file, self.env, path.parent)
            try:
                documents.append(parse_document(str(path), _read_text(path), self.env, read_file))
            except ConfigError as error:
                return Failure(ConfigDocument(str(path), None, read_file).make_error(error))
        if self.config not in (None, {}):
            documents.append(make_code_document(CODE_SOURCE_NAME, self.config, self.env))
        return merge_config(documents, self.env)


def make_code_document(source_name: str, config: Any, env: Mapping[str, str]) -> ConfigDocument:
    """Return `config` as a document whose `{file:...}` paths are relative to the current directory."""
    return ConfigDocument(source_name, config, partial(_read_relative_file, env, Path()))


def _read_relative_file(env: Mapping[str, str], directory: Path, path: str) -> str:
    return _read_text(directory / expand_home(path, env))


def _find_existing_files(directory: Path, file_names: tuple[str, ...]) -> list[Path]:
    return [directory / name for name in file_names if os.path.lexists(directory / name)]


def _read_text(path: Path) -> str:
    """Read UTF-8, or the encoding that a BOM declares. Raises `ConfigError`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) <= MAX_FILE_BYTES:
            return decode_text(content, "")
        reason = f"is larger than {MAX_FILE_BYTES >> 20} MB. Check that it is the right file."
    except InvalidRequest as error:
        reason = str(error).lstrip()
    except (OSError, ValueError) as error:
        reason = f"cannot be read: {getattr(error, 'strerror', error)}. Check the path and its permissions."
    raise ConfigError(reason)
