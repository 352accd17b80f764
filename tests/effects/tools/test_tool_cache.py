"""Tests that the tool caches return no stale declaration and hold no strong reference to caller objects."""

import gc
import weakref
from functools import partial, wraps

import pytest

import modelport as mp
from modelport.adapters.schemas import JsonSchemaCompiler
from modelport.adapters.system import StructLog
from modelport.domain.wire.dialect import Dialect
from modelport.effects.toolset import ToolsetCache


class Resource:
    def read_key(self, key: str):
        return self

    def __call__(self, key: str):
        return self


def read_resource(resource, key: str):
    return resource


def create_closure(resource):
    def read_key(key: str):
        return resource

    return read_key


def create_function_with_default(resource):
    def read_key(key: str, default=resource):
        return default

    return read_key


def decorate_function(function):
    @wraps(function)
    def call_function(*args, **kwargs):
        return function(*args, **kwargs)

    return call_function


def get_toolset(toolset_cache, tool):
    return mp.unwrap(toolset_cache.get_toolset(mp.Request("Hi", tools=[tool]), Dialect()))


@pytest.mark.parametrize(
    "create_tool",
    [
        create_closure,
        create_function_with_default,
        lambda resource: resource,
        lambda resource: resource.read_key,
        lambda resource: partial(read_resource, resource),
        lambda resource: mp.tool(resource.read_key),
    ],
)
def test_each_tool_binds_its_own_resource_and_releases_it(create_tool):
    toolset_cache = ToolsetCache(JsonSchemaCompiler(), StructLog())
    for _ in range(3):
        resource = Resource()
        (execute,) = get_toolset(toolset_cache, create_tool(resource)).executors.values()
        assert execute(key="a") is resource
        weak_reference = weakref.ref(resource)
        del resource, execute
        gc.collect()
        assert weak_reference() is None


def test_reused_id_of_a_collected_tool_is_not_a_cache_hit():
    toolset_cache = ToolsetCache(JsonSchemaCompiler(), StructLog())
    for index in range(20):
        assert get_toolset(toolset_cache, mp.Tool("a", str(index), {})).tools[0].description == str(index)


@pytest.mark.parametrize("wrap_function", [lambda function: function, partial, decorate_function])
@pytest.mark.parametrize(
    "modify_function",
    [
        lambda function: setattr(function, "__doc__", "New."),
        lambda function: setattr(function, "__defaults__", (True,)),
        lambda function: function.__kwdefaults__.update(limit=2),
        lambda function: function.__annotations__.update(key=int),
    ],
)
def test_modified_function_invalidates_cached_declaration(wrap_function, modify_function):
    def search_items(key: str, flag=1, *, limit: int = 1):
        """Old."""

    toolset_cache, tool = ToolsetCache(JsonSchemaCompiler(), StructLog()), wrap_function(search_items)
    original_tools = get_toolset(toolset_cache, tool).tools
    assert get_toolset(toolset_cache, tool).tools is original_tools
    modify_function(search_items)
    expected = get_toolset(ToolsetCache(JsonSchemaCompiler(), StructLog()), tool).tools
    assert repr(original_tools) != repr(get_toolset(toolset_cache, tool).tools) == repr(expected)
