"""Strict decoding of user-supplied bytes: no encoding heuristics and no replacement characters."""

from typing import Final
lazy import json
lazy from email.message import Message

from .errors import InvalidRequest

_BOM_ENCODINGS: Final = frozenset({"utf-8-sig", "utf-16", "utf-32"})


def detect_encoding(encoded_text: bytes | bytearray, source: str, charset: str | None = None) -> str:
    """Return the encoding of the BOM in the first 4 bytes of `encoded_text`, else `charset`, else UTF-8.

    Raises `InvalidRequest` with a message that starts with `source`, such as a file name.
    """
    detected_encoding = json.detect_encoding(encoded_text)
    encoding = detected_encoding if detected_encoding in _BOM_ENCODINGS else charset or "utf-8"
    # Without a BOM, UTF-16 text in the ASCII range is also valid UTF-8, with a NUL beside each character.
    if not charset and detected_encoding != encoding:
        raise InvalidRequest(
            f"{source} is not UTF-8 text: it starts with NUL bytes, like binary data or UTF-16 without a "
            "byte order mark. Save it as UTF-8."
        )
    return encoding


def decode_text(encoded_text: bytes | bytearray, source: str, charset: str | None = None) -> str:
    """Decode `encoded_text` by its BOM, else by `charset`, else as UTF-8. The result has no BOM.

    Raises `InvalidRequest` with a message that starts with `source`, such as a file name.
    """
    encoding = detect_encoding(encoded_text, source, charset)
    try:
        return encoded_text.decode(encoding)
    except UnicodeDecodeError as error:
        line_number = error.object[: error.start].count(b"\n") + 1
        error_detail = (
            f"is not {encoding.removesuffix('-sig').upper()} text: byte 0x{error.object[error.start]:02X} "
            f"on line {line_number} is invalid"
        )
    except LookupError, ValueError:
        error_detail = f"declares the unknown charset {encoding!r:.40}"
    raise InvalidRequest(f"{source} {error_detail}. Save it as UTF-8.")


def parse_charset(media_type: str) -> str | None:
    """Return the `charset` parameter of `media_type`, or `None` if it has none."""
    if ";" not in media_type:
        return None
    header = Message()
    header["content-type"] = media_type
    return header.get_content_charset() or None
