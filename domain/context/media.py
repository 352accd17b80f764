"""The size of a file in the units that providers limit and charge for, read from its header."""

import re
import zlib
from itertools import islice
from math import prod
from struct import error as StructError, unpack_from
from typing import Final

_JPEG_FRAME_MARKERS: Final = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MAX_JPEG_SEGMENTS: Final = 1024
_PDF_PAGE_PATTERN: Final = re.compile(rb"/Type\s{0,8}/Page\b")
_OBJECT_STREAM_PATTERN: Final = re.compile(rb"/Type\s{0,8}/ObjStm\b.{0,400}?stream\r?\n", re.DOTALL)
_MAX_OBJECT_STREAMS: Final = 2048
_MAX_DECOMPRESSED_BYTES: Final = 32 << 20
_MAX_STREAM_BYTES: Final = 1 << 20
_SPEECH_BYTES_PER_S: Final = 4000


def read_image_dimensions(image_data: bytes) -> tuple[int, ...]:
    """Return the pixel dimensions of a PNG, GIF, JPEG or WebP image, or `()` for other or truncated data."""
    try:
        return _unpack_dimensions(image_data)
    except StructError:
        return ()


def count_image_pixels(image_data: bytes) -> int | None:
    """Return the pixel count of a PNG, GIF, JPEG or WebP image, or `None` for other data."""
    dimensions = read_image_dimensions(image_data)
    return prod(dimensions) if dimensions else None


def count_pdf_pages(pdf_bytes: bytes) -> int | None:
    """Count the page objects, including compressed ones. Return `None` if none is found (encryption)."""
    page_count = len(_PDF_PAGE_PATTERN.findall(pdf_bytes))
    remaining_bytes = _MAX_DECOMPRESSED_BYTES
    for match in islice(_OBJECT_STREAM_PATTERN.finditer(pdf_bytes), _MAX_OBJECT_STREAMS):
        decompressed_bytes = _decompress_stream(
            memoryview(pdf_bytes)[match.end() : match.end() + _MAX_STREAM_BYTES], remaining_bytes
        )
        page_count += len(_PDF_PAGE_PATTERN.findall(decompressed_bytes))
        remaining_bytes -= len(decompressed_bytes)
        if remaining_bytes <= 0:
            break
    return page_count or None


def estimate_audio_seconds(audio_bytes: bytes) -> float:
    """Return the duration: exact for WAV, otherwise assuming 32 kbit/s, which usually overestimates."""
    byte_rate = int.from_bytes(audio_bytes[28:32], "little") if audio_bytes[8:16] == b"WAVEfmt " else 0
    return len(audio_bytes) / (byte_rate or _SPEECH_BYTES_PER_S)


def _unpack_dimensions(image_data: bytes) -> tuple[int, ...]:
    if image_data.startswith(b"\x89PNG") and image_data[12:16] == b"IHDR":
        return unpack_from(">II", image_data, 16)
    if image_data.startswith(b"GIF8"):
        return unpack_from("<HH", image_data, 6)
    if image_data.startswith(b"\xff\xd8"):
        return _unpack_jpeg_dimensions(image_data)
    match image_data[8:16]:
        case b"WEBPVP8 ":
            return tuple(size & 0x3FFF for size in unpack_from("<HH", image_data, 26))
        case b"WEBPVP8L":
            [bits] = unpack_from("<I", image_data, 21)
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case b"WEBPVP8X":
            return tuple(int.from_bytes(size, "little") + 1 for size in unpack_from("3s3s", image_data, 24))
    return ()


def _unpack_jpeg_dimensions(image_data: bytes) -> tuple[int, ...]:
    offset = 2
    for _ in range(_MAX_JPEG_SEGMENTS):
        prefix, marker, segment_length = unpack_from(">BBH", image_data, offset)
        if prefix != 0xFF:
            break
        if marker in _JPEG_FRAME_MARKERS:
            return unpack_from(">HH", image_data, offset + 5)
        offset += 1 if marker == 0xFF else 2 + segment_length
    return ()


def _decompress_stream(compressed_bytes: memoryview, limit_bytes: int) -> bytes:
    try:
        return zlib.decompressobj().decompress(compressed_bytes, limit_bytes)
    except zlib.error:
        return b""
