"""An offline virtual environment in which a test installs a plugin."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path


def build_wheel(package_directory, output_directory):
    """Build the package in `package_directory`, and return the path of its wheel."""
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", str(output_directory)]
    subprocess.run(command, cwd=package_directory, check=True, capture_output=True)
    (wheel_path,) = output_directory.glob("*.whl")
    return wheel_path


def create_offline_venv(directory):
    """Create a venv in `directory` that imports this one's packages. Return its Python and its variables."""
    venv_directory = directory / "venv"
    venv.create(venv_directory, with_pip=not shutil.which("uv"), symlinks=os.name != "nt")
    venv_paths = sysconfig.get_paths("venv", {"base": venv_directory, "platbase": venv_directory})
    Path(venv_paths["purelib"], "parent.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[-1]!r})"
    )
    env = {**os.environ, "UV_OFFLINE": "1", "PIP_NO_INDEX": "1", "MODELPORT_DISABLE_MODELS_FETCH": "1"}
    env |= {f"XDG_{kind}_HOME": str(directory / kind) for kind in ("CONFIG", "DATA", "CACHE", "STATE")}
    return Path(venv_paths["scripts"], "python"), env
