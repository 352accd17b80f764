"""Plugins that installed packages declare in the entry-point group `modelport.providers`."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Final
lazy from importlib.metadata import entry_points

from ...domain.config.records import is_flag_enabled
from ...domain.errors import InitError
from ...domain.http import mask_secrets
from ...domain.jsonvalue import RedactedStruct
from ...effects.plugin import Plugin
from ...effects.services import InstalledPlugins
lazy from .install import install_missing_plugins

ENTRY_POINT_GROUP: Final = "modelport.providers"
_LOCAL_EXTRA_MODULES: Final = ("mistralrs", "huggingface_hub")


class EntryPointPlugins(RedactedStruct, frozen=True):
    """A source of the plugins that installed packages declare, unless `MODELPORT_DISABLE_PLUGINS` is set."""

    env: Mapping[str, str]

    def load(self, packages: Sequence[str] = ()) -> InstalledPlugins:
        """Return the plugins sorted by name. A failure to install or load one does not affect the others."""
        has_local_model = all(find_spec(module) for module in _LOCAL_EXTRA_MODULES)
        if is_flag_enabled(self.env, "MODELPORT_DISABLE_PLUGINS"):
            return InstalledPlugins(local_model=has_local_model)
        errors: list[InitError] = []
        if packages:
            errors += install_missing_plugins(packages, self.env)
        plugins, load_errors = _load_entry_points() if any(map(_may_declare_plugins, sys.path)) else ([], [])
        return InstalledPlugins(tuple(plugins), (*errors, *load_errors), has_local_model)


def _load_entry_points() -> tuple[list[Plugin], list[InitError]]:
    plugins: list[Plugin] = []
    errors: list[InitError] = []
    for entry_point in sorted(
        entry_points(group=ENTRY_POINT_GROUP), key=lambda entry_point: entry_point.name
    ):
        try:
            plugin = entry_point.load()
        except Exception as error:  # Importing another package's code can raise anything.
            errors.append(
                InitError(
                    f"The plugin {entry_point.name!r} failed to load: {mask_secrets(repr(error)):.300}."
                )
            )
            continue
        if isinstance(plugin, Plugin):
            plugins.append(plugin)
        else:
            errors.append(
                InitError(f"The plugin {entry_point.name!r} ({entry_point.value}) is not a modelport.Plugin.")
            )
    return plugins, errors


def _may_declare_plugins(directory: str) -> bool:
    """Return whether a package in `directory` may declare `ENTRY_POINT_GROUP`, without `importlib`.

    This scan is ten times faster than `entry_points`.
    """
    try:
        names = os.listdir(directory or ".")
    except NotADirectoryError:
        return True  # A zip archive, which only `importlib.metadata` can read.
    except OSError:
        return False
    for name in names:
        if name.endswith((".dist-info", ".egg-info")):
            with suppress(OSError), open(os.path.join(directory, name, "entry_points.txt"), "rb") as file:
                if ENTRY_POINT_GROUP.encode() in file.read():
                    return True
    return False
