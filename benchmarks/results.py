"""Samples, their summaries, and the ratios between series.

Metric names, series names and ratio names are keys of the JSON report.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median, quantiles
from typing import TypedDict

import click

RUN_COUNT = 5

# A series is an implementation or a variant of the workload. These two appear in several suites.
USER_ACTIVITY_SERIES = "ours"
SQL_BASELINE_SERIES = "SQL alone"


class SampleSummary(TypedDict):
    median: float
    min: float
    max: float
    runs: int


type SummariesByMetric = dict[str, dict[str, SampleSummary]]


class BenchmarkResults:
    def __init__(self) -> None:
        self.ratios: dict[str, SampleSummary] = {}
        self._samples_by_metric: defaultdict[str, dict[str, list[float]]] = defaultdict(dict)

    def add_sample(self, metric_name: str, series_name: str, value: float) -> None:
        """Record `value`, and print it to standard error as a progress line."""
        click.echo(f"  {metric_name}, {series_name}: {value:,.1f}", err=True)
        self._samples_by_metric[metric_name].setdefault(series_name, []).append(value)

    def compute_ratio(
        self, metric_name: str, reference_series_name: str, series_name: str = USER_ACTIVITY_SERIES
    ) -> SampleSummary:
        """Summarize the ratio within each run. Adjacent samples share the machine's noise, so their ratio is stable."""
        samples_by_series = self._samples_by_metric[metric_name]
        pairs = zip(samples_by_series[series_name], samples_by_series[reference_series_name], strict=True)
        return _summarize_series([sample / reference_sample for sample, reference_sample in pairs])

    def summarize_samples(self) -> SummariesByMetric:
        """Return a summary for each metric name and series name."""
        return {
            metric_name: {series_name: _summarize_series(samples) for series_name, samples in samples_by_series.items()}
            for metric_name, samples_by_series in self._samples_by_metric.items()
        }


def compute_percentile(samples: Sequence[float], percentile_rank: int) -> float:
    return quantiles(samples, n=100)[percentile_rank - 1]


def _summarize_series(samples: Sequence[float]) -> SampleSummary:
    return SampleSummary(
        median=round(median(samples), 3), min=round(min(samples), 3), max=round(max(samples), 3), runs=len(samples)
    )
