"""The `migrate` command."""

import click

from runtime.settings import DatabaseSettings, load_settings
from sql.migrate import apply_migrations, print_migration_sql


@click.command("migrate")
@click.option("--sql", "as_sql", is_flag=True, help="Print the SQL instead of running it.")
def command(as_sql: bool) -> None:
    if as_sql:
        print_migration_sql()
        return
    revision = apply_migrations(load_settings(DatabaseSettings).database_url, on_lock_retry=_report_lock_retry)
    click.echo(f"The schema is at {revision}.")


def _report_lock_retry() -> None:
    click.echo("A table is locked; retrying.", err=True)
