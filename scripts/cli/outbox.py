"""The `outbox` commands, for parked rows."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from relay import parked_rows
from scripts.cli.arguments import open_database
from scripts.cli.output import json_option, print_records, print_table, show_progress
from sql.connection import Connection

ROW_ID_TYPE = click.IntRange(-(1 << 63), (1 << 63) - 1)
RESPONSE_TIMEOUT_SECONDS = 600  # A parked row can block millions of rows.
LOCK_TIMEOUT_SECONDS = 60

command = click.Group("outbox")


@command.command("list")
@json_option
def list_parked_rows(as_json: bool) -> None:
    """Show the parked rows."""
    with show_progress("Reading"), _open_transaction() as connection:
        rows = parked_rows.list_parked_rows(connection)
    print_table(rows, as_json=as_json, empty_message="No parked rows.")


@command.command("retry")
@click.argument("ids", nargs=-1, type=ROW_ID_TYPE)
@click.option("--all", "select_all", is_flag=True, help="Every parked row.")
@json_option
def retry_parked_rows(ids: tuple[int, ...], select_all: bool, as_json: bool) -> None:
    """Queue parked rows again, with the rows that they block."""
    if bool(ids) == select_all:
        raise click.UsageError("give row ids or --all")
    with show_progress("Releasing"), _open_transaction() as connection:
        rows = parked_rows.requeue_parked_rows(connection, ids or None)
    queued_rows = [{"id": row["id"], "topic": row["topic"], "state": "queued"} for row in rows]
    print_table(queued_rows, as_json=as_json, empty_message="No parked rows.")


@command.command("discard")
@click.argument("ids", nargs=-1, type=ROW_ID_TYPE, required=True)
@json_option
def discard_parked_rows(ids: tuple[int, ...], as_json: bool) -> None:
    """Print parked rows in full, delete them, and release the rows that they block."""
    with _open_transaction() as connection:
        # Printing precedes the commit, so a row is not deleted if its output fails.
        print_records(parked_rows.delete_parked_rows(connection, ids), as_json=as_json)


@contextmanager
def _open_transaction() -> Iterator[Connection]:
    with (
        open_database("outbox", response_timeout_seconds=RESPONSE_TIMEOUT_SECONDS) as database,
        database.begin_transaction(lock_timeout_seconds=LOCK_TIMEOUT_SECONDS) as connection,
    ):
        yield connection
