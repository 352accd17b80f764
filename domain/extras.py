"""The install commands that error messages include.

They name an extra's own requirements, never `modelport[extra]`: this project does not own that name on
PyPI, so the command could install another party's package.
"""

from collections.abc import Mapping
from typing import Final

# A test compares these with `project.optional-dependencies` in `pyproject.toml`.
EXTRA_REQUIREMENTS: Final[Mapping[str, tuple[str, ...]]] = {
    "local": ("huggingface-hub>=2.9.0", "mistralrs>=0.9.5"),
    "aws": ("botocore>=1.45.14",),
    "google": ("google-auth[requests]>=2.63.8",),
    "azure": ("azure-identity>=1.27.1",),
    "openai": ("openai>=3.79.0",),
    "langchain": ("langchain-core>=1.9.9",),
    "pydantic-ai": ("pydantic-ai-slim>=2.85.0",),
    "mcp": ("mcp>=2.4.1",),
    "otel": ("opentelemetry-api>=1.46.2",),
}


def format_install_command(extra_name: str) -> str:
    """Return the command that installs the requirements of `extra_name`, quoted for POSIX and Windows."""
    return "pip install " + " ".join(f'"{requirement}"' for requirement in EXTRA_REQUIREMENTS[extra_name])
