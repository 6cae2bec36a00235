"""Inputs that several commands share."""

from contextlib import closing

import click

from runtime.settings import DatabaseSettings, load_settings
from sessions.guids import parse_guid
from sql.database import Database


def parse_guid_parameter(_context: click.Context, _parameter: click.Parameter, text: str | None) -> str | None:
    """A click callback that normalizes a Guid."""
    if text is None:
        return None
    guid = parse_guid(text.strip())
    if not guid:
        raise click.BadParameter("it must be a Guid other than the nil Guid")
    return guid


def open_database(application_name: str, *, response_timeout_seconds: float = 15) -> closing[Database]:
    """Return a context manager for the database that `UA_DATABASE_URL` names."""
    url = load_settings(DatabaseSettings).database_url
    return closing(Database(url, application_name, response_timeout_seconds=response_timeout_seconds))
