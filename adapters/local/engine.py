"""Download and loading of the local model's weights. A process caches one loaded model."""

import os
import re
import threading
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final

from attrs import field, frozen
lazy from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
lazy from huggingface_hub.utils.tqdm import tqdm
lazy from mistralrs import ChatCompletionRequest, Runner, Which

from ...domain.errors import Aborted, APIError, InitError, ModelNotFound
from ...domain.providers.state import DEFAULT_LOCAL_MODEL, LOCAL_INSTALL_COMMAND

_REPOSITORY_PATTERN: Final = re.compile(r"\w+([.-]\w+)*/(?=.{1,96}$)\w+([.-]\w+)*(?<!\.git)", re.ASCII)
_REQUIRED_FILE_PATTERNS: Final = ("config.json", "tokenizer.json", "tokenizer_config.json", "*.safetensors")
# Only top-level data files: no pickles, code, or duplicate weights in another format.
_DOWNLOADED_FILE_PATTERN: Final = re.compile(r"[^/]+\.(json|jinja)|model[^/]*\.safetensors")
_SHARD_PATTERN: Final = re.compile(r"-of-(\d+)\.safetensors$")
_MODEL_NAME_HINT: Final = (
    f"Name a Hugging Face repository (local/{DEFAULT_LOCAL_MODEL}), a directory (local/./my-model) "
    "or a .gguf file."
)


def locate_weights(model_name: str, env: Mapping[str, str], stop_event: threading.Event) -> Path:
    """Return a model directory or GGUF file. Download a repository only if its cache is incomplete."""
    try:
        path = Path(model_name).expanduser()
        path_exists = path.exists()
    except OSError, RuntimeError, ValueError:
        path_exists = False
    if path_exists:
        return _validate_model_path(path.absolute(), model_name)
    if not _REPOSITORY_PATTERN.fullmatch(model_name):
        raise ModelNotFound(
            f"The local model {model_name!r:.200} is not a directory or a repository. {_MODEL_NAME_HINT}"
        )
    return _find_cached_model(model_name, env) or _validate_model_path(
        _download_model(model_name, env, stop_event), model_name
    )


def _validate_model_path(path: Path, model_name: str) -> Path:
    if path.is_file() and path.suffix.lower() == ".gguf":
        return path
    if missing_files := _find_missing_files(path):
        raise ModelNotFound(
            f"The local model {model_name!r:.200} lacks {', '.join(missing_files)}. {_MODEL_NAME_HINT}"
        )
    return path


def _find_missing_files(directory: Path) -> list[str]:
    missing_files = [pattern for pattern in _REQUIRED_FILE_PATTERNS if not any(directory.glob(pattern))]
    shard_counts = [
        int(match[1])
        for file in directory.glob("*.safetensors")
        if (match := _SHARD_PATTERN.search(file.name))
    ]
    return (
        [*missing_files, "some of its weights"]
        if shard_counts and len(shard_counts) < max(shard_counts)
        else missing_files
    )


def _find_cached_model(model_name: str, env: Mapping[str, str]) -> Path | None:
    config_path = try_to_load_from_cache(model_name, "config.json", cache_dir=env.get("HF_HUB_CACHE"))
    return (
        Path(config_path).parent
        if isinstance(config_path, str) and not _find_missing_files(Path(config_path).parent)
        else None
    )


def _download_model(model_name: str, env: Mapping[str, str], stop_event: threading.Event) -> Path:
    """Download each file on this thread, because the hub's thread pool would delay interpreter exit."""
    hub_options: dict[str, Any] = {"endpoint": env.get("HF_ENDPOINT"), "token": env.get("HF_TOKEN")}
    try:
        repository_files = HfApi(**hub_options).model_info(model_name).siblings or ()
        # Download the weights last, so that a directory that contains them is complete.
        file_names = sorted(
            (
                entry.rfilename
                for entry in repository_files
                if _DOWNLOADED_FILE_PATTERN.fullmatch(entry.rfilename)
            ),
            key=_is_weights_file,
        )
        paths = [
            hf_hub_download(
                model_name,
                file_name,
                cache_dir=env.get("HF_HUB_CACHE"),
                tqdm_class=_make_progress_class(stop_event),
                **hub_options,
            )
            for file_name in (file_names if any(map(_is_weights_file, file_names)) else ())
        ]
    except Aborted:
        raise
    except Exception as error:  # The hub raises HTTP errors, OS errors and its own exception types.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            reason = "is not on the model hub, or needs a token in HF_TOKEN"
            raise ModelNotFound(f"The local model {model_name!r:.200} {reason}. {_MODEL_NAME_HINT}") from None
        raise APIError(
            f"The local model {model_name!r:.200} could not be downloaded ({type(error).__name__}). "
            "Check the network, the free disk space and HF_HUB_OFFLINE, or name a directory that contains "
            "the model."
        ) from None
    if not paths:
        raise ModelNotFound(
            f"The repository {model_name!r:.200} has no safetensors weights. {_MODEL_NAME_HINT}"
        )
    return Path(paths[0]).parent


