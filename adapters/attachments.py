"""Loading of local files into message parts, up to a size limit."""

import os
from pathlib import Path
from typing import BinaryIO, Final

from ..domain.errors import InvalidRequest
from ..domain.media_types import build_file_from_bytes, get_extension_media_type
from ..domain.messages import File

MAX_ATTACHMENT_BYTES: Final = 50 * 1024 * 1024


def load_file(path: object, media_type: str | None) -> File:
    """Read `path` into a `File`. If `media_type` is `None`, detect it from the content and the extension."""
    if not isinstance(path, (str, os.PathLike)):
        raise InvalidRequest(f"`path` must be a string or a Path, got {type(path).__name__}.")
    file_path = os.fsdecode(path)
    content, file_name = read_file(file_path), Path(file_path).name
    if media_type is not None:
        return File(content, media_type, file_name)
    return build_file_from_bytes(content, file_path, file_name, get_extension_media_type(file_name))


def read_file(path: str) -> bytes:
    """Read the file `path`. Raise `InvalidRequest` if it is unreadable or exceeds `MAX_ATTACHMENT_BYTES`."""
    try:
        with open(path, "rb") as file:
            return read_stream(file, path)
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None


def read_stream(stream: BinaryIO, source_name: str) -> bytes:
    """Read `stream` to EOF. Raise `InvalidRequest` if it exceeds `MAX_ATTACHMENT_BYTES`."""
    content = stream.read(MAX_ATTACHMENT_BYTES + 1)
    if len(content) > MAX_ATTACHMENT_BYTES:
        raise InvalidRequest(
            f"{source_name} exceeds the limit of {MAX_ATTACHMENT_BYTES >> 20} MB. Send a part of it."
        )
    return content
