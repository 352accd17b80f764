"""Every example in README.md and docs/ runs, and every relative link resolves."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

from tests.support import pages
from tests.support.any_provider import OFFLINE_ENV, handle_any_request, make_provider_env
from tests.support.server import Server, respond_with_body

parametrize_pages = pytest.mark.parametrize("page", pages.MANUAL_PAGES, ids=lambda page: page.name)


def run_page_examples(page, tmp_path):
    """Run the examples of `page`. Return the completed process and the paths of non-loopback requests."""
    home_directory, working_directory = tmp_path / "home", tmp_path / "work"
    home_directory.mkdir()
    working_directory.mkdir()
    with Server(handle_any_request) as provider_server, Server(respond_with_body(status=403)) as proxy_server:
        env = {
            **OFFLINE_ENV,
            **make_provider_env(provider_server.url),
            **{
                f"XDG_{kind}_HOME": str(home_directory / kind)
                for kind in ("CONFIG", "DATA", "CACHE", "STATE")
            },
            # The proxy records requests of the page's subprocesses, which its audit hook does not cover.
            **dict.fromkeys(("http_proxy", "https_proxy"), proxy_server.url),
            "no_proxy": "127.0.0.1,localhost",
            "HOME": str(home_directory),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HF_HUB_OFFLINE": "1",
        }
        command = [sys.executable, "-P", pages.__file__, str(page)]
        process = subprocess.run(
            command,
            cwd=working_directory,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=110,
        )
        return process, [request.path for request in proxy_server.requests]


@parametrize_pages
def test_examples_and_commands_run(page, tmp_path):
    process, external_request_paths = run_page_examples(page, tmp_path)
    assert process.returncode == 0, process.stderr[-3000:]
    assert external_request_paths == []


@pytest.mark.parametrize(
    ("page_text", "expected_message"),
    [
        ("```python\nx = 1\n```\n\n```python\nassert x == 2\n```", 'page.md", line 6'),
        ("```python\ndef test_it():\n    raise KeyError('shown')\n```", "KeyError: 'shown'"),
        ("```sh\nmodelport no-such-command\n```", "from: modelport no-such-command"),
    ],
)
def test_failing_example_exits_with_status_1_and_reports_error(page_text, expected_message, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(page_text)
    process, _ = run_page_examples(page, tmp_path)
    assert process.returncode == 1
    assert expected_message in process.stderr


@parametrize_pages
def test_non_executed_code_blocks_compile(page):
    for block in pages.parse_code_blocks(page):
        if block.language == "py":
            assert block.compile_code().co_filename == str(page)


def read_text_without_code(page):
    return pages.CODE_FENCE_PATTERN.sub("", page.read_text(encoding="utf-8"))


def get_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    headings = re.findall(r"^#+ +(.*?) *$", read_text_without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@parametrize_pages
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", read_text_without_code(page))):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (
                anchor and target.suffix == ".md" and anchor not in get_anchors(target)
            ):
                broken_links.append(link)
    assert broken_links == []
