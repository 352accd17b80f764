"""The list of recently used models, in a file or in memory."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from returns.result import Failure, Result, Success

from ..domain.errors import InitError
from ..domain.ids import ModelRef
from ..domain.jsonvalue import RedactedStruct
from ..domain.storage.recent import NewerFormatError, dump_recent_models, load_recent_models, promote_model
from .files import get_xdg_directory, lock_file, write_atomically


class FileRecentStore(RedactedStruct, frozen=True):
    """`model.json` in the XDG state directory, which processes share."""

    env: Mapping[str, str]

    @property
    def path(self) -> Path:
        """The path of `model.json`."""
        return get_xdg_directory("state", self.env) / "model.json"

    def load(self) -> tuple[ModelRef, ...]:
        """Return the models, newest first, or an empty tuple if the file cannot be read."""
        try:
            return load_recent_models(self.path.read_bytes())
        except OSError, NewerFormatError:
            return ()

    def remember(self, model: ModelRef) -> Result[None, InitError]:
        """Move `model` to the front, under a file lock so that concurrent updates are not lost."""
        path = self.path
        try:
            with lock_file(path):
                recent_models = load_recent_models(path.read_bytes()) if path.exists() else ()
                write_atomically(path, dump_recent_models(promote_model(recent_models, model)))
        except NewerFormatError:
            return Failure(InitError(f"{path} is from a later modelport. Upgrade, or delete the file."))
        except OSError as error:
            hint = "Check its permissions, or set XDG_STATE_HOME to a writable directory."
            return Failure(InitError(f"{path} cannot be written: {error.strerror or error}. {hint}"))
        return Success(None)


class MemoryRecentStore:
    """An in-memory list of recently used `models`, with the lifetime of its layer."""

    def __init__(self, models: Iterable[ModelRef] = ()) -> None:
        self.models = tuple(models)

    def load(self) -> tuple[ModelRef, ...]:
        """Return the models, newest first."""
        return self.models

    def remember(self, model: ModelRef) -> Result[None, InitError]:
        """Move `model` to the front."""
        self.models = promote_model(self.models, model)
        return Success(None)
