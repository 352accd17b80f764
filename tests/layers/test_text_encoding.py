"""Text files are decoded by their BOM or declared charset, or rejected."""

import pickle

import attrs
import pytest

import modelport as mp
from modelport.domain.text_encoding import decode_text
from modelport.domain.transforms.content import adapt_user_parts
from modelport.domain.wire.dialect import Dialect
from modelport.domain.wire.fields import parse_file_url

NON_ASCII_TEXT = "name\nMüller;Zürich €"


def convert_file_to_text(file):
    return adapt_user_parts((file,), Dialect(), [])[0].text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_utf8_and_bom_encodings_are_decoded(encoding):
    assert decode_text(NON_ASCII_TEXT.encode(encoding), "a.csv") == NON_ASCII_TEXT
    assert convert_file_to_text(mp.File(NON_ASCII_TEXT.encode(encoding), "text/csv")).endswith(
        f":\n{NON_ASCII_TEXT}"
    )
    history = (mp.user(NON_ASCII_TEXT),)
    assert mp.unwrap(mp.loads(mp.dumps(history).encode(encoding))) == history


def test_bom_overrides_charset():
    assert decode_text(NON_ASCII_TEXT.encode("utf-16"), "a.csv", "cp1252") == NON_ASCII_TEXT


@pytest.mark.parametrize(
    ("file_bytes", "charset", "expected_message"),
    [
        (NON_ASCII_TEXT.encode("cp1252"), None, "a.csv is not UTF-8 text: byte 0xFC on line 2"),
        ("name".encode("utf-16-le"), None, "without a byte order mark"),
        (b"name", "klingon", "unknown charset 'klingon'"),
        (b"name", "base64", "unknown charset 'base64'"),
    ],
)
def test_undecodable_bytes_raise_error_with_cause(file_bytes, charset, expected_message):
    with pytest.raises(mp.InvalidRequest, match=expected_message):
        decode_text(file_bytes, "a.csv", charset)


def test_decoded_file_round_trips_through_copy_pickle_and_storage():
    file = mp.File(NON_ASCII_TEXT.encode("cp1252"), 'text/csv; charset="Windows-1252"', "a.csv")
    assert (file.data, file.media_type) == (NON_ASCII_TEXT.encode(), "text/csv")
    assert attrs.evolve(file) == pickle.loads(pickle.dumps(file)) == file
    assert mp.unwrap(mp.loads(mp.dumps([mp.user(file)])))[0].parts == (file,)


def test_data_url_charset_is_applied():
    assert parse_file_url("data:text/plain;charset=latin-1;base64,/A==", "text/plain").data == "ü".encode()


def test_undeclared_encoding_of_a_file_is_rejected():
    with pytest.raises(mp.InvalidRequest, match=r"'a\.csv' is not UTF-8.*charset=cp1252"):
        convert_file_to_text(mp.File(NON_ASCII_TEXT.encode("cp1252"), "text/csv", "a.csv"))
