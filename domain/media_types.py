"""Detection of a file's media type from its content or its name."""

import re
from typing import Final
from urllib.parse import unquote, urlsplit

from .errors import InvalidRequest
from .http import mask_url
from .messages import File, is_url
from .text_encoding import decode_text
from .wire.dialect import OFFICE_FORMATS

PLAIN_TEXT_MEDIA_TYPE: Final = "text/plain"

# Detect by content: providers reject a JPEG that is labelled PNG, and `.ts` is more often code than video.
_MEDIA_TYPE_BY_SIGNATURE: Final = {
    rb"\x89PNG\r\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"....ftyphei[cx]": "image/heic",
    rb"....ftypm[is]f1": "image/heif",
    rb"\s*%PDF-\d": "application/pdf",
    rb"RIFF....WAVE": "audio/wav",
    rb"ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]": "audio/mpeg",
    rb"\xff[\xf1\xf9]": "audio/aac",
    rb"fLaC[\x00\x80]": "audio/flac",
    rb"OggS\x00": "audio/ogg",
    rb"\x00...ftypM4A": "audio/mp4",
    rb"\x00...ftypqt": "video/quicktime",
    rb"\x00...ftyp(?:iso|mp4|avc|M4V|dash)": "video/mp4",
    rb"\x1aE\xdf\xa3": "video/webm",
}
# `mimetypes` reads the system's MIME tables, so its results differ between hosts.
_MEDIA_TYPE_BY_EXTENSION: Final = {
    **{
        name: f"image/{name}"
        for name in ("png", "jpeg", "gif", "webp", "heic", "heif", "avif", "bmp", "tiff")
    },
    **{name: f"audio/{name}" for name in ("wav", "aac", "flac", "ogg", "opus", "aiff")},
    **{name: f"video/{name}" for name in ("mp4", "webm", "mpeg")},
    **{name: f"text/{name}" for name in ("csv", "html")},
    **{name: f"application/{name}" for name in ("pdf", "json", "xml")},
    **{extension: media_type for media_type, extension in OFFICE_FORMATS.items()},
    "jpg": "image/jpeg",
    "tif": "image/tiff",
    "svg": "image/svg+xml",
    "mp3": "audio/mpeg",
    "m4a": "audio/mp4",
    "aif": "audio/aiff",
    "oga": "audio/ogg",
    "mpg": "video/mpeg",
    "m4v": "video/mp4",
    "mov": "video/quicktime",
    "mkv": "video/x-matroska",
    "avi": "video/x-msvideo",
    "wmv": "video/x-ms-wmv",
    "flv": "video/x-flv",
    "3gp": "video/3gpp",
    "txt": PLAIN_TEXT_MEDIA_TYPE,
    "htm": "text/html",
    "md": "text/markdown",
}


def get_extension_media_type(name: str) -> str | None:
    """Return the media type of the extension of the file `name`, or `None` if it is unknown."""
    stem, _, extension = name.rpartition(".")
    return _MEDIA_TYPE_BY_EXTENSION.get(extension.lower()) if stem else None


def build_file_from_bytes(
    file_bytes: bytes, source: str, name: str, fallback_type: str | None = None
) -> File:
    """Return a file whose type is from the signature in `file_bytes`, else `fallback_type`, else plain text.

    Text is converted to UTF-8. Raises `InvalidRequest` with a message that starts with `source`.
    """
    if not file_bytes:
        raise InvalidRequest(f"{source} is empty.")
    matching_types = (
        media_type
        for signature, media_type in _MEDIA_TYPE_BY_SIGNATURE.items()
        if re.match(signature, file_bytes[:64], re.DOTALL)
    )
    file = File(file_bytes, next(matching_types, fallback_type or PLAIN_TEXT_MEDIA_TYPE), name)
    if not file.is_text:
        return file
    hint = "Attach text, a PNG, JPEG, GIF, WebP or HEIC image, a PDF, audio or video."
    try:
        text = decode_text(file_bytes, source)
    except InvalidRequest as error:
        raise InvalidRequest(f"{error} {hint}") from None
    if "\0" in text:
        raise InvalidRequest(f"{source} is not text or a supported media type. {hint}")
    return File(text.encode(), file.media_type, name)


def build_url_file(url: str, media_type: str | None = None) -> File:
    """Return a file for `url`, of `media_type` or of its extension's type. Raises `InvalidRequest`."""
    if not (isinstance(url, str) and is_url(url)):
        raise InvalidRequest(
            "url must be a string that starts with http://, https://, gs:// or s3://. "
            "For a local file, use File.from_path."
        )
    try:
        name = unquote(urlsplit(url).path.rpartition("/")[2])
    except ValueError:
        raise InvalidRequest(f"{mask_url(url)} is not a valid URL.") from None
    if (media_type := media_type or get_extension_media_type(name)) is None:
        raise InvalidRequest(
            f"{mask_url(url)} has no known file extension. Pass media_type, such as 'image/png'."
        )
    return File(url, media_type, name or None)
