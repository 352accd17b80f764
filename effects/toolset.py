"""The tools of a model call, the validation of tool calls, and their cache."""

# attrs reads each annotation, which would load the lazy imports.
from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, Final
from weakref import ref

from attrs import evolve, frozen
from msgspec import Struct
from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ..domain.errors import InvalidRequest
from ..domain.jsontext import encode_json
from ..domain.jsonvalue import JsonObject
from ..domain.lru import LruCache
from ..domain.messages import INVALID_TOOL_NAME, ToolCall, invalidate_call
from ..domain.request import Request
from ..domain.tools.permissions import PERMISSION_ACTIONS, Action, Rule, RuleSets, decide
from ..domain.tools.selection import VisibleTools, add_tool, select_visible_tools, validate_tool_choice
from ..domain.tools.tool import CachedTool, Tool
from ..domain.wire.dialect import Dialect
lazy from ..domain.output import OUTPUT_INSTRUCTION, OutputSpec, build_output_spec
lazy from ..domain.tools.coercion import coerce_value
lazy from ..domain.tools.functions import declare_function
lazy from ..domain.tools.introspection import unwrap_callable
lazy from ..domain.tools.json_schema import drop_invalid_keywords, simplify_schema
lazy from ..domain.transforms.schemas.aliases import build_aliases, rename_keys
lazy from .services import Log, Schemas, SchemaValidator

_MAX_CACHED_FUNCTIONS: Final = 2048


class FunctionDeclaration(Struct, frozen=True, eq=False):
    """A `tool` without `execute`. `bind` returns the `execute` for the function that it declares."""

    tool: Tool
    bind: Callable[[Callable[..., Any]], Callable[..., Any]]


class FunctionCache:
    """A cache of declarations. An entry is evicted when its function is garbage-collected or modified."""

    def __init__(self) -> None:
        self._entries: LruCache[tuple[FunctionDeclaration, object, object]] = LruCache(_MAX_CACHED_FUNCTIONS)

    def get_declaration(self, function: Callable[..., Any]) -> FunctionDeclaration:
        """Return the declaration of `function`. Raise `InvalidRequest` if it cannot be a tool."""
        key: Hashable
        if type(function) is MethodType:
            # Each attribute access creates a new bound method, and all instances share one declaration.
            owner, referent = function.__self__, function.__func__
            owner_class = owner if isinstance(owner, type) else type(owner)
            key = (id(referent), ref(owner_class))
        else:
            key, referent = id(function), function
        snapshot = _snapshot_function(referent) if type(referent) is FunctionType else None
        if snapshot is None or referent.__dict__:
            snapshot = (snapshot, _snapshot_wrapper(referent))
        entry = self._entries.get_value(key)
        if entry and entry[1] == snapshot:
            return entry[0]
        declaration = FunctionDeclaration(*declare_function(function))
        self._store_entry(key, referent, declaration, snapshot)
        return declaration

    def _store_entry(
        self, key: Hashable, referent: object, declaration: FunctionDeclaration, snapshot: object
    ) -> None:
        entries = self._entries
        # An object that supports no weak reference is not cached.
        with suppress(TypeError):
            entries.put_value(key, (declaration, snapshot, ref(referent, lambda _: entries.discard_key(key))))


def _snapshot_function(function: FunctionType) -> tuple[object, ...]:
    """Return the mutable attributes from which the declaration of `function` is derived."""
    try:
        annotations = function.__annotations__.copy()
    except Exception:  # An annotation may use a `TYPE_CHECKING` import.
        annotations = None
    defaults, keyword_defaults = function.__defaults__, function.__kwdefaults__
    # Defaults compare by id, since `==` equates 1 and True. The snapshot retains them, so no id is reused.
    keyword_state = (
        ([*map(id, keyword_defaults.values())], keyword_defaults.copy()) if keyword_defaults else None
    )
    return function.__doc__, function.__name__, id(defaults), defaults, keyword_state, annotations


def _snapshot_wrapper(wrapper: Any) -> tuple[object, ...]:
    """Return the mutable attributes of a partial, a decorated function, a class or a callable object."""
    if not callable(wrapper):
        return ()
    source, bound_names = unwrap_callable(wrapper)
    source = getattr(source, "__func__", source)
    return (
        wrapper.__doc__,
        getattr(wrapper, "__name__", None),
        getattr(wrapper, "__dict__", {}).get("__signature__"),
        bound_names,
        _snapshot_function(source) if type(source) is FunctionType else source.__doc__,
    )


