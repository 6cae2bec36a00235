"""The `export` command."""

import click

from scripts.cli.arguments import open_database, parse_guid_parameter
from scripts.cli.output import print_json
from sessions.history import export_user


@click.command("export")
@click.option("--user", "user_id", required=True, callback=parse_guid_parameter, metavar="ID")
@click.option("--json", is_flag=True, expose_value=False, help="Has no effect: the output is always JSON.")
def command(user_id: str) -> None:
    with open_database("export") as database, database.begin_transaction() as connection:
        document = export_user(connection, user_id)
    print_json(document)
