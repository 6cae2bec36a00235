"""The `erase` command."""

import click
from psycopg.errors import LockNotAvailable
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_fixed

from scripts.cli.arguments import open_database, parse_guid_parameter
from scripts.cli.output import json_option, print_json
from sessions.erasure import ErasureCounts, erase_user, revoke_user
from sql.database import Database
from sql.errors import ConcurrentUpdateError

MAX_ATTEMPTS = 20
LOCK_TIMEOUT_SECONDS = 30
REVOKE_LOCK_TIMEOUT_SECONDS = 0.5
RESPONSE_TIMEOUT_SECONDS = 120
NOT_ERASED_LOCATIONS = [
    "Kafka topics, and outbox rows on their way there",
    "dead letters",
    "logs and traces",
    "backups",
]


@click.command("erase")
@click.option("--user", "user_id", required=True, callback=parse_guid_parameter, metavar="ID")
@click.option("--dry-run", is_flag=True, help="Print the counts and change nothing.")
@json_option
def command(user_id: str, dry_run: bool, as_json: bool) -> None:
    with open_database("erase", response_timeout_seconds=RESPONSE_TIMEOUT_SECONDS) as database:
        if not dry_run:
            _revoke_user(database, user_id)
        counts = _erase_user(database, user_id, dry_run=dry_run)._asdict()
    if as_json:
        print_json({"dry_run": dry_run, **counts, "out_of_reach": NOT_ERASED_LOCATIONS})
        return
    click.echo("Dry run: nothing has changed." if dry_run else "Erased.")
    for name, count in counts.items():
        click.echo(f"{count:>7}  {name.replace('_', ' ')}")
    click.echo(f"Not erased: {'; '.join(NOT_ERASED_LOCATIONS)}.")


@retry(
    retry=retry_if_exception_type(LockNotAvailable),
    stop=stop_after_attempt(MAX_ATTEMPTS),
    wait=wait_fixed(1),
    reraise=True,
)
def _revoke_user(database: Database, user_id: str) -> None:
    # The lock timeout is short, because sign-ins queue behind this transaction while it waits.
    with database.begin_transaction(lock_timeout_seconds=REVOKE_LOCK_TIMEOUT_SECONDS) as connection:
        revoke_user(connection, user_id)


@retry(retry=retry_if_exception_type(ConcurrentUpdateError), stop=stop_after_attempt(MAX_ATTEMPTS), reraise=True)
def _erase_user(database: Database, user_id: str, *, dry_run: bool) -> ErasureCounts:
    with database.begin_transaction(lock_timeout_seconds=LOCK_TIMEOUT_SECONDS, commit=not dry_run) as connection:
        return erase_user(connection, user_id)