def _is_weights_file(file_name: str) -> bool:
    return file_name.endswith(".safetensors")


def _make_progress_class(stop_event: threading.Event) -> Any:
    """Return a progress bar class that checks `stop_event`. The hub has no other cancellation hook."""

    class AbortableProgressBar(tqdm):
        monitor_interval = 0  # Its thread would outlive the download.

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": False})  # type: ignore[no-untyped-call]

        def update(self, n: Any = 1) -> Any:
            if stop_event.is_set():
                raise Aborted()
            return super().update(n)

    return AbortableProgressBar


@frozen
class LoadedModel:
    """A loaded model and its mistral.rs `runner`. Its memory is freed when its last reply ends."""

    path: Path
    runner: Any
    template_has_tools: bool
    _send_lock: threading.Lock = field(init=False, factory=threading.Lock)

    def stream_chunks(self, arguments: Mapping[str, Any]) -> Iterator[Any]:
        """Return a reply's chunk iterator, which stops when garbage-collected. Only the send is locked."""
        request = ChatCompletionRequest(model="default", stream=True, **arguments)
        with self._send_lock:
            chunks: Iterator[Any] = self.runner.send_chat_completion_request(request)
        return chunks


class _ModelLoader:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loaded_model: LoadedModel | None = None
        self._pid: int | None = None

    def load_model(self, model_name: str, env: Mapping[str, str], stop_event: threading.Event) -> LoadedModel:
        """Return the model `model_name`, loading it and unloading the previous one if they differ."""
        if not (find_spec("mistralrs") and find_spec("huggingface_hub")):
            raise InitError(f"The local model needs the `local` extra. Run: {LOCAL_INSTALL_COMMAND}")
        if self._pid not in (None, os.getpid()):
            raise InitError(
                "The local model's threads do not exist after a fork. Start worker processes with `spawn`, "
                "or fork before the first local call."
            )
        path = locate_weights(model_name, env, stop_event)
        with self._lock:
            if stop_event.is_set():
                raise Aborted()
            if self._loaded_model is None or self._loaded_model.path != path:
                self._pid, self._loaded_model = os.getpid(), None
                self._loaded_model = LoadedModel(path, _create_runner(path), _has_tool_template(path))
            return self._loaded_model


load_model = _ModelLoader().load_model


def _create_runner(path: Path) -> Any:
    with _suppress_engine_logs():
        is_gguf = path.is_file()
        model_selector: Any = Which.GGUF(str(path.parent), path.name) if is_gguf else Which.Plain(str(path))
        try:
            return Runner(model_selector, token_source="none")
        except BaseException as error:  # A panic in the engine is not an `Exception`.
            raise InitError(
                f"The local model in {path} could not be loaded: {error!s:.500}. "
                "Use a complete chat model whose architecture mistral.rs supports."
            ) from None


@contextmanager
def _suppress_engine_logs() -> Generator[None]:
    """Set RUST_LOG to `off`. mistral.rs reads it at startup, and otherwise logs to standard output."""
    previous_level = os.environ.get("RUST_LOG")
    os.environ["RUST_LOG"] = "off"
    try:
        yield
    finally:
        if previous_level is None:
            del os.environ["RUST_LOG"]
        else:
            os.environ["RUST_LOG"] = previous_level


def _has_tool_template(path: Path) -> bool:
    """Return whether the chat template supports tools. It is `False` for GGUF, whose template is not read."""
    template_paths = (path / "chat_template.jinja", path / "tokenizer_config.json")
    return any(
        template_path.is_file() and b"tool_calls" in template_path.read_bytes()
        for template_path in template_paths
    )
