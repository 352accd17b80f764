"""The chart: a panel of bars for each workload, on the two most used protocols."""

from ..comparison.entries import BASELINE_ENTRY_NAME, MODELPORT_ENTRY_NAME
from .comparison_tables import TIMED_WORKLOADS
from .markdown import format_number

_CHART_SCENARIOS = (("openai-chat", "async"), ("anthropic-messages", "async"))
_CHART_WORKLOADS = ("cold", "small", "generate", "paced", "burst", "history", "stored", "concurrent")
_COLOR_BY_LIBRARY = {MODELPORT_ENTRY_NAME: "#0969da", BASELINE_ENTRY_NAME: "#d0d7de"}
_PEER_COLOR = "#8c959f"
_PANEL_WIDTH_PX = 430
_LABEL_WIDTH_PX = 105
_MAX_BAR_WIDTH_PX = 255
_ROW_HEIGHT_PX = 17
_MARGIN_PX = 16


def render_chart(summary):
    """Return the SVG. Bars start at zero, and each panel has its own scale."""
    elements, top_px = [], 28
    for column_index, scenario in enumerate(_CHART_SCENARIOS):
        elements.append(
            _render_text(
                _MARGIN_PX + column_index * _PANEL_WIDTH_PX,
                top_px,
                f"{', '.join(scenario)}: client CPU, less is better",
                14,
            )
        )
    for workload in _CHART_WORKLOADS:
        top_px += 30
        panels = [summary.cpu_times[workload, scenario] for scenario in _CHART_SCENARIOS]
        for column_index, cpu_times in enumerate(panels):
            left_px = _MARGIN_PX + column_index * _PANEL_WIDTH_PX
            elements += [
                _render_text(left_px, top_px, f"{workload}: {TIMED_WORKLOADS[workload].unit}", 13),
                *_render_bars(left_px, top_px, cpu_times),
            ]
        top_px += _ROW_HEIGHT_PX * max(map(len, panels))
    size_attributes = f'width="{_PANEL_WIDTH_PX * len(_CHART_SCENARIOS)}" height="{top_px + _MARGIN_PX}"'
    style = 'font-family="sans-serif" font-size="12" fill="#1f2328"'
    svg_header = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size_attributes} {style}>\n'
        f'<rect {size_attributes} fill="#fff"/>'
    )
    return "\n".join([svg_header, *elements, "</svg>\n"])


def _render_bars(left_px, top_px, cpu_times):
    for row_index, library in enumerate(sorted(cpu_times, key=cpu_times.get), 1):
        bar_left_px, baseline_px, width_px = (
            left_px + _LABEL_WIDTH_PX,
            top_px + row_index * _ROW_HEIGHT_PX,
            max(1, _MAX_BAR_WIDTH_PX * cpu_times[library] / max(cpu_times.values())),
        )
        yield _render_text(left_px, baseline_px, library)
        color = _COLOR_BY_LIBRARY.get(library, _PEER_COLOR)
        position_attributes = f'x="{bar_left_px}" y="{baseline_px - 10}"'
        yield f'<rect {position_attributes} width="{width_px:.1f}" height="12" fill="{color}"/>'
        yield _render_text(bar_left_px + width_px + 5, baseline_px, format_number(cpu_times[library]))


def _render_text(left_px, baseline_px, label, heading_size_px=None):
    style = f' font-size="{heading_size_px}" font-weight="bold"' if heading_size_px else ""
    return f'<text x="{left_px:.0f}" y="{baseline_px}"{style}>{label}</text>'
