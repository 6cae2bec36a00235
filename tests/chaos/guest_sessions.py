"""The sessions that a chaos run inserts or changes directly, as another service would."""

from collections.abc import Sequence
from datetime import timedelta

import psycopg

from scripts.stack.identity import generate_uuid
from tests.chaos.database import connect_to_primary, fetch_values

IDLE_SESSION_AGE = timedelta(hours=12)

_INSERT_SESSIONS_SQL = """
WITH new_sessions AS (
    INSERT INTO sessions (anonymous_id, created_at, last_activity_at)
    SELECT unnest(%(anonymous_ids)s::uuid[]), now() - %(age)s, now() - %(age)s
    RETURNING id
)
INSERT INTO property_object_views (session_id, property_object_id) SELECT id, id FROM new_sessions
"""
_MARK_SESSIONS_IDLE_SQL = """
UPDATE sessions SET last_activity_at = now() - %s
WHERE id IN (SELECT id FROM sessions WHERE anonymous_id = ANY(%s::uuid[]) AND status = 'Active' FOR UPDATE SKIP LOCKED)
"""
_INSERT_LINKED_SESSION_SQL = (
    "INSERT INTO sessions (anonymous_id, user_id, linked_at) VALUES (gen_random_uuid(), %s, now())"
)
_SELECT_IDLE_SESSION_SQL = "SELECT FROM sessions WHERE duration IS NULL AND last_activity_at < now() - %s LIMIT 1"
_SELECT_STORED_DEVICES_SQL = "SELECT anonymous_id FROM sessions WHERE anonymous_id = ANY(%s::uuid[])"


class SessionSeeder:
    """Each guest session has one open view."""

    def __init__(self, database_url: str) -> None:
        self.idle_anonymous_ids: list[str] = []
        self._database_url = database_url

    def insert_recent_sessions(self, anonymous_ids: Sequence[str]) -> None:
        """Insert guest sessions for the consumers to link."""
        self._execute_statement(_INSERT_SESSIONS_SQL, {"anonymous_ids": anonymous_ids, "age": timedelta(0)})

    def insert_idle_sessions(self, session_count: int) -> list[str]:
        """Insert guest sessions for the closers to end, and return the ids of their new devices."""
        anonymous_ids = [generate_uuid() for _ in range(session_count)]
        self._execute_statement(_INSERT_SESSIONS_SQL, {"anonymous_ids": anonymous_ids, "age": IDLE_SESSION_AGE})
        self.idle_anonymous_ids += anonymous_ids
        return anonymous_ids

    def mark_sessions_idle(self, anonymous_ids: Sequence[str]) -> None:
        """Make the closers end the Active sessions of these devices."""
        self._execute_statement(_MARK_SESSIONS_IDLE_SQL, [IDLE_SESSION_AGE, anonymous_ids])

    def insert_linked_session(self, user_id: str) -> None:
        self._execute_statement(_INSERT_LINKED_SESSION_SQL, [user_id])

    def _execute_statement(self, statement: str, parameters: psycopg.abc.Params) -> None:
        with connect_to_primary(self._database_url) as connection:
            connection.execute(statement, parameters)


def has_idle_sessions(connection: psycopg.Connection) -> bool:
    return connection.execute(_SELECT_IDLE_SESSION_SQL, [IDLE_SESSION_AGE]).rowcount > 0


def count_missing_devices(connection: psycopg.Connection, anonymous_ids: list[str]) -> int:
    return len(anonymous_ids) - len(fetch_values(connection, _SELECT_STORED_DEVICES_SQL, anonymous_ids))
