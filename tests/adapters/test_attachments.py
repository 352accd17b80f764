"""`File.from_path` and `File.from_url`."""

import pytest

import modelport as mp
from modelport.adapters.attachments import MAX_ATTACHMENT_BYTES

JPEG_BYTES = b"\xff\xd8\xff\xe0\x00\x10JFIF"
DOCX_MEDIA_TYPE = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("photo.png", JPEG_BYTES, "image/jpeg"),
        ("scan", b"%PDF-1.7\n", "application/pdf"),
        ("table.CSV", b"a,b\n", "text/csv"),
        ("main.ts", b"let a = 1\n", "text/plain"),
        ("report.docx", b"PK\x03\x04\x00", DOCX_MEDIA_TYPE),
    ],
)
def test_from_path_detects_the_media_type(tmp_path, name, content, expected):
    path = tmp_path / name
    path.write_bytes(content)
    assert mp.File.from_path(path) == mp.File.from_path(str(path)) == mp.File(content, expected, name)


def test_from_path_converts_text_to_utf8(tmp_path):
    path = tmp_path / "names.csv"
    path.write_text("Müller", encoding="utf-16")
    assert mp.File.from_path(path).data == "Müller".encode()
    path.write_text("Müller", encoding="cp1252")
    assert mp.File.from_path(path, media_type="text/csv; charset=cp1252").data == "Müller".encode()


@pytest.mark.parametrize(
    ("size_bytes", "message"),
    [(None, "Cannot read"), (0, "is empty"), (8, "Attach text"), (MAX_ATTACHMENT_BYTES + 1, "50 MB")],
)
def test_from_path_rejects_invalid_files(tmp_path, size_bytes, message):
    path = tmp_path / "data.bin"
    if size_bytes is not None:
        with path.open("wb") as file:
            file.truncate(size_bytes)
    with pytest.raises(mp.InvalidRequest, match=message):
        mp.File.from_path(path)


def test_from_path_rejects_a_value_that_is_not_a_path():
    with pytest.raises(mp.InvalidRequest, match="got NoneType"):
        mp.File.from_path(None)


def test_from_url_uses_the_extension_of_the_path():
    url = "https://example.com/my%20photo.JPG?format=a.pdf#top"
    assert mp.File.from_url(url) == mp.File(url, "image/jpeg", "my photo.JPG")
    assert mp.File.from_url("gs://bucket/42", media_type="application/pdf").modality == "pdf"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("https://example.com/png", "Pass media_type"),
        ("photo.png", "from_path"),
        ("https://[a/b.png", "valid URL"),
    ],
)
def test_from_url_rejects_invalid_urls(url, message):
    with pytest.raises(mp.InvalidRequest, match=message):
        mp.File.from_url(url)
