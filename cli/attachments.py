"""Conversion of files and piped input to message parts. Unsupported input is rejected."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..adapters.attachments import MAX_ATTACHMENT_BYTES, read_file
from ..domain.errors import InvalidRequest
from ..domain.http import mask_url
from ..domain.media_types import build_file_from_bytes, build_url_file
from ..domain.messages import File, is_url


def read_attachments(names: Iterable[str]) -> list[File]:
    """Return the parts for the paths and URLs in `names`. Raises `InvalidRequest`."""
    files, total_bytes = [], 0
    for name in names:
        file = _build_url_file(name) if is_url(name) else as_file(read_file(name), name)
        files.append(file)
        if (total_bytes := total_bytes + len(file.data)) > MAX_ATTACHMENT_BYTES:
            raise InvalidRequest(
                f"With {name}, the attachments exceed the limit of {MAX_ATTACHMENT_BYTES >> 20} MB in total."
            )
    return files


def as_file(content: bytes, name: str) -> File:
    """Convert `content` to a media file of a known type, or to UTF-8 text. Raises `InvalidRequest`."""
    return build_file_from_bytes(content, name, Path(name).name)


def _build_url_file(url: str) -> File:
    with suppress(InvalidRequest):
        if (file := build_url_file(url)).modality not in ("text", "other"):
            return file
    raise InvalidRequest(
        f"{mask_url(url)} does not have the extension of an image, PDF, audio or video file. "
        "Download it, and attach the file."
    )
