"""Built-in tool items: whether the client or the provider executes each, and its replay requirements."""

from collections.abc import Callable, Mapping
from typing import Final

from ...jsontext import as_object, as_text, repair_surrogates
from ...jsonvalue import JsonDict, JsonObject

# The API requires the `id` of these item types, even with `store: false`.
ID_REQUIRED_ITEM_TYPES: Final = frozenset(
    {
        *("code_interpreter_call", "file_search_call", "image_generation_call"),
        *("mcp_approval_request", "mcp_call", "mcp_list_tools"),
        *("clock_call", "clock_call_output", "program", "program_output"),
        *("computer_call", "local_shell_call", "video_metadata_call", "video_read_call"),
    }
)
# The provider executes these, and returns the result in a separate item.
SEPARATE_RESULT_ITEM_TYPES: Final = frozenset(
    {"clock_call", "program", "shell_call", "tool_search_call", "video_metadata_call", "video_read_call"}
)

_CLIENT_EXECUTED_ITEM_TYPES: Final = frozenset(
    {"apply_patch_call", "computer_call", "custom_tool_call", "local_shell_call", "mcp_approval_request"}
)
# xAI streams its provider-executed searches as custom calls.
_PROVIDER_EXECUTED_CUSTOM_TOOL_NAMES: Final = (
    "x_keyword_search",
    "x_semantic_search",
    "x_thread_fetch",
    "x_user_search",
)

_NOT_EXECUTED_MESSAGE: Final = "This call was not run."
_NOT_EXECUTED_ITEM_BUILDERS: Final[Mapping[str, Callable[[JsonObject], JsonDict]]] = {
    "apply_patch_call": lambda call: _build_output_item(call, status="failed", output=_NOT_EXECUTED_MESSAGE),
    "custom_tool_call": lambda call: _build_output_item(call, output=_NOT_EXECUTED_MESSAGE),
    "shell_call": lambda call: _build_output_item(
        call,
        output=[{"stdout": "", "stderr": _NOT_EXECUTED_MESSAGE, "outcome": {"type": "exit", "exit_code": 1}}],
    ),
    "tool_search_call": lambda call: _build_output_item(
        call, type="tool_search_output", execution="client", tools=[]
    ),
    "mcp_approval_request": lambda call: {
        "type": "mcp_approval_response",
        "approval_request_id": call.get("id"),
        "approve": False,
    },
}


def is_client_call(item: JsonObject) -> bool:
    """Return whether `item` is a non-function call that the client must execute."""
    item_type = as_text(item.get("type"))
    if item_type == "shell_call":
        return not as_text(as_object(item.get("environment")).get("type")).startswith("container")
    if item_type in _CLIENT_EXECUTED_ITEM_TYPES:
        return item_type != "custom_tool_call" or item.get("name") not in _PROVIDER_EXECUTED_CUSTOM_TOOL_NAMES
    return item_type.endswith("_call") and item.get("execution") == "client"


def is_provider_call(item: JsonObject) -> bool:
    """Return whether `item` is a provider-executed call."""
    item_type = as_text(item.get("type"))
    return (item_type == "program" or item_type.endswith("_call")) and not is_client_call(item)


def get_tool_name(item: JsonObject) -> str:
    """Return the name of the tool of a call or result, such as `web_search`."""
    item_type = as_text(item.get("type"))
    return as_text(item.get("name")) or item_type.removesuffix("_output").removesuffix("_call")


def get_call_id(item: JsonObject) -> str:
    """Return the id by which a result refers to the call `item`."""
    return repair_surrogates(as_text(item.get("call_id")) or as_text(item.get("id")))


def get_result_call_id(item: JsonObject) -> str:
    """Return the call id of the result `item`, or an empty string if it is not a result."""
    is_output = as_text(item.get("type")).endswith("_output")
    return get_call_id(item) if is_output else as_text(item.get("approval_request_id"))


def build_not_executed_item(call: JsonObject) -> JsonDict | None:
    """Build the result item that reports `call` as not executed, or `None` if its tool has none."""
    build_item = _NOT_EXECUTED_ITEM_BUILDERS.get(call["type"])
    return build_item(call) if build_item else None


def _build_output_item(call: JsonObject, **fields: object) -> JsonDict:
    return {"type": f"{call['type']}_output", "call_id": call.get("call_id"), **fields}