_RULE_DENIAL_MESSAGE: Final = "Permission denied: a rule forbids this call."


class ValidatorCache:
    """The schema validators of one toolset. Each is compiled on first use."""

    def __init__(self, schemas: Schemas, log: Log) -> None:
        self._schemas = schemas
        self._log = log
        self._validators: dict[str | None, SchemaValidator] = {}
        self._original_names: dict[str, dict[str, str]] = {}

    def restore_property_names(self, tool: Tool, call: ToolCall) -> ToolCall:
        """Return `call` with each property alias replaced by its name in the schema of `tool`."""
        original_names = self._original_names.get(tool.name)
        if original_names is None:
            original_names = {alias: name for name, alias in build_aliases(tool.schema).items()}
            self._original_names[tool.name] = original_names
        return evolve(call, input=rename_keys(call.input, original_names)) if original_names else call

    def get_validation_error(self, tool_name: str | None, schema: JsonObject, value: Any) -> str | None:
        """Validate `value` against `schema`, which is a tool's, or the output's if `tool_name` is `None`."""
        validator = self._validators.get(tool_name)
        if validator is None:
            validator = self._validators[tool_name] = self._compile_validator(tool_name, schema)
        return validator(value)

    def _compile_validator(self, tool_name: str | None, schema: JsonObject) -> SchemaValidator:
        compile_result = self._schemas.compile(schema)
        if is_successful(compile_result):
            return compile_result.unwrap()
        reason = compile_result.failure()
        self._log.warning("schema checked in outline only", tool=tool_name, reason=reason)
        compile_schema = self._schemas.compile
        reduced_schema = drop_invalid_keywords(schema, lambda keyword: is_successful(compile_schema(keyword)))
        fallback_result = compile_schema(reduced_schema).lash(
            lambda _: compile_schema(simplify_schema(schema))
        )
        return fallback_result.value_or(lambda _value: f"the schema itself does not compile: {reason}")


@frozen(eq=False)
class Toolset:
    """The tools of one call. `output_schema` is for native structured output; `system` adds instructions."""

    visible_tools: VisibleTools
    validators: ValidatorCache
    executors: Mapping[str, Callable[..., Any] | None]
    rules: tuple[Rule, ...] = ()
    config_rules: RuleSets = ()
    tool_choice: str | None = None
    # `tool_choice` was set for the output tool and not by the caller, so thinking takes precedence.
    is_soft_choice: bool = False
    forbids_calls: bool = False
    validates_calls: bool = True
    output: OutputSpec | None = None
    output_tool: str | None = None
    output_schema: JsonObject | None = None
    system: tuple[str, ...] = ()

    @property
    def tools(self) -> tuple[Tool, ...]:
        """The visible tools, sorted. Equal tools share one tuple object."""
        return self.visible_tools.tools

    def repair_call(self, call: ToolCall) -> ToolCall:
        """Return `call` with its tool's exact name, or its `invalid` form if it must not run."""
        tool = self.visible_tools.find_tool(call.name)
        if not self.validates_calls:
            return self._apply_permissions(tool, call) if tool else call
        if tool is None:
            return invalidate_call(
                call, f"There is no tool named {call.name!r:.80}. {self.visible_tools.format_names()}"
            )
        if tool.name != call.name:
            call = evolve(call, name=tool.name)
        call = self.validators.restore_property_names(tool, call)
        return call if tool.name == self.output_tool else self._validate_call(tool, call)

    def get_action(self, call: ToolCall) -> Action:
        """Return the stricter of the request's and the config's actions for a repaired `call`."""
        tool = self.visible_tools.tools_by_name[call.name]
        actions = [decide(tool, call.input, rules) for rules in (self.rules, *self.config_rules)]
        return max(actions, key=PERMISSION_ACTIONS.index)

    def _apply_permissions(self, tool: Tool, call: ToolCall) -> ToolCall:
        """Return `call` without validation, or an invalid call if a rule denies it."""
        call = self.validators.restore_property_names(tool, call)
        if tool.name == self.output_tool or self.get_action(evolve(call, name=tool.name)) != "deny":
            return call
        return ToolCall(call.id, INVALID_TOOL_NAME, {"error": _RULE_DENIAL_MESSAGE})

    def _validate_call(self, tool: Tool, call: ToolCall) -> ToolCall:
        if self.forbids_calls:
            return invalidate_call(call, "Tools are switched off for this turn.")
        if self.validators.get_validation_error(tool.name, tool.schema, call.input):
            arguments = coerce_value(call.input, tool.schema)
            if error_message := self.validators.get_validation_error(tool.name, tool.schema, arguments):
                return invalidate_call(call, f"The arguments do not fit the tool's schema: {error_message}")
            call = evolve(call, input=arguments)
        if self.get_action(call) == "deny":
            return invalidate_call(call, _RULE_DENIAL_MESSAGE)
        return call


