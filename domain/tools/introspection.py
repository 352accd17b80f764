"""The named, typed members of a function or a record class, read from its signature and docstring."""

import dataclasses
import inspect
import re
import sys
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Callable, Mapping
from functools import lru_cache, partial, reduce
from operator import or_
from types import SimpleNamespace, get_original_bases
from typing import (
    Any,
    Final,
    Never,
    NoExtraItems,
    NotRequired,
    ReadOnly,
    Required,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

import attrs
from attrs import frozen
lazy import docstring_parser

from .tool import ToolContext

type TypeArguments = Mapping[TypeVar, Any]

_EMPTY_GENERIC_METADATA: Final = {"origin": None}


def get_type_arguments(type_hint: Any) -> TypeArguments:
    """Map the type parameters of a generic such as `Page[Item]` to its arguments."""
    parameters = getattr(get_origin(type_hint), "__parameters__", ())
    return dict(zip(parameters, get_args(type_hint), strict=False))


def substitute_type_variables(type_hint: Any, type_arguments: TypeArguments) -> Any:
    """Return `type_hint` with each type variable in `type_arguments` substituted recursively."""
    if isinstance(type_hint, TypeVar):
        return type_arguments.get(type_hint, type_hint)
    # A parameterized pydantic model is a distinct class, for which `get_args` returns nothing.
    metadata = getattr(type_hint, "__pydantic_generic_metadata__", _EMPTY_GENERIC_METADATA)
    origin, arguments = get_origin(type_hint), get_args(type_hint)
    if origin is None and metadata["origin"]:
        origin, arguments = metadata["origin"], metadata["args"]
    new_arguments = tuple([substitute_type_variables(argument, type_arguments) for argument in arguments])
    if all(
        new_argument is old_argument
        for new_argument, old_argument in zip(new_arguments, arguments, strict=True)
    ):
        return type_hint
    return origin[new_arguments[0] if len(new_arguments) == 1 else new_arguments]


def get_fallback_type(variable: TypeVar) -> Any:
    """Return the type to use for an unbound type variable."""
    if variable.has_default():
        return variable.__default__
    return variable.__bound__ or reduce(or_, variable.__constraints__ or (Any,))


_EXTRA_ITEMS_KEY: Final = "**"
_VARIADIC_KINDS: Final = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@frozen
class Member:
    """A parameter, field or key. `default` is only for the schema: the function or class applies it."""

    name: str
    annotation: Any
    is_required: bool
    default: Any = None
    description: str = ""


@frozen
class ParsedDocstring:
    """A docstring's summary, and its description of each parameter or attribute."""

    summary: str
    members: Mapping[str, str]


@lru_cache(maxsize=1024)
def parse_docstring(docstring: str | None) -> ParsedDocstring:
    """Parse a Google, NumPy, Sphinx or Epydoc docstring."""
    text = inspect.cleandoc(docstring or "")
    if "\n" not in text:
        return ParsedDocstring(text, {})
    parsed_docstring = docstring_parser.parse(text)
    members = {
        parameter.arg_name: " ".join((parameter.description or "").split())
        for parameter in parsed_docstring.params
    }
    return ParsedDocstring((parsed_docstring.description or "").strip() if members else text, members)


def is_typed_dict(cls: object) -> bool:
    """Return whether `cls` is a TypedDict, including one from `typing_extensions`."""
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def is_record(cls: object) -> bool:
    """Return whether `cls` is a dataclass, an attrs class, a TypedDict or a NamedTuple."""
    if not isinstance(cls, type):
        return False
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    return is_named_tuple or dataclasses.is_dataclass(cls) or attrs.has(cls) or is_typed_dict(cls)


def get_record_members(type_hint: Any) -> tuple[str, list[Member], Any]:
    """Return a record type's description, its members, and the type of extra keys (usually `Never`)."""
    cls, hints = get_origin(type_hint) or type_hint, _resolve_inherited_hints(type_hint)
    extra_type = hints.pop(_EXTRA_ITEMS_KEY, Never)
    is_generated_docstring = (cls.__doc__ or "").startswith(f"{cls.__name__}(")
    docstring = parse_docstring(None if is_generated_docstring else cls.__doc__)
    if is_typed_dict(cls):
        return (
            docstring.summary,
            [_build_key_member(cls, name, hint, docstring) for name, hint in hints.items()],
            extra_type,
        )
    if dataclasses.is_dataclass(cls):
        field_docs = {field.name: field.doc for field in dataclasses.fields(cls) if field.doc}
        docstring = ParsedDocstring(docstring.summary, {**docstring.members, **field_docs})
    if attrs.has(cls):
        hints = {field.alias: hints.get(field.name, field.type or Any) for field in attrs.fields(cls)}
    return (
        docstring.summary,
        _build_parameter_members(
            get_signature(cls), lambda parameter: hints.get(parameter.name, Any), docstring
        ),
        extra_type,
    )


def _get_class_hints(cls: Any) -> dict[str, Any]:
    # The namespace resolves references to `cls` and its nested classes, even if `cls` is a local class.
    nested_classes = {name: attribute for name, attribute in vars(cls).items() if isinstance(attribute, type)}
    hints = get_type_hints(
        cls, localns={**nested_classes, cls.__name__: cls}, include_extras=True, format=Format.FORWARDREF
    )
    extra_type = Never if getattr(cls, "__closed__", None) else getattr(cls, "__extra_items__", NoExtraItems)
    if extra_type is not NoExtraItems:
        hints[_EXTRA_ITEMS_KEY] = (
            ForwardRef(extra_type, module=cls.__module__) if isinstance(extra_type, str) else extra_type
        )
    return hints


def _resolve_inherited_hints(type_hint: Any) -> dict[str, Any]:
    """Return the type hints of `type_hint`, each with the type arguments of the class that declares it."""
    cls, type_arguments = get_origin(type_hint) or type_hint, get_type_arguments(type_hint)
    hints = {
        name: substitute_type_variables(hint, type_arguments) for name, hint in _get_class_hints(cls).items()
    }
    for base in reversed(get_original_bases(cls)):
        if is_record(parent := get_origin(base) or base):
            # A TypedDict inherits its bases' annotations, so only a different string marks a redeclaration.
            own_annotations = _get_annotation_strings(cls).items() - (
                _get_annotation_strings(parent).items() if is_typed_dict(cls) else ()
            )
            own_hints = {
                name: hints[name] for name in (*dict(own_annotations), _EXTRA_ITEMS_KEY) if name in hints
            }
            hints |= _resolve_inherited_hints(substitute_type_variables(base, type_arguments)) | own_hints
    return hints


def _get_annotation_strings(cls: Any) -> dict[str, str]:
    return get_annotations(cls, format=Format.STRING)


def get_function_members(function: Callable[..., Any]) -> tuple[str, list[Member]]:
    """Return the description and parameters of `function`, omitting arguments bound by a partial."""
    unwrapped_function, bound_names = unwrap_callable(function)
    docstring = parse_docstring(vars(function).get("__doc__") if isinstance(function, partial) else None)
    docstring = docstring if docstring.summary else parse_docstring(_get_docstring(unwrapped_function))
    module = sys.modules.get(getattr(unwrapped_function, "__module__", ""))
    scope = getattr(unwrapped_function, "__globals__", None) or getattr(module, "__dict__", {})
    generic_owners = (*type(getattr(unwrapped_function, "__self__", None)).__mro__[::-1], unwrapped_function)
    type_variables = {
        type_parameter.__name__: type_parameter
        for generic_owner in generic_owners
        for type_parameter in getattr(generic_owner, "__type_params__", ())
    }

    def resolve_annotation(parameter: inspect.Parameter) -> Any:
        if parameter.annotation is parameter.empty:
            return Any
        # Resolved individually: a return type or a bound parameter may use a `TYPE_CHECKING` import.
        namespace = SimpleNamespace(__annotations__={"parameter": parameter.annotation})
        return get_type_hints(namespace, scope, type_variables, include_extras=True)["parameter"]

    signature = get_signature(function)
    bound_names.add(find_context_parameter(signature) or "")
    unbound_parameters = [
        parameter for parameter in signature.parameters.values() if parameter.name not in bound_names
    ]
    return docstring.summary, _build_parameter_members(
        signature.replace(parameters=unbound_parameters), resolve_annotation, docstring
    )


_CONTEXT_ANNOTATION_PATTERN = r"(Optional\[)?(\w+\.)?ToolContext(\]| \| None)?"


def find_context_parameter(signature: inspect.Signature) -> str | None:
    """Return the name of the parameter that is annotated as `ToolContext`, optional or not."""
    for name, parameter in signature.parameters.items():
        annotation = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
        if isinstance(annotation, str):
            if re.fullmatch(_CONTEXT_ANNOTATION_PATTERN, annotation.strip("'\"")):
                return name
        elif any(member_type is ToolContext for member_type in (annotation, *get_args(annotation))):
            return name
    return None


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, even if an annotation is defined only for type checkers."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def unwrap_callable(function: Any) -> tuple[Any, set[str]]:
    """Unwrap partials, decorators and callable objects. Return the function and the bound keywords."""
    bound_names: set[str] = set()
    while isinstance(function := inspect.unwrap(function), partial):
        bound_names.update(function.keywords)
        function = function.func
    is_routine_or_class = inspect.isroutine(function) or isinstance(function, type)
    return (function if is_routine_or_class else function.__call__), bound_names


def get_callable_name(function: Callable[..., Any]) -> str:
    """Return the name of a function, or the class name of a callable object."""
    unwrapped_function, _ = unwrap_callable(function)
    name: str = (
        getattr(function, "__name__", None)
        or (_get_owner_class(unwrapped_function) or unwrapped_function).__name__
    )
    return name


def _get_docstring(unwrapped_function: Any) -> str | None:
    owner = _get_owner_class(unwrapped_function)
    return unwrapped_function.__doc__ or owner.__doc__ if owner else inspect.getdoc(unwrapped_function)


def _get_owner_class(unwrapped_function: Any) -> type | None:
    return type(unwrapped_function.__self__) if unwrapped_function.__name__ == "__call__" else None


def _build_parameter_members(
    signature: inspect.Signature,
    get_annotation: Callable[[inspect.Parameter], Any],
    docstring: ParsedDocstring,
) -> list[Member]:
    named_parameters = [
        parameter for parameter in signature.parameters.values() if parameter.kind not in _VARIADIC_KINDS
    ]
    for parameter in named_parameters:
        # A plain function would receive the `Field` object itself whenever the model omitted the argument.
        if hasattr(type(parameter.default), "is_required"):
            raise TypeError(
                f"`{parameter.name}` has a pydantic Field as its default. Put it in Annotated[...]"
            )
    return [
        Member(
            parameter.name,
            get_annotation(parameter),
            parameter.default is parameter.empty,
            parameter.default,
            docstring.members.get(parameter.name, ""),
        )
        for parameter in named_parameters
    ]


def _build_key_member(cls: Any, name: str, hint: Any, docstring: ParsedDocstring) -> Member:
    # `__required_keys__` misses these markers when annotations are strings.
    marker = get_origin(get_args(hint)[0] if get_origin(hint) is ReadOnly else hint)
    is_required = marker is Required or (marker is not NotRequired and name in cls.__required_keys__)
    return Member(name, hint, is_required, description=docstring.members.get(name, ""))
