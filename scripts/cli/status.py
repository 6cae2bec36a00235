"""The `status` command."""

import sys

import click

from runtime.escaping import escape_unprintable
from runtime.kafka.settings import KafkaSettings
from runtime.settings import DatabaseSettings, load_settings
from scripts.cli.output import json_option, print_json
from scripts.cli.status_checks import CheckResult, run_status_checks


@click.command("status")
@json_option
def command(as_json: bool) -> None:
    """Show lag, blockers, the outbox and dead letters. Exits 1 if operator action is required."""
    results = run_status_checks(load_settings(DatabaseSettings).database_url, load_settings(KafkaSettings))
    if as_json:
        print_json({name: _convert_to_json(result) for name, result in results.items()})
    else:
        for name, result in results.items():
            click.echo(_format_line(name, result))
    sys.exit(1 if any(result.remediation for result in results.values()) else 0)


def _convert_to_json(result: CheckResult) -> dict[str, object]:
    return {"ok": not result.remediation, **result.details, "advice": result.remediation}


def _format_line(name: str, result: CheckResult) -> str:
    label = click.style("FIX", fg="red", bold=True) if result.remediation else click.style("ok ", fg="green")
    text = f"{result.summary}  → {result.remediation}" if result.remediation else result.summary
    return f"{label}  {name.replace('_', ' '):<18} {escape_unprintable(text)}"