_MAX_CACHED_TOOLSETS: Final = 64
_MAX_CACHED_OUTPUT_TOOLSETS: Final = 128
_MAX_DECLARATION_BYTES: Final = 16 << 20


class _CacheEntry(Struct, frozen=True):
    """A toolset with no executors. It is stale once a `Tool` is in `expired_references`: ids are reused."""

    toolset: Toolset
    indexes: Mapping[str, int]
    references: list[ref[Tool]]
    expired_references: list[ref[Tool]]


class _ExecutorMapping(Mapping[str, Callable[..., Any] | None]):
    """The `execute` of each tool of one request, by name. A function's is created on access."""

    __slots__ = ("_identities", "_indexes", "_tools")

    def __init__(self, tools: Sequence[Any], identities: Sequence[Any], indexes: Mapping[str, int]) -> None:
        self._tools = tools
        self._identities = identities
        self._indexes = indexes

    def __getitem__(self, name: str) -> Callable[..., Any] | None:
        index = self._indexes[name]
        tool = self._tools[index]
        return tool.execute if isinstance(tool, Tool) else self._identities[index].bind(tool)

    def __iter__(self) -> Iterator[str]:
        return iter(self._indexes)

    def __len__(self) -> int:
        return len(self._indexes)


class ToolsetCache:
    """One client's toolsets, cached by the identity of the tool objects and by their encoded content."""

    def __init__(self, schemas: Schemas, log: Log) -> None:
        self._schemas = schemas
        self._log = log
        self._entries_by_identity: LruCache[_CacheEntry] = LruCache(
            _MAX_CACHED_TOOLSETS, _MAX_DECLARATION_BYTES
        )
        self._toolsets_by_content: LruCache[Toolset] = LruCache(_MAX_CACHED_TOOLSETS, _MAX_DECLARATION_BYTES)
        self._function_cache = FunctionCache()
        self._output_toolsets: LruCache[Toolset] = LruCache(
            _MAX_CACHED_OUTPUT_TOOLSETS, _MAX_DECLARATION_BYTES
        )
        self._empty_toolset_result: Result[Toolset, InvalidRequest] = Success(self._build_toolset((), (), {}))

    def get_toolset(
        self, request: Request[Any], dialect: Dialect, config_rules: RuleSets = ()
    ) -> Result[Toolset, InvalidRequest]:
        """Return the tools that are visible to the model, and the structured output mode, for `request`."""
        if not request.tools and request.output is None and request.tool_choice is None and request.validate:
            return self._empty_toolset_result
        try:
            toolset = self._get_base_toolset(request, config_rules)
            if request.tool_choice is not None:
                tool_choice = validate_tool_choice(request.tool_choice, toolset.visible_tools)
                toolset = evolve(toolset, tool_choice=tool_choice, forbids_calls=tool_choice == "none")
            if request.output is not None:
                toolset = self._add_structured_output(toolset, request.output, dialect)
        except InvalidRequest as error:
            return Failure(error)
        return Success(toolset if request.validate else evolve(toolset, validates_calls=False))

    def _get_base_toolset(self, request: Request[Any], config_rules: RuleSets) -> Toolset:
        rules = request.agent.permission + request.permission if request.agent else request.permission
        tool_switches = request.tool_switches
        get_declaration = self._function_cache.get_declaration
        identities: tuple[Any, ...] = tuple(
            [id(tool) if isinstance(tool, Tool) else get_declaration(tool) for tool in request.tools]
        )
        filters = (rules, encode_json(tool_switches) if tool_switches else None, config_rules)
        entry = self._entries_by_identity.get_value((identities, filters))
        if entry and not entry.expired_references:
            return evolve(entry.toolset, executors=_ExecutorMapping(request.tools, identities, entry.indexes))
        tools = [
            tool if isinstance(tool, Tool) else identity.tool
            for tool, identity in zip(request.tools, identities, strict=True)
        ]
        encoded_declarations = _encode_declarations(tools)
        base_toolset = self._toolsets_by_content.get_value(
            (encoded_declarations, filters)
        ) or self._toolsets_by_content.put_value(
            (encoded_declarations, filters),
            self._build_toolset(tools, rules, tool_switches, config_rules),
            len(encoded_declarations),
        )
        indexes = {tool.name: index for index, tool in enumerate(tools)}
        expired_references: list[ref[Tool]] = []
        references = [ref(tool, expired_references.append) for tool in tools]
        self._entries_by_identity.put_value(
            (identities, filters),
            _CacheEntry(base_toolset, indexes, references, expired_references),
            len(encoded_declarations),
        )
        return evolve(base_toolset, executors=_ExecutorMapping(request.tools, identities, indexes))

    def _build_toolset(
        self,
        tools: Sequence[Tool],
        rules: tuple[Rule, ...],
        tool_switches: Mapping[str, bool],
        config_rules: RuleSets = (),
    ) -> Toolset:
        return Toolset(
            select_visible_tools(tools, rules, tool_switches, config_rules),
            ValidatorCache(self._schemas, self._log),
            {},
            rules,
            config_rules,
        )

    def _add_structured_output(self, toolset: Toolset, output: Any, dialect: Dialect) -> Toolset:
        has_native_output = dialect.native_output_with_tools if toolset.tools else dialect.native_output
        key = (
            toolset.visible_tools,
            has_native_output,
            dialect.takes_tools,
            dialect.limits_output_properties,
            encode_json(dict(output)) if isinstance(output, Mapping) else _make_output_type_key(output),
        )
        output_toolset = self._output_toolsets.get_value(key)
        if output_toolset is None:
            output_toolset = self._build_output_toolset(toolset, output, has_native_output, dialect)
            schemas = [
                output_toolset.output and output_toolset.output.schema,
                *[tool.schema for tool in toolset.tools],
            ]
            self._output_toolsets.put_value(key, output_toolset, len(encode_json(schemas)))
        tool_choice = toolset.tool_choice
        is_soft_choice = output_toolset.output_tool is not None and tool_choice in (None, "auto", "none")
        if is_soft_choice:
            tool_choice = (
                "required" if toolset.tools and tool_choice != "none" else output_toolset.output_tool
            )
        return evolve(
            output_toolset,
            executors=toolset.executors,
            tool_choice=tool_choice,
            is_soft_choice=is_soft_choice,
            forbids_calls=toolset.forbids_calls,
        )

    def _build_output_toolset(
        self, toolset: Toolset, output: Any, has_native_output: bool, dialect: Dialect
    ) -> Toolset:
        spec = build_output_spec(output)
        output_toolset = Toolset(
            toolset.visible_tools,
            ValidatorCache(self._schemas, self._log),
            {},
            toolset.rules,
            toolset.config_rules,
            output=spec,
        )
        if (
            has_native_output
            and spec.is_closed
            and not (dialect.limits_output_properties and spec.exceeds_property_limits)
        ):
            return evolve(output_toolset, output_schema=spec.schema)
        if not dialect.takes_tools:
            return evolve(output_toolset, system=(spec.instruction,))
        visible_tools = add_tool(toolset.visible_tools, spec.tool)
        return evolve(
            output_toolset,
            visible_tools=visible_tools,
            output_tool=spec.tool.name,
            system=(OUTPUT_INSTRUCTION,),
        )


