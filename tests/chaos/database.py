"""Direct access to the current primary of a chaos run."""

from typing import Any

import psycopg


def connect_to_primary(database_url: str, *, autocommit: bool = True) -> psycopg.Connection:
    return psycopg.connect(
        database_url, autocommit=autocommit, target_session_attrs="primary", options="-csearch_path=user_activity"
    )


def fetch_values(connection: psycopg.Connection, statement: str, *parameters: object) -> set[Any]:
    """Return the distinct values of a query that has one column."""
    return {value for (value,) in connection.execute(statement, parameters).fetchall()}


def count_stored_records(database_url: str) -> int:
    """Return the number of sign-in records that the consumers have stored."""
    with connect_to_primary(database_url) as connection:
        (record_count,) = fetch_values(connection, "SELECT coalesce(sum(next_offset), 0) FROM consumer_offsets")
    return int(record_count)
