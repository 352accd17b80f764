"""The API reference matches the docstrings."""

import runpy

import modelport as mp
from tests.support.pages import REPOSITORY_ROOT

SCRIPT_GLOBALS = runpy.run_path(str(REPOSITORY_ROOT / "scripts" / "api_reference.py"))


def test_api_reference_is_current():
    page_text = SCRIPT_GLOBALS["PAGE_PATH"].read_text(encoding="utf-8")
    assert page_text == SCRIPT_GLOBALS["render_page"](), "Run `python scripts/api_reference.py`."


def test_api_reference_lists_every_public_class_and_client_method():
    page_text = SCRIPT_GLOBALS["render_page"]()
    class_names = [name for name in mp.__all__ if isinstance(getattr(mp, name), type)]
    method_names = [f"LLM.{name}" for name in dir(mp.LLM) if not name.startswith("_")]
    assert [name for name in class_names + method_names if f"# `{name}`\n" not in page_text] == []
