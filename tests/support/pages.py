"""Parses the manual's code blocks. As a script, it executes one page in the current directory."""

import ast
import asyncio
import inspect
import ipaddress
import re
import subprocess
import sys
import textwrap
import types
from dataclasses import dataclass
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
MANUAL_PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
CODE_FENCE_PATTERN = re.compile(r"^([ \t]*)(`{3,})(\w*)[^\n]*\n(.*?)^\1\2[ \t]*$", re.MULTILINE | re.DOTALL)
# `echo` and `printf` produce the standard input of the commands that follow them.
_COMMAND_PATTERN = re.compile(r"(modelport|echo|printf) ")
# These commands require user input or install a package, so only their arguments are validated.
_SKIPPED_COMMAND_PATTERN = re.compile(r"\bmodelport (auth login|plugin install)\b")
_CURL_AUDIT_EVENT = "libcurl.open"


@dataclass
class CodeBlock:
    page: Path
    line: int
    language: str
    text: str

    def compile_code(self):
        """Compile the block with the page's name and line numbers, for tracebacks."""
        source = "\n" * self.line + self.text
        return compile(source, str(self.page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)

    def list_commands(self):
        lines = self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else ()
        return [_adapt_command_for_ci(line) for line in lines if _COMMAND_PATTERN.match(line)]


def _adapt_command_for_ci(command):
    return _SKIPPED_COMMAND_PATTERN.sub(r"\g<0> --help", command)


def parse_code_blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        CodeBlock(page, text.count("\n", 0, match.start()) + 1, match[3], textwrap.dedent(match[4]))
        for match in CODE_FENCE_PATTERN.finditer(text)
    ]


def _reject_non_loopback_connection(event, arguments):
    if event in ("socket.getaddrinfo", _CURL_AUDIT_EVENT):
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "localhost") and not _is_loopback(host):
        raise PermissionError(f"The page connected to {host}; only loopback addresses are allowed.")


def _is_loopback(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _audit_libcurl():
    """Audit libcurl connections: it opens its own sockets, and an isolated layer ignores the proxy."""
    from modelport.adapters.http.curl import asynchronous, blocking

    def wrap_with_audit(send_request):
        def send_with_audit(backend, parsed_url, *args):
            sys.audit(_CURL_AUDIT_EVENT, parsed_url.host)
            return send_request(backend, parsed_url, *args)

        return send_with_audit

    for backend in (blocking.BlockingCurlBackend, asynchronous.AsyncCurlBackend):
        backend.send_request = wrap_with_audit(backend.send_request)


def execute_page(page):
    """Run the Python blocks of `page` in one namespace, and its shell commands, in document order."""
    sys.addaudithook(_reject_non_loopback_connection)
    _audit_libcurl()
    # Replace `__main__`, so that pickle and annotations resolve the classes that the page defines.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    for block in parse_code_blocks(page):
        if block.language == "python" and inspect.iscoroutine(
            block_result := eval(block.compile_code(), vars(module))
        ):
            asyncio.run(block_result)
        for command in block.list_commands():
            if exit_code := subprocess.call(["bash", "-o", "pipefail", "-c", command]):
                sys.exit(f"{page}:{block.line}: exit code {exit_code} from: {command}")
    # Run the test functions that the page defines, except those that require fixtures.
    for name, test_function in list(vars(module).items()):
        if (
            name.startswith("test_")
            and inspect.isfunction(test_function)
            and not inspect.signature(test_function).parameters
        ):
            test_function()


if __name__ == "__main__":
    execute_page(Path(sys.argv[1]))