def _encode_declarations(tools: Sequence[Tool]) -> bytes:
    """Encode the declarations as a cache key. Unlike `==`, it keeps key order and `1` versus `true`."""
    for tool in tools:
        if tool.execute is not None and not callable(tool.execute):
            raise InvalidRequest(
                f"`execute` of the tool {tool.name!r:.80} must be callable or None, "
                f"got {type(tool.execute).__name__}."
            )
    try:
        return encode_json(
            [
                (
                    tool.name,
                    tool.description,
                    tool.schema,
                    tool.subject,
                    tool.timeout_s,
                    tool.sequential,
                    tool.strict,
                    type(tool) is CachedTool and tool.cache,
                )
                for tool in tools
            ]
        )
    except InvalidRequest as error:
        if len(tools) > 1:
            for tool in tools:
                _encode_declarations([tool])
        raise InvalidRequest(f"The tool {tools[0].name!r:.80} has no valid JSON Schema. {error}") from None


def _make_output_type_key(output: Any) -> Hashable:
    try:
        hash(output)
    except TypeError:
        raise InvalidRequest(
            f"`output` must be a type or a JSON Schema dict, got {type(output).__name__}."
        ) from None
    # Unions and literals in any order are equal, but their schemas differ.
    return (output, output.__doc__ if isinstance(output, type) else repr(output))
