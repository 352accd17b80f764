"""Install the last commit as a wheel and from git, and run a local model call from another directory.

python scripts/check_package.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
MAX_PACKAGE_COUNT = 30
MAX_SIZE_MB = 85
CAPITAL_PROMPT = "What is the capital of France?"
# The variables that downloads and subprocesses require. API keys and config would change the default model.
INHERITED_VARIABLE_PREFIXES = (
    "PATH",
    "HF_",
    "SSL_",
    "REQUESTS_CA_BUNDLE",
    "HTTPS_PROXY",
    "NO_PROXY",
    "SYSTEMROOT",
)
PRINT_TOP_LEVEL_PACKAGES_SCRIPT = (
    "from importlib.metadata import files; "
    "print(*{file.parts[0] for file in files('modelport') if file.suffix == '.py'})"
)


def require_condition(condition: object, description: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {description}")
    print(f"ok: {description}", flush=True)


def run_uv(*arguments: object) -> None:
    subprocess.run(["uv", "--quiet", *map(str, arguments)], check=True)


def run_installed_program(
    venv_directory: Path, program: str, *arguments: str
) -> subprocess.CompletedProcess[str]:
    home_directory = venv_directory.parent / "home"
    home_directory.mkdir(exist_ok=True)
    env = {
        name: value
        for name, value in os.environ.items()
        if name.upper().startswith(INHERITED_VARIABLE_PREFIXES)
    }
    env.pop("HF_TOKEN", None)  # It is also the key of a hosted provider.
    env.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    env |= {"HOME": str(home_directory), "MODELPORT_DISABLE_MODELS_FETCH": "1"}
    command = [venv_directory / "bin" / program, *arguments]
    return subprocess.run(
        command,
        cwd=home_directory,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )


def check_base_install(venv_directory: Path) -> None:
    [site_packages] = venv_directory.glob("lib/*/site-packages")
    package_count = len(list(site_packages.glob("*.dist-info")))
    size_mb = sum(file.stat().st_size for file in site_packages.rglob("*") if file.is_file()) / 1e6
    require_condition(
        package_count <= MAX_PACKAGE_COUNT,
        f"the base install has {package_count} packages (maximum {MAX_PACKAGE_COUNT})",
    )
    require_condition(
        size_mb < MAX_SIZE_MB, f"the base install is {size_mb:.0f} MB (must be below {MAX_SIZE_MB})"
    )
    top_level_names = run_installed_program(
        venv_directory, "python", "-c", PRINT_TOP_LEVEL_PACKAGES_SCRIPT
    ).stdout.split()
    require_condition(
        top_level_names == ["modelport"], f"the only top-level package is modelport: {top_level_names}"
    )
    require_condition((site_packages / "modelport" / "py.typed").exists(), "the package is marked as typed")
    process = run_installed_program(venv_directory, "modelport", "run", CAPITAL_PROMPT)
    has_hint = process.returncode and not process.stdout and "mistralrs" in process.stderr
    require_condition(has_hint, f"without the extra, the error has an install hint: {process.stderr.strip()}")


def check_local_model_call(venv_directory: Path) -> None:
    process = run_installed_program(venv_directory, "modelport", "run", "--temperature", "0", CAPITAL_PROMPT)
    is_correct = (process.returncode, process.stdout.strip()) == (0, "The capital of France is Paris.")
    require_condition(
        is_correct,
        f"`modelport run` prints only the reply: {process.stdout!r}{'' if is_correct else process.stderr}",
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        subprocess.run(["git", "clone", "--quiet", REPOSITORY_ROOT, directory / "clone"], check=True)
        # uv builds the wheel from the sdist, so this tests both distributions.
        run_uv("build", "--out-dir", directory / "dist", directory / "clone")
        [wheel] = (directory / "dist").glob("*.whl")
        for source_kind, source_url in {
            "wheel": wheel.as_uri(),
            "git": f"git+{(directory / 'clone').as_uri()}",
        }.items():
            print(f"From the {source_kind}:", flush=True)
            venv_directory = directory / source_kind
            run_uv("venv", "--no-project", "--python", sys.executable, venv_directory)
            run_uv(
                "pip",
                "install",
                "--python",
                venv_directory,
                "--compile-bytecode",
                f"modelport @ {source_url}",
            )
            check_base_install(venv_directory)
            run_uv("pip", "install", "--python", venv_directory, f"modelport[local] @ {source_url}")
            check_local_model_call(venv_directory)


if __name__ == "__main__":
    main()
