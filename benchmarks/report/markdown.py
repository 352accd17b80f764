"""Formats numbers and Markdown tables."""


def format_number(value):
    """Format `value` with two or three significant digits."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 9.95 else f"{value:.1f}"


def mark_missed_target(cell_text, is_target_met):
    """Return `cell_text`, in bold and with a dagger unless `is_target_met` is true."""
    return cell_text if is_target_met else f"**{cell_text}** †"


def format_table(headers, rows):
    """Return a Markdown table, or an empty string if there are no rows."""
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""
