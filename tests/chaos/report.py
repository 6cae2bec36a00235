"""The report of a chaos run."""

from collections.abc import Mapping
from dataclasses import dataclass

import click

from tests.chaos.audit import AuditResult
from tests.chaos.memory import MemoryUsage


@dataclass(frozen=True, kw_only=True)
class ChaosReport:
    seed: int
    sign_in_count: int
    sign_in_device_count: int
    tracker_device_count: int
    idle_session_count: int
    fault_count: int
    failover_count: int
    memory_usage_by_service: dict[str, MemoryUsage]
    audit_result: AuditResult


def print_report(report: ChaosReport) -> None:
    click.echo(
        f"Seed {report.seed}: {report.sign_in_count:,} sign-ins on {report.sign_in_device_count:,} devices, "
        f"{report.fault_count} faults, of which {report.failover_count} were failovers."
    )
    click.echo(
        f"{report.tracker_device_count:,} other devices used the tracker, and {report.idle_session_count:,} were idle."
    )
    for service_name, usage in report.memory_usage_by_service.items():
        click.echo(
            f"{service_name} peak memory: {usage.first_half_megabytes:.0f} MB in the first half, "
            f"{usage.second_half_megabytes:.0f} MB in the second."
        )
    _print_counts("Violations:", report.audit_result.violation_counts)
    if report.failover_count:
        _print_counts("Effects of the failovers, which are not violations:", report.audit_result.failover_effect_counts)


def _print_counts(heading: str, counts_by_description: Mapping[str, int]) -> None:
    click.echo(heading)
    for description, count in counts_by_description.items():
        click.echo(f"{count:>9}  {description}")
