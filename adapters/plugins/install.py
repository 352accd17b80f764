"""Installation of a plugin into the running environment, only at the user's request."""

import importlib
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import Final

from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ...domain.errors import InitError
from ...domain.http import mask_url

_INSTALL_TIMEOUT_S: Final = 600
_MAX_ERROR_LINES: Final = 8


def install_missing_plugins(requirements: Sequence[str], env: Mapping[str, str]) -> list[InitError]:
    """Install each missing `modelport-...` package in a config's `plugin` list, and return the errors.

    Other names are ignored: OpenCode lists npm packages there, whose names are untrusted on PyPI.
    """
    errors = []
    for requirement in requirements:
        name_match = re.match(r"modelport[-_][\w.-]+", requirement.strip(), re.IGNORECASE)
        if name_match and not any(distributions(name=name_match[0])):
            install_result = install_plugin(requirement, env)
            if not is_successful(install_result):
                errors.append(install_result.failure())
    return errors


def install_plugin(requirement: str, env: Mapping[str, str] | None = None) -> Result[None, InitError]:
    """Install the package `requirement` (a name, path or URL) with pip, or with uv if pip is missing.

    Block until the installer exits; clients created afterwards load its plugins. `env` is the installer's
    environment (default: this process's). Return `Success(None)`, or `Failure(InitError)` if it fails.
    """
    requirement = requirement.strip()
    masked_requirement = f"{mask_url(requirement)!r:.200}"
    if not requirement or requirement.startswith("-") or not requirement.isprintable():
        return Failure(InitError(f"{masked_requirement} is not a package's name, path or URL."))
    if find_spec("pip"):
        command = [sys.executable, "-m", "pip", "install", "--no-input", "--disable-pip-version-check"]
    elif uv_path := shutil.which("uv"):
        command = [uv_path, "pip", "install", "--python", sys.executable]
    else:
        return Failure(
            InitError(
                f"Could not install {masked_requirement}: neither pip nor uv was found. Install one of them."
            )
        )
    try:
        process = subprocess.run(
            [*command, "--", requirement],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_INSTALL_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Failure(
            InitError(
                f"Could not install {masked_requirement}: the installer failed with {type(error).__name__}."
            )
        )
    if process.returncode:
        error_lines = process.stderr.strip().splitlines()[-_MAX_ERROR_LINES:]
        error_output = "\n".join(" ".join(map(mask_url, line.split())) for line in error_lines)
        return Failure(
            InitError(f"Could not install {masked_requirement}. Installer output:\n{error_output}")
        )
    importlib.invalidate_caches()
    return Success(None)
