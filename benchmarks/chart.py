"""Renders the JSON report on standard input as the SVG chart of the docs.

Usage: python -m benchmarks.chart < bench.json > docs/performance.svg
"""

import json
import sys
from collections.abc import Iterator

from benchmarks.results import USER_ACTIVITY_SERIES, SampleSummary, SummariesByMetric

SERIES_NAMES_BY_METRIC = {
    "relay rows/s": [USER_ACTIVITY_SERIES, "debezium"],
    "consumer sign-ins/s": [USER_ACTIVITY_SERIES, "faststream"],
    "api lookups/s": [USER_ACTIVITY_SERIES, "plain_flask", "fastapi"],
}

# In pixels.
SERIES_LABEL_WIDTH = 110
MAX_BAR_WIDTH = 500
VALUE_LABEL_WIDTH = 70
ROW_HEIGHT = 24
PADDING = 8

USER_ACTIVITY_COLOR = "#4c8fd6"
PEER_COLOR = "#bbb"


def render_svg(summaries_by_metric: SummariesByMetric) -> str:
    rows = list(_render_svg_rows(summaries_by_metric))
    width = SERIES_LABEL_WIDTH + MAX_BAR_WIDTH + VALUE_LABEL_WIDTH
    height = ROW_HEIGHT * len(rows) + PADDING
    size_attributes = f'width="{width}" height="{height}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size_attributes} font-family="sans-serif" font-size="13">',
        f'<rect {size_attributes} fill="#fff"/>',
        *(f'<g transform="translate(0 {index * ROW_HEIGHT})">{row}</g>' for index, row in enumerate(rows)),
        "</svg>",
    ]
    return "\n".join(lines)


def _render_svg_rows(summaries_by_metric: SummariesByMetric) -> Iterator[str]:
    """Yield a title row for each metric, followed by a bar for each of its series."""
    for metric_name, series_names in SERIES_NAMES_BY_METRIC.items():
        yield f'<text x="10" y="18" font-weight="bold">{metric_name}</text>'
        summaries = summaries_by_metric[metric_name]
        pixels_per_unit = MAX_BAR_WIDTH / max(summaries[series_name]["max"] for series_name in series_names)
        for series_name in series_names:
            yield _render_bar(series_name, summaries[series_name], pixels_per_unit)


def _render_bar(series_name: str, summary: SampleSummary, pixels_per_unit: float) -> str:
    """Return a bar for the median, with a line from the minimum to the maximum."""
    color = USER_ACTIVITY_COLOR if series_name == USER_ACTIVITY_SERIES else PEER_COLOR
    bar_width = summary["median"] * pixels_per_unit
    min_x = SERIES_LABEL_WIDTH + summary["min"] * pixels_per_unit
    max_x = SERIES_LABEL_WIDTH + summary["max"] * pixels_per_unit
    return (
        f'<text x="10" y="14">{series_name}</text>'
        f'<rect x="{SERIES_LABEL_WIDTH}" width="{bar_width:.0f}" height="18" fill="{color}"/>'
        f'<path d="M{min_x:.0f} 9H{max_x:.0f}" stroke="#222"/>'
        f'<text x="{max_x + PADDING:.0f}" y="14">{summary["median"]:,.0f}</text>'
    )


if __name__ == "__main__":
    print(render_svg(json.load(sys.stdin)["measures"]))
