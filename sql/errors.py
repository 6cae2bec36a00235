"""Database errors, and their classification as retriable or not."""

from typing import Any

import psycopg

# SQLSTATE codes and classes that describe the server or its configuration, and not the data of one event.
_RETRIABLE_SQLSTATE_PREFIXES = (
    "08",  # Connection failure.
    "25",  # Read-only transaction, or transaction timeout.
    "28",  # Authentication failure.
    "3D",  # Missing database.
    "3F",  # Missing schema.
    "40",  # Deadlock.
    "42",  # Missing privilege, table, column or function.
    "53",  # Disk, memory or connections exhausted.
    "54000",  # Program limit, which includes the stop before transaction id wraparound.
    "55",  # Lock timeout.
    "57",  # Shutdown, or statement timeout.
    "58",  # I/O error.
    "F0",  # Configuration file error.
    "XX001",  # Corrupt data.
    "XX002",  # Corrupt index.
)


class SchemaOutdatedError(psycopg.OperationalError):
    def __init__(self, actual_revision: str | None, required_revision: str) -> None:
        state = f"at {actual_revision}" if actual_revision else "missing"
        super().__init__(f"the schema is {state} and {required_revision} is required: run `user-activity migrate`")


class ResponseTimeoutError(psycopg.OperationalError):
    def __init__(self, timeout_seconds: float | None) -> None:
        super().__init__(f"PostgreSQL query timed out after {timeout_seconds} s")


class NotPrimaryError(psycopg.OperationalError):
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        super().__init__(f"the server at {connection.info.host}:{connection.info.port} is a standby or is read-only")


class ConcurrentUpdateError(Exception):
    """Another transaction changed what this one had read. Roll back and retry; the connection remains usable."""


def is_retriable(error: BaseException) -> bool:
    """Return whether the same operation can succeed later without a change to its input."""
    if isinstance(error, psycopg.Error) and error.sqlstate:
        return error.sqlstate.startswith(_RETRIABLE_SQLSTATE_PREFIXES)
    return isinstance(error, psycopg.OperationalError | psycopg.InterfaceError)
