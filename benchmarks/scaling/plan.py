"""The scaling cases and their input sizes."""

from typing import NamedTuple

from ..constants import CONCURRENCY_MODES

INPUT_SIZE_RATIO = 10


class ScalingCase(NamedTuple):
    """One input. `function_suffix` selects `prepare_*` in `cases.py`, or `build_*_command` in mode `cli`.

    `size` is the larger input size. A case with `size=None` is timed once. Memory is the `tracemalloc` peak
    if `uses_tracemalloc` is set, else the process's peak resident set size.
    """

    label: str
    function_suffix: str
    size: int | None
    protocol: str = "anthropic-messages"
    modes: tuple[str, ...] = CONCURRENCY_MODES
    uses_tracemalloc: bool = True


_CLI_MODES = ("cli",)
SCALING_CASES = {
    "arguments": ScalingCase("Streamed tool arguments, 1 MB", "arguments", 1_000_000),
    "arguments-chat": ScalingCase("The same on Chat", "arguments", 1_000_000, "openai-chat"),
    "attachments": ScalingCase("Attachments, 20 MB", "attachments", 20_000_000),
    "stall": ScalingCase(
        "Longest event loop stall, one 20 MB PDF", "event_loop_stall", 20_000_000, "openai-chat", ("async",)
    ),
    "tools": ScalingCase("500 tools", "tools", 500, "gemini"),
    "turns": ScalingCase("2,000 tool turns", "turns", 2000, "openai-responses"),
    "signed": ScalingCase("2,000 tool turns, signed for Bedrock", "turns", 2000, "bedrock-converse"),
    "loop": ScalingCase("A tool loop of 200 steps", "loop", 200),
    "structured": ScalingCase(
        "Structured output, 10,000 rows", "structured_output", 10_000, "openai-responses"
    ),
    "dumps": ScalingCase("`dumps`, 2,000 turns", "dumps", 2000, modes=("sync",)),
    "loads": ScalingCase("`loads`, 2,000 turns", "loads", 2000, modes=("sync",)),
    "listing": ScalingCase(
        "Listing ten times the catalog", "listing", 10, modes=("sync",), uses_tracemalloc=False
    ),
    "search": ScalingCase(
        "Searching ten times the catalog", "search", 10, modes=("async",), uses_tracemalloc=False
    ),
    "suggestions": ScalingCase("Suggestions from ten times the catalog", "suggestions", 10, modes=("sync",)),
    "streams": ScalingCase(
        "2,000 concurrent streams", "streams", 2000, "openai-chat", uses_tracemalloc=False
    ),
    "cli-help": ScalingCase("`--help`", "help", None, modes=_CLI_MODES),
    "cli-models": ScalingCase("`models`", "models", None, modes=_CLI_MODES),
    "cli-search": ScalingCase("`models claude --json`", "search", None, modes=_CLI_MODES),
    "cli-providers": ScalingCase("`providers`", "providers", None, modes=_CLI_MODES),
    "cli-auth": ScalingCase("`auth list`", "auth", None, modes=_CLI_MODES),
    "cli-completion": ScalingCase("`completion bash`", "completion", None, modes=_CLI_MODES),
    "cli-run": ScalingCase("`run`, 50,000 deltas", "run", 50_000, modes=_CLI_MODES),
    "cli-json": ScalingCase("`run --json`, 50,000 deltas", "run_json", 50_000, modes=_CLI_MODES),
    "cli-attach": ScalingCase("`run --attach`, 20 MB", "attach", 20_000_000, modes=_CLI_MODES),
    "cli-explain": ScalingCase("`explain`, 2,000 turns", "explain", 2000, modes=_CLI_MODES),
    "cli-batch": ScalingCase("`batch`, 100,000 rows", "batch", 100_000, modes=_CLI_MODES),
}
