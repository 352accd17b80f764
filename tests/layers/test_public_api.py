"""The names and module paths that plugins and replacement services import."""

from importlib import import_module

import pytest

import modelport as mp

DOCUMENTED_NAMES_BY_MODULE = {
    "adapters.plugins.fixed": ["FixedPlugins"],
    "adapters.plugins.install": [],
    "domain.ids": ["ProtocolID", "ProviderID", "OPENAI"],
    "domain.jsonvalue": ["thaw"],
    "domain.providers.packages": ["Package"],
    "domain.wire.codec": ["Codec", "Exchange", "WireCall"],
    "domain.wire.dialect": ["Dialect"],
    "domain.wire.draft": ["Draft"],
    "effects.plugin": ["Authorizer", "Loaded", "LoaderContext", "Plugin"],
    "testing.pytest_plugin": [],
    "testing.strategies": [],
}


@pytest.mark.parametrize(("module_path", "names"), DOCUMENTED_NAMES_BY_MODULE.items())
def test_documented_path_imports_and_matches_top_level_export(module_path, names):
    module = import_module(f"modelport.{module_path}")
    assert module.__name__ == f"modelport.{module_path}"
    assert [getattr(module, name) for name in names] == [getattr(mp, name) for name in names]


def test_every_exported_name_resolves():
    assert {"Route", "Credential", "Services", "Http", "Clock", "AuthStore"} <= set(mp.__all__)
    assert [name for name in mp.__all__ if getattr(mp, name) is None] == []
