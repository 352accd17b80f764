"""Write docs/api.md from the docstrings of the public names: `python scripts/api_reference.py`."""

import ast
import inspect
import sys
import textwrap
from functools import cache
from importlib import import_module
from pathlib import Path

import docstring_parser

PAGE_PATH = Path(__file__).parents[1] / "docs" / "api.md"
PUBLIC_PACKAGES = ("modelport", "modelport.layers", "modelport.testing")
PAGE_HEADER = """# API reference

Generated from the docstrings by `python scripts/api_reference.py`.
"""
FUNCTION_NODE_TYPES = (ast.FunctionDef, ast.AsyncFunctionDef)
MAX_LINE_LENGTH = 100


@cache
def parse_module(module_name):
    return ast.parse(inspect.getsource(import_module(module_name)))


def get_defined_name(node):
    """Return the name that a top-level statement defines, or `None`."""
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.TypeAlias(name=target) | ast.AnnAssign(target=target) | ast.Assign(targets=[target]):
            return getattr(target, "id", None)
    return None


def find_definition(module_name, name):
    """Return the module and node that define `name`, following imports, or `None` if outside modelport."""
    if not module_name.startswith("modelport"):
        return None
    for node in parse_module(module_name).body:
        if get_defined_name(node) == name:
            return module_name, node
        for alias in node.names if isinstance(node, ast.ImportFrom) and node.module else ():
            if (alias.asname or alias.name) == name:
                source_module = import_module(
                    "." * node.level + node.module, sys.modules[module_name].__package__
                )
                return find_definition(source_module.__name__, alias.name)
    return None


def format_signature(node):
    """Return a function's signature, with one parameter per line if it exceeds `MAX_LINE_LENGTH`."""
    prefix = f"{'async ' * isinstance(node, ast.AsyncFunctionDef)}def {node.name}"
    positional_parameters = [*node.args.posonlyargs, *node.args.args]
    defaults = [None] * (len(positional_parameters) - len(node.args.defaults)) + node.args.defaults

    def format_parameter(parameter, default):
        return ast.unparse(parameter) + (f" = {ast.unparse(default)}" if default else "")

    parameters = [
        format_parameter(parameter, default)
        for parameter, default in zip(positional_parameters, defaults, strict=True)
        if parameter.arg not in ("self", "cls")
    ]
    if node.args.vararg or node.args.kwonlyargs:
        parameters.append("*" + (ast.unparse(node.args.vararg) if node.args.vararg else ""))
    parameters += map(format_parameter, node.args.kwonlyargs, node.args.kw_defaults, strict=True)
    if node.args.kwarg:
        parameters.append(f"**{ast.unparse(node.args.kwarg)}")
    return_annotation = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    line = f"{prefix}({', '.join(parameters)}){return_annotation}"
    if len(line) <= MAX_LINE_LENGTH:
        return line
    return "\n".join(
        [f"{prefix}(", *(f"    {parameter}," for parameter in parameters), f"){return_annotation}"]
    )


def format_field(node):
    """Return an attribute's annotation and default, without the enclosing `attrs.field` call."""
    default = node.value
    if isinstance(default, ast.Call) and ast.unparse(default.func) == "field":
        default = next((keyword.value for keyword in default.keywords if keyword.arg == "default"), None)
    return f"{node.target.id}: {ast.unparse(node.annotation)}" + (
        f" = {ast.unparse(default)}" if default else ""
    )


def format_declaration(node):
    """Return the code that declares a function, a class with its fields, a type alias or a constant."""
    if isinstance(node, FUNCTION_NODE_TYPES):
        return format_signature(node)
    if not isinstance(node, ast.ClassDef):
        return textwrap.fill(ast.unparse(node), MAX_LINE_LENGTH, subsequent_indent="    ")
    members = [
        format_field(member) if isinstance(member, ast.AnnAssign) else format_signature(member)
        for member in node.body
        if get_defined_name(member) == "__init__"
        or (isinstance(member, ast.AnnAssign) and not member.target.id.startswith("_"))
    ]
    bases = f"({', '.join(map(ast.unparse, node.bases))})" if node.bases else ""
    return "\n".join([f"class {node.name}{bases}", *(textwrap.indent(member, "    ") for member in members)])


def format_docstring(node):
    """Return a docstring as Markdown, with its Google-style sections as a list."""
    text = ast.get_docstring(node) if isinstance(node, (*FUNCTION_NODE_TYPES, ast.ClassDef)) else None
    docstring = docstring_parser.parse(text or "", docstring_parser.Style.GOOGLE)
    items = [(f"`{parameter.arg_name}`", parameter.description) for parameter in docstring.params]
    items += [("Returns", result.description) for result in docstring.many_returns]
    items += [(f"Raises `{error.type_name}`", error.description) for error in docstring.raises]
    lines = [f"- {label}: {' '.join(description.split())}" for label, description in items]
    return "\n\n".join(filter(None, [(docstring.description or "").strip(), "\n".join(lines)]))


def iter_methods(module_name, node):
    """Yield the public methods of a class, then those of its non-public base classes."""
    yield from (
        member
        for member in node.body
        if isinstance(member, FUNCTION_NODE_TYPES) and not member.name.startswith("_")
    )
    for base in node.bases:
        name = ast.unparse(base).partition("[")[0]
        if name not in import_module("modelport").__all__ and (
            definition := find_definition(module_name, name)
        ):
            yield from iter_methods(*definition)


def render_api_entry(title, node):
    is_property = any(
        "property" in ast.unparse(decorator) for decorator in getattr(node, "decorator_list", ())
    )
    declaration = f"{node.name}: {ast.unparse(node.returns)}" if is_property else format_declaration(node)
    return "\n\n".join(filter(None, [title, f"```text\n{declaration}\n```", format_docstring(node)]))


def render_page():
    sections, rendered_definitions = [PAGE_HEADER.strip()], set()
    for package in PUBLIC_PACKAGES:
        sections.append(f"## `{package}`")
        for name in sorted(import_module(package).__all__, key=str.lower):
            definition = find_definition(package, name)
            if definition is None or definition in rendered_definitions:
                continue
            rendered_definitions.add(definition)
            sections.append(render_api_entry(f"### `{name}`", definition[1]))
            methods = {}
            for method in iter_methods(*definition) if isinstance(definition[1], ast.ClassDef) else ():
                methods.setdefault(method.name, method)
            sections += [
                render_api_entry(f"#### `{name}.{method_name}`", method)
                for method_name, method in methods.items()
            ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
