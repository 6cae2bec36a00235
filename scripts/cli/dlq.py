"""The `dlq` commands, for dead letters."""

import time
from collections import Counter
from itertools import chain
from operator import itemgetter
from typing import Any

import click

from consumer.dlq.replay import replay_dead_letters
from consumer.dlq.store import DeadLetter, DeadLetterState, set_dead_letter_state
from consumer.settings import ReplaySettings
from runtime.errors import CommandError
from runtime.settings import load_settings
from scripts.cli.dlq_selector import DeadLetterSelector, add_selector_options
from scripts.cli.output import print_records, print_table
from sessions.models import Outcome
from sql.database import Database

type Row = dict[str, Any]

command = click.Group("dlq")


@command.command("list")
@add_selector_options(all_by_default=True)
def list_selected(selector: DeadLetterSelector, database: Database, as_json: bool) -> None:
    """Show each dead letter and its state."""
    rows = [_format_summary(dead_letter) for dead_letter in chain.from_iterable(selector.iterate_pages(database))]
    print_table(_sort_by_position(rows), as_json=as_json, empty_message="No dead letters.")
    if rows and not as_json:
        click.echo()
        print_table(_count_by_code(rows))


@command.command("show")
@add_selector_options()
def show_selected(selector: DeadLetterSelector, database: Database, as_json: bool) -> None:
    """Print dead letters in full."""
    rows = []
    for dead_letter in chain.from_iterable(selector.iterate_pages(database)):
        record = dead_letter.message.record
        details = {"key": record.key, "headers": record.headers, "value": record.value}
        rows.append(_format_summary(dead_letter) | details)
    print_records(_sort_by_position(rows), as_json=as_json)


@command.command("dismiss")
@add_selector_options()
def dismiss_selected(selector: DeadLetterSelector, database: Database, as_json: bool) -> None:
    """Close open dead letters without applying them."""
    rows = []
    for page in selector.iterate_pages(database):
        open_dead_letters = [dead_letter for dead_letter in page if dead_letter.state is DeadLetterState.OPEN]
        with database.begin_transaction() as connection:
            set_dead_letter_state(connection, open_dead_letters, DeadLetterState.DISMISSED)
        for dead_letter in open_dead_letters:
            rows.append(_format_identifiers(dead_letter) | {"state": DeadLetterState.DISMISSED})
    print_table(_sort_by_position(rows), as_json=as_json, empty_message="No open dead letters among those.")


@command.command("replay")
@click.option("--dry-run", is_flag=True, help="Print the outcomes and change nothing.")
@add_selector_options()
def replay_selected(selector: DeadLetterSelector, database: Database, as_json: bool, dry_run: bool) -> None:
    """Apply dead letters with the linking rule. A dismissed one is replayed only if it is named."""
    guard = load_settings(ReplaySettings).stale_guard
    rows = []
    try:
        for page in selector.iterate_pages(database):
            dead_letters = [
                dead_letter
                for dead_letter in page
                if selector.has_identifiers or dead_letter.state is not DeadLetterState.DISMISSED
            ]
            for result in replay_dead_letters(database, dead_letters, guard, dry_run=dry_run):
                rows.append(
                    _format_identifiers(result.dead_letter) | {"outcome": result.outcome, "reason": result.error}
                )
    finally:  # The results before a failure or an interruption are still reported.
        print_table(_sort_by_position(rows), as_json=as_json, empty_message="Nothing was replayed.")
    failed_count = sum(row["outcome"] is Outcome.FAILED for row in rows)
    if failed_count:
        raise CommandError(f"{failed_count} of {len(rows)} could not be applied")


def _format_identifiers(dead_letter: DeadLetter) -> Row:
    record = dead_letter.message.record
    return {"partition": record.partition, "offset": record.offset, "message_id": dead_letter.message.id}


def _format_summary(dead_letter: DeadLetter) -> Row:
    return _format_identifiers(dead_letter) | {
        "age_seconds": round(time.time() - dead_letter.failed_at.timestamp()),
        "state": dead_letter.state,
        "code": dead_letter.error.code,
        "reason": dead_letter.error.reason,
    }


def _count_by_code(rows: list[Row]) -> list[Row]:
    total_counts = Counter(row["code"] for row in rows)
    open_counts = Counter(row["code"] for row in rows if row["state"] is DeadLetterState.OPEN)
    return [{"code": code, "count": count, "open": open_counts[code]} for code, count in total_counts.most_common()]


def _sort_by_position(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=itemgetter("partition", "offset"))
