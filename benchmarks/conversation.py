"""A coding agent's history and tools, as plain data that each library converts to its own types."""

from collections import namedtuple

from .constants import RESULT_MARKER, TOOL_MARKER

ToolTurn = namedtuple("ToolTurn", "text call_id tool_name arguments result")
ToolSpec = namedtuple("ToolSpec", "name description schema")

USER_PROMPT = "Find out why the invoice totals are off by one cent, and fix it."
TOOL_COUNT = 20


def build_turn(index):
    """Return a tool turn of about 800 bytes. Each call allocates new strings."""
    result_lines = (
        f'{line_number:4} total = add_tax(rows[{line_number}], "EUR")  # rounded\n'
        for line_number in range(index, index + 12)
    )
    return ToolTurn(
        f"Step {index}: I will read the next part of the billing module.",
        f"call_{index:024}",
        f"tool_{index % TOOL_COUNT}",
        {"path": f"src/billing/part_{index}.py", "offset": index, "limit": 12},
        f"{RESULT_MARKER}{index}\n{''.join(result_lines)}",
    )


def build_tool_spec(index):
    """Return a tool with five parameters."""
    properties = {
        "path": {"type": "string", "description": "The file to work on, relative to the project's root."},
        "offset": {"type": "integer", "description": "The first line."},
        "limit": {"type": "integer", "description": "How many lines."},
        "mode": {"type": "string", "enum": ["read", "search", "outline"], "description": "What to do."},
        "globs": {"type": "array", "items": {"type": "string"}, "description": "Files to leave out."},
    }
    return ToolSpec(
        f"tool_{index}",
        f"{TOOL_MARKER}{index}. Reads part of a file in the project, and gives its lines with their numbers.",
        {"type": "object", "properties": properties, "required": ["path"]},
    )
