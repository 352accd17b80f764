import copy
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import modelport as mp
from modelport.domain.lru import LruCache
from modelport.domain.version import PACKAGE_VERSION

REPOSITORY_ROOT = Path(__file__).parents[2]


def test_model_name_splits_at_first_slash():
    assert mp.unwrap(mp.parse_model("openrouter/openai/gpt-5")) == mp.ModelRef("openrouter", "openai/gpt-5")


def test_record_stores_frozen_json_copy():
    arguments = {"paths": ["a"]}
    call = mp.ToolCall("1", "read", arguments)
    arguments["paths"].append("b")
    with pytest.raises(TypeError, match="thaw"):
        call.input["paths"].append("c")
    assert json.dumps(call.input) == '{"paths": ["a"]}'
    assert {call, copy.deepcopy(call)} == {mp.ToolCall("1", "read", mp.thaw(call.input))}


def test_circular_json_is_rejected():
    cyclic_schema = {}
    cyclic_schema["again"] = cyclic_schema
    with pytest.raises(mp.InvalidRequest, match="200 levels"):
        mp.Tool("t", "A tool.", cyclic_schema)


@pytest.mark.parametrize(
    ("build_part", "expected_hint"),
    [
        (lambda: mp.File("photo.png", "image/png"), "read_bytes"),
        (lambda: mp.File(b"x", "png"), "image/png"),
        (lambda: mp.user(mp.ToolCall("1", "read")), "must be str, Text, File, got ToolCall"),
    ],
)
def test_invalid_part_error_includes_hint(build_part, expected_hint):
    with pytest.raises(mp.InvalidRequest, match=expected_hint):
        build_part()


def test_lru_cache_evicts_by_count_and_weight():
    cache = LruCache(max_entries=2, max_weight=10)
    for key, weight in [("a", 1), ("b", 1), ("a", 1), ("c", 1), ("huge", 11)]:
        cache.get_value(key) or cache.put_value(key, key, weight)
    assert [cache.get_value(key) for key in ("b", "huge", "a", "c")] == [None, None, "a", "c"]
    cache.put_value("c", "c", 10)
    assert cache.get_value("a") is None


def test_user_agent_version_matches_package():
    assert (
        tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
        == PACKAGE_VERSION
    )


def test_dependency_lower_bounds_match_lockfile():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    locked_packages = tomllib.loads((REPOSITORY_ROOT / "uv.lock").read_text("utf-8"))["package"]
    requirements = {*group for group in (project["dependencies"], *project["optional-dependencies"].values())}
    lower_bounds = {re.sub(r"\[.*]", "", requirement) for requirement in requirements}  # Without extras.
    assert lower_bounds - {f"{package['name']}>={package['version']}" for package in locked_packages} == set()


def test_package_import_loads_no_other_modules():
    code = "import sys, modelport; print([m for m in sys.modules if m.startswith(('modelport.', 'attr'))])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_type_checker_rejects_swapped_ids(tmp_path):
    program_path = tmp_path / "swap.py"
    program_path.write_text(
        "from modelport.domain.ids import ANTHROPIC, ModelID, ModelRef\n"
        "ModelRef(ANTHROPIC, ModelID('claude'))\n"
        "ModelRef(ModelID('claude'), ANTHROPIC)\n"
    )
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--follow-imports=silent",
        f"--cache-dir={tmp_path}",
        str(program_path),
    ]
    mypy_output = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY_ROOT).stdout
    assert [line.split(":")[-3] for line in mypy_output.splitlines() if "[arg-type]" in line] == ["3", "3"]
