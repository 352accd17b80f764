"""A plugin source with a constant list of plugins."""

# attrs reads each annotation, which would load the lazy imports.
from __future__ import annotations

from collections.abc import Iterable, Sequence

from attrs import field, frozen

from ...effects.services import InstalledPlugins
lazy from ...effects.plugin import Plugin


def _to_plugin_tuple(plugins: Iterable[Plugin]) -> tuple[Plugin, ...]:
    if not isinstance(plugins, Iterable):
        raise TypeError(f"`plugins` must be a list of Plugin records, got {type(plugins).__name__}.")
    plugin_tuple = tuple(plugins)
    for plugin in plugin_tuple:
        if not isinstance(plugin, Plugin):
            raise TypeError(f"Each item of `plugins` must be a Plugin, got {type(plugin).__name__}.")
    return plugin_tuple


@frozen
class FixedPlugins:
    """A constant list of `plugins`. `local_model` (default `False`) enables the in-process model."""

    plugins: tuple[Plugin, ...] = field(default=(), converter=_to_plugin_tuple)
    local_model: bool = False

    def load(self, packages: Sequence[str] = ()) -> InstalledPlugins:
        """Return `plugins`, without installing anything."""
        return InstalledPlugins(self.plugins, local_model=self.local_model)
