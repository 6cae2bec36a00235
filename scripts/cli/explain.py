"""The `explain` command."""

from typing import Any

import click

from scripts.cli.arguments import open_database, parse_guid_parameter
from scripts.cli.output import json_option, print_json, print_records, print_table
from sessions.history import list_device_sessions, list_device_skipped_sign_ins, list_user_devices
from sessions.queries import build_link_response, get_device_links
from sql.connection import Connection

type DeviceReport = dict[str, Any]


@click.command("explain")
@click.argument("anonymous_id", required=False, callback=parse_guid_parameter)
@click.option("--user", "user_id", callback=parse_guid_parameter, metavar="ID", help="Every device of this user.")
@json_option
def command(anonymous_id: str | None, user_id: str | None, as_json: bool) -> None:
    """Show a device's sessions and skipped sign-ins, and the endpoint's response."""
    if bool(anonymous_id) == bool(user_id):
        raise click.UsageError("give either ANONYMOUS_ID or --user")
    with open_database("explain") as database, database.begin_transaction() as connection:
        anonymous_ids = [anonymous_id] if anonymous_id else list_user_devices(connection, str(user_id))
        reports = [_build_report(connection, device_id, user_id) for device_id in anonymous_ids]
    if as_json:
        print_json(reports[0] if anonymous_id else {"user_id": user_id, "devices": reports})
        return
    if not reports:
        click.echo(f"No device is stored for user {user_id}.")
    for report in reports:
        _print_report(report)


def _build_report(connection: Connection, anonymous_id: str, user_id: str | None) -> DeviceReport:
    link = get_device_links(connection, [anonymous_id])[anonymous_id]
    return {
        "anonymous_id": anonymous_id,
        "owner_id": link.owner_id,
        "sessions": list_device_sessions(connection, anonymous_id),
        "skipped_sign_ins": list_device_skipped_sign_ins(connection, anonymous_id),
        "endpoint": build_link_response(anonymous_id, link, user_id),
    }


def _print_report(report: DeviceReport) -> None:
    if report["sessions"] or report["skipped_sign_ins"]:
        click.echo(f"Device {report['anonymous_id']}\n\nSessions:")
        print_records(report["sessions"] or [{"sessions": "none"}])
        click.echo("\nSkipped sign-ins:")
        rows = [
            {name: value for name, value in row.items() if name != "anonymous_id"} for row in report["skipped_sign_ins"]
        ]
        print_table(rows, empty_message="none")
        click.echo(f"\nLatest sign-in: {report['owner_id'] or 'none'}")
    else:
        click.echo(f"Device {report['anonymous_id']}: no such device is stored.")
    click.echo("\nThe endpoint's response:")
    print_records([report["endpoint"]])
    click.echo()
