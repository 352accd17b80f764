"""The conversations in the state directory, and the pointer to the last one for `--continue`."""

import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Final

import click

from ..adapters.files import get_xdg_directory, write_atomically
from ..adapters.recent import FileRecentStore
from ..domain.config.records import is_flag_enabled
from ..domain.errors import InvalidRequest, ModelportError
from ..domain.messages import Message
from ..layers.layer import Layer
from .output import print_diagnostic
lazy from .conversation import load_conversation, save_conversation

_POINTER_FILE_NAME: Final = "last"
# Each `run` without a conversation replaces this file, so scripts accumulate no prompts on disk.
_LAST_RUN_FILE_NAME: Final = "last-run.json"


class ConversationStore:
    """The running command's conversation directory. With `no_save`, nothing in it is written."""

    def __init__(self, no_save: bool = False) -> None:
        layer: Layer = click.get_current_context().obj()
        # A layer with in-memory state, such as `isolated()`, has no directory.
        has_directory = isinstance(layer.recent, FileRecentStore)
        self._directory = get_xdg_directory("state", layer.env) / "conversations"
        self._is_readable = has_directory
        self.is_writable = has_directory and not (no_save or is_flag_enabled(layer.env, "MODELPORT_NO_SAVE"))

    def find_last_path(self, conversation: str | None) -> str:
        """Return the last conversation's path. Raises `InvalidRequest`, also if `conversation` is set."""
        if conversation is not None:
            raise InvalidRequest("Pass either --continue or --conversation, not both.")
        pointer_path = self._directory / _POINTER_FILE_NAME
        if not (self._is_readable and pointer_path.is_file()):
            raise InvalidRequest("There is no conversation to continue. Start one without --continue.")
        path = os.fsdecode(pointer_path.read_bytes())
        if not os.path.isfile(path):
            raise InvalidRequest(f"The last conversation, {path}, no longer exists. Omit --continue.")
        return path

    def resume_last_conversation(self, conversation: str | None) -> str:
        """Return the last conversation's path. The last-run file is copied, because later runs replace it."""
        path = self.find_last_path(conversation)
        if not self.is_writable:
            raise InvalidRequest("--continue saves the conversation. Omit --no-save and MODELPORT_NO_SAVE.")
        if Path(path) != self._directory / _LAST_RUN_FILE_NAME:
            return path
        copy_path = Path(self.make_path())
        save_conversation(copy_path, load_conversation(Path(path)))
        self.set_last_path(copy_path)
        return str(copy_path)

    def make_path(self) -> str:
        """Create the private directory, and return an unused path in it."""
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return str(self._directory / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.json")

    def set_last_path(self, path: Path, messages: Sequence[Message] | None = None) -> None:
        """Store `path` for `--continue`, after writing any `messages` to it. Print a warning on failure."""
        if not self.is_writable:
            return
        pointer_path = self._directory / _POINTER_FILE_NAME
        try:
            if messages is not None:
                save_conversation(path, messages)
            if not (pointer_path.is_file() and pointer_path.read_bytes() == os.fsencode(path)):
                write_atomically(pointer_path, os.fsencode(path))
        except OSError, ModelportError:
            print_diagnostic(
                f"Warning: --continue cannot resume this conversation: {self._directory} is not writable. "
                "Set XDG_STATE_HOME, or pass --no-save."
            )

    def save_run(self, messages: Sequence[Message]) -> None:
        """Replace the last-run file with `messages`."""
        self.set_last_path(self._directory / _LAST_RUN_FILE_NAME, messages)
