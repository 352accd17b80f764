"""Locating a model's weights on disk."""

import threading

import pytest

import modelport as mp
from modelport.adapters.local.engine import locate_weights

CONFIG_FILE_NAMES = ("config.json", "tokenizer.json", "tokenizer_config.json")
SHARD_FILE_NAMES = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")


def find_weights(name):
    return locate_weights(str(name), {}, threading.Event())


def create_empty_files(directory, *file_names):
    for name in file_names:
        (directory / name).touch()
    return directory


def test_complete_directory_or_gguf_file_is_used_directly(tmp_path):
    assert (
        find_weights(create_empty_files(tmp_path, *CONFIG_FILE_NAMES, *SHARD_FILE_NAMES, "Q8.GGUF"))
        == tmp_path
    )
    assert find_weights(tmp_path / "Q8.GGUF") == tmp_path / "Q8.GGUF"


@pytest.mark.parametrize(
    ("files", "missing_name"),
    [
        (CONFIG_FILE_NAMES, r"\*.safetensors"),
        ((*CONFIG_FILE_NAMES, SHARD_FILE_NAMES[0]), "some of its weights"),
        (("config.json", "model.safetensors"), "tokenizer.json, tokenizer_config.json"),
    ],
)
def test_incomplete_directory_error_lists_missing_files(tmp_path, files, missing_name):
    with pytest.raises(mp.ModelNotFound, match=f"lacks {missing_name}"):
        find_weights(create_empty_files(tmp_path, *files))


@pytest.mark.parametrize(
    "name",
    ["./no-such", "/no/such", "~/no-such-model", "smol", "a/b/c", "a..b/c--d", "a/b.git", "a\0b", "x" * 5000],
)
def test_invalid_repository_name_is_not_sent_to_hub(name):
    with pytest.raises(mp.ModelNotFound, match="is not a directory or a repository"):
        find_weights(name)
