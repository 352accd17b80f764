"""Fixtures that pytest discovers by entry point. Each imports its dependencies on first use."""

import re
from typing import TYPE_CHECKING

import pytest

# Not `lazy`: pytest reads every attribute of a plugin, which would trigger the imports.
if TYPE_CHECKING:
    from pathlib import Path

    from ..layers.layer import Layer
    from .scripted.model import ScriptedModel

_MAX_FILE_NAME_LENGTH = 120


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add `--modelport-record`."""
    parser.getgroup("modelport").addoption(
        "--modelport-record",
        action="store_true",
        help="call the real providers in tests that use recorded_layer, and overwrite their recordings",
    )


@pytest.fixture
def scripted_model() -> ScriptedModel:
    """Return an empty `ScriptedModel`. Call `add`, and pass its `layer()` to the code under test."""
    from .scripted.model import ScriptedModel

    return ScriptedModel()


@pytest.fixture
def recorded_layer(request: pytest.FixtureRequest) -> Layer:
    """Provide a layer that replays `recordings/<test file>/<test>.json` (--modelport-record writes it)."""
    from . import record, replay

    path = _get_recording_path(request.path, request.node.nodeid.partition("::")[2])
    if request.config.getoption("modelport_record"):
        return record(path)
    if not path.exists():
        pytest.fail(
            f"There is no recording at {path}. Create it with: pytest --modelport-record", pytrace=False
        )
    return replay(path)


def _get_recording_path(module_path: Path, test_id: str) -> Path:
    """Return the recording's path, with a digest if the test id is not a portable file name."""
    from hashlib import sha256

    file_stem = re.sub(r"[^a-z0-9_-]+", "-", test_id.lower())[:_MAX_FILE_NAME_LENGTH].strip("-")
    digest = "" if file_stem == test_id else "-" + sha256(test_id.encode(errors="replace")).hexdigest()[:8]
    return module_path.parent / "recordings" / module_path.stem / f"{file_stem}{digest}.json"
