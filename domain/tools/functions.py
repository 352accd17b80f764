"""Tools from typed functions."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ..errors import InvalidRequest
from .introspection import find_context_parameter, get_callable_name, get_function_members, get_signature
from .tool import Tool
from .type_schema import SchemaGenerator, ValueBuilder


def tool(
    function: Callable[..., Any],
    *,
    name: str | None = None,
    description: str | None = None,
    subject: str | Iterable[str] = (),
    timeout_s: float | None = None,
    sequential: bool = False,
) -> Tool:
    """Return a `Tool` whose schema is derived from the signature and docstring of `function`, sync or async.

    `name` and `description` default to the function's. `subject` names the arguments that permission
    patterns match. `timeout_s` and `sequential` are as in `Tool`. The tool's `execute` converts JSON values
    to the annotated types. Raises `InvalidRequest` if a parameter's type has no JSON representation.
    """
    declaration, bind_function = declare_function(function, name)
    tool_description = declaration.description if description is None else description
    return Tool(
        declaration.name,
        tool_description,
        declaration.schema,
        bind_function(function),
        subject=subject,
        timeout_s=timeout_s,
        sequential=sequential,
    )


def declare_function(
    function: Callable[..., Any], name: str | None = None
) -> tuple[Tool, Callable[[Callable[..., Any]], Callable[..., Any]]]:
    """Return a `Tool` with no `execute`, and a factory of its `execute`. Neither references `function`."""
    if not callable(function):
        raise InvalidRequest(
            f"A tool must be a modelport.Tool or a function, got {type(function).__module__}."
            f"{type(function).__qualname__}. For a raw schema, use modelport.Tool(name, description, schema)."
        )
    if isinstance(function, type) and issubclass(function, Tool):
        raise InvalidRequest(f"A tool must be an instance, such as {function.__name__}(), not the class.")
    name = get_callable_name(function) if name is None else name
    generator = SchemaGenerator()
    try:
        summary, members = get_function_members(function)
        type_schema = generator.generate_object_schema(members)
    except Exception as error:  # Evaluating an annotation executes the caller's code.
        raise InvalidRequest(
            f"The function {name!r:.80} cannot be a tool: {error}. Annotate it with JSON-serializable "
            "types that its module defines, or bind the parameter with functools.partial."
        ) from error
    return Tool(name, summary, generator.build_document(type_schema)), partial(
        _make_executor, build_arguments=type_schema.build
    )


class _FunctionExecutor:
    """A wrapper that calls a function with JSON values. Unlike a closure, it can be pickled."""

    def __init__(self, function: Callable[..., Any], build_arguments: ValueBuilder | None = None) -> None:
        signature = get_signature(function)
        self.context_parameter = find_context_parameter(signature)
        parameters = signature.parameters.values()
        self._positional_parameters = [
            parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        self._function = function
        self._build_arguments = (
            build_arguments
            or SchemaGenerator().generate_object_schema(get_function_members(function)[1]).build
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._function,)

    def __call__(self, /, **arguments: Any) -> Any:
        context_name = self.context_parameter
        context_arguments = (
            {context_name: arguments.pop(context_name)} if context_name in arguments and context_name else {}
        )
        keywords = self._build_arguments(arguments) | context_arguments
        return self._function(
            *[keywords.pop(parameter.name, parameter.default) for parameter in self._positional_parameters],
            **keywords,
        )


async def _execute_tool_async(execute: _FunctionExecutor, /, **arguments: Any) -> Any:
    return await execute(**arguments)


def _make_executor(function: Callable[..., Any], build_arguments: ValueBuilder) -> Callable[..., Any]:
    execute = _FunctionExecutor(function, build_arguments)
    return partial(_execute_tool_async, execute) if inspect.iscoroutinefunction(function) else execute


def get_context_parameter(execute: Callable[..., Any]) -> str | None:
    """Return the keyword with which a tool's `execute` accepts its `ToolContext`, if it has one."""
    executor = (
        execute.args[0] if isinstance(execute, partial) and execute.func is _execute_tool_async else execute
    )
    if isinstance(executor, _FunctionExecutor):
        return executor.context_parameter
    try:
        return find_context_parameter(get_signature(execute))
    except ValueError:  # A built-in function may have no signature.
        return None
