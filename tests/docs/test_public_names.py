"""Public names have docstrings, and the static exports match the runtime exports."""

import ast
import inspect
from functools import cached_property
from typing import get_type_hints

import pytest

import modelport as mp
import modelport.testing.strategies

PUBLIC_PACKAGES = [mp, mp.testing]


@pytest.mark.parametrize("package", PUBLIC_PACKAGES, ids=lambda package: package.__name__)
def test_star_import_matches_type_checking_exports(package):
    imports = [
        node for node in ast.parse(inspect.getsource(package)).body if isinstance(node, ast.ImportFrom)
    ]
    imported_names = {}
    exec(f"from {package.__name__} import *", {}, imported_names)
    assert imported_names.keys() == {alias.asname for node in imports for alias in node.names if alias.asname}


def is_modelport_object(value):
    return getattr(value, "__module__", "").startswith("modelport")


def iter_methods(public_class):
    for base_class in filter(is_modelport_object, public_class.__mro__):
        for name, member in vars(base_class).items():
            descriptor_types = (property, cached_property, classmethod, staticmethod)
            if not name.startswith("_") and (
                inspect.isfunction(member) or isinstance(member, descriptor_types)
            ):
                yield f"{base_class.__name__}.{name}", member


def get_public_objects():
    """Return `(name, object)` for each public class, function and method."""
    named_objects = [
        (name, getattr(package, name))
        for package in (*PUBLIC_PACKAGES, mp.layers)
        for name in package.__all__
    ]
    named_objects += [pair for pair in vars(mp.testing.strategies).items() if not pair[0].startswith("_")]
    # A type alias cannot have a docstring, and a `NewType` inherits the standard library's.
    public_objects = [
        pair for pair in named_objects if (inspect.isclass(pair[1]) or inspect.isfunction(pair[1]))
    ]
    public_objects = [(name, value) for name, value in public_objects if is_modelport_object(value)]
    return public_objects + [
        method for _, value in public_objects if inspect.isclass(value) for method in iter_methods(value)
    ]


def test_public_names_and_methods_have_docstrings():
    public_objects = get_public_objects()
    assert len(public_objects) > 100
    assert sorted({name for name, value in public_objects if not (value.__doc__ or "").strip()}) == []


def test_public_annotations_resolve_at_runtime():
    """Frameworks such as FastAPI and pydantic evaluate annotations at runtime."""
    hints = {
        name: get_type_hints(getattr(value, "fget", None) or getattr(value, "func", value))
        for name, value in get_public_objects()
    }
    assert hints["LLM.generate"]["abort"] == mp.Abort | None
