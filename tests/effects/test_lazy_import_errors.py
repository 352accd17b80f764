"""Lazy imports in a process that has no free file descriptor."""

import subprocess
import sys

import pytest

SCRIPT_TEMPLATE = """
import contextlib, os, resource
import modelport as mp
from modelport.testing import ScriptedModel

llm = mp.LLM(ScriptedModel(then="Done.").layer())
mp.unwrap(llm.generate("Hello"))
resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
with contextlib.suppress(OSError):
    while True:
        os.dup(1)
try:
    mp.unwrap({expression})
except mp.APIError as error:
    print(error.retryable, "file descriptors" in error.message)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="RLIMIT_NOFILE is specific to POSIX.")
@pytest.mark.parametrize("expression", ['llm.run("Hello")', 'next(llm.map(["Hello"]))'])
def test_descriptor_exhaustion_is_retryable_error(expression):
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT_TEMPLATE.format(expression=expression)], capture_output=True, text=True
    )
    assert process.stdout == "True True\n", process.stderr
