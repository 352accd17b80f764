"""Writes benchmark results to the repository: the samples, the tables of the docs page, and the chart."""

import json

from ..comparison.summary import ComparisonSummary
from ..server import REPOSITORY_ROOT
from . import comparison_tables, scaling_tables
from .chart import render_chart
from .metadata import describe_metadata


def render_sections(results):
    """Return the text for each pair of markers in the page."""
    summary = ComparisonSummary(results["comparison"])
    return {
        "metadata": describe_metadata(results),
        "leads": comparison_tables.format_speedups(summary),
        "figures": comparison_tables.format_measurements(summary),
        "remarks": comparison_tables.format_failures(summary),
        "scaling": scaling_tables.format_scaling(results["scaling"]),
        "budgets": scaling_tables.format_budgets(results, summary),
    }


def publish_results(results, repository_root=REPOSITORY_ROOT):
    """Replace the text between `<!-- name -->` and `<!-- /name -->`, preserving all other text."""
    (repository_root / "benchmarks/results.json").write_text(
        json.dumps(results).replace("}, {", "},\n{") + "\n"
    )
    (repository_root / "docs/benchmarks.svg").write_text(
        render_chart(ComparisonSummary(results["comparison"])), "utf-8"
    )
    page_path = repository_root / "docs/benchmarks.md"
    page_text = page_path.read_text("utf-8")
    for section_name, section_text in render_sections(results).items():
        start_marker, end_marker = f"<!-- {section_name} -->", f"<!-- /{section_name} -->"
        start_index, end_index = page_text.index(start_marker), page_text.index(end_marker)
        page_text = f"{page_text[:start_index]}{start_marker}\n\n{section_text}\n\n{page_text[end_index:]}"
    page_path.write_text(page_text, "utf-8")
