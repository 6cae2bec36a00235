"""Runs benchmark suites and prints their results."""

import gc
import os
import platform
from collections.abc import Callable, Sequence

import click
import psutil

from benchmarks import api, consumer, pipeline, relay, scale
from benchmarks.results import BenchmarkResults
from scripts.cli.output import print_json, print_table
from scripts.stack.stack import LocalStack, start_stack

SUITES_BY_NAME: dict[str, Callable[[LocalStack, BenchmarkResults], None]] = {
    "relay": relay.run_suite,
    "consumer": consumer.run_suite,
    "api": api.run_suite,
    "pipeline": pipeline.run_suite,
    "scale": scale.run_suite,
}
DEFAULT_SUITE_NAMES = ("relay", "consumer", "api", "pipeline")

# A modest production server, with fsync on. Debezium needs logical decoding, and its replication connection must not
# time out while its process is suspended.
POSTGRES_CONFIG = {"shared_buffers": "2GB", "max_wal_size": "8GB", "wal_level": "logical", "wal_sender_timeout": "0"}

BYTES_PER_GIBIBYTE = 2**30


def run_suites(suite_names: Sequence[str]) -> BenchmarkResults:
    """Run each suite on a new stack. Raises `VerificationError` if a system under test produces incorrect output."""
    # This process holds millions of objects. A garbage collection would take CPU time from the system under test.
    gc.disable()
    results = BenchmarkResults()
    for suite_name in suite_names:
        run_suite = SUITES_BY_NAME[suite_name]
        with start_stack(postgres_config=POSTGRES_CONFIG, optimize_for_throughput=True) as stack:
            run_suite(stack, results)
    return results


def print_json_report(results: BenchmarkResults) -> None:
    machine = {
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / BYTES_PER_GIBIBYTE),
        "platform": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
    }
    medians = {name: summary["median"] for name, summary in results.ratios.items()}
    print_json(
        {"ratios": medians, "ratio_ranges": results.ratios, "measures": results.summarize_samples(), "machine": machine}
    )


def print_table_report(results: BenchmarkResults) -> None:
    summary_rows = [
        {"measure": metric_name, "series": series_name, **summary}
        for metric_name, summaries_by_series in results.summarize_samples().items()
        for series_name, summary in summaries_by_series.items()
    ]
    ratio_rows = [{"ratio": name, **summary} for name, summary in results.ratios.items()]
    print_table(summary_rows, as_json=False, empty_message="")
    click.echo()
    print_table(ratio_rows, as_json=False, empty_message="")
