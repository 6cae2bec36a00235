"""Direct access to PostgreSQL, for preparing and inspecting a test's rows."""

import secrets
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from importlib.resources import files
from urllib.parse import urlsplit

import psycopg
from psycopg.rows import namedtuple_row
from psycopg.types.json import Jsonb
from psycopg.types.string import TextLoader

from scripts.stack.child import wait_until
from scripts.stack.identity import generate_uuid
from sql.database import Database
from tests.support.constants import IP_ADDRESS, USER_AGENT

GRANTS_ADVISORY_LOCK_ID = 1
# `consumer_offsets` is omitted: a running consumer treats a deleted row as a lost commit.
DATA_TABLES = (
    "property_object_views",
    "sessions",
    "skipped_sign_ins",
    "sign_outs",
    "erased_users",
    "idempotency_keys",
    "outbox",
    "dead_letter_states",
)


def get_past_time(**timedelta_arguments):
    """Return the current time minus an interval, as in `get_past_time(minutes=5)`."""
    return datetime.now(UTC) - timedelta(**timedelta_arguments)


def lock_session(connection, session):
    """Lock the row of `session` until the transaction of `connection` ends."""
    connection.execute("SELECT FROM sessions WHERE id = %s FOR UPDATE", [session.id])


@contextmanager
def create_temporary_database(server_url, template_url=None):
    """Yield the URL of a new database, which is empty or a copy of `template_url`, and drop it afterwards."""
    name = f"ua_test_{secrets.token_hex(6)}"
    template_name = _get_database_name(template_url) if template_url else "template0"
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} TEMPLATE {template_name}")
        try:
            yield _replace_database_name(server_url, name)
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


def _get_database_name(url):
    return urlsplit(url).path.removeprefix("/")


def _replace_database_name(url, name):
    return urlsplit(url)._replace(path=f"/{name}").geturl()


class DatabaseHelper:
    """Runs SQL as a superuser in the `user_activity` schema. Rows are named tuples, and UUIDs are strings."""

    def __init__(self, url):
        self.url = url
        self.name = _get_database_name(url)
        self.database = Database(url, "test")  # For calls to application code.
        self._connection = None

    def connect(self, **options):
        """Return a new connection, which the caller closes. It is not in autocommit mode by default."""
        connection = psycopg.connect(
            self.url, row_factory=namedtuple_row, options="-csearch_path=user_activity", **options
        )
        connection.adapters.register_loader("uuid", TextLoader)
        return connection

    def close(self):
        """Close the connections. The next statement opens a new one."""
        self.database.close()
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def execute(self, statement, *parameters):
        """Run `statement` in autocommit mode. Return its rows, or None if it has no result set."""
        if self._connection is None:
            self._connection = self.connect(autocommit=True)
        cursor = self._connection.execute(statement, parameters or None)
        return cursor.fetchall() if cursor.description else None

    def fetch_value(self, statement, *parameters):
        """Return the first column of the first row."""
        return self.execute(statement, *parameters)[0][0]

    def count_rows(self, from_clause, *parameters):
        return self.fetch_value(f"SELECT count(*) FROM {from_clause}", *parameters)

    def get_sessions(self, anonymous_id):
        """Return the sessions of a device, oldest first."""
        statement = "SELECT * FROM sessions WHERE anonymous_id = %s ORDER BY created_at, linked_at"
        return self.execute(statement, anonymous_id)

    def insert_row(self, table, **columns):
        """Return the inserted row, including its default values."""
        placeholders = ", ".join(["%s"] * len(columns))
        statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({placeholders}) RETURNING *"
        return self.execute(statement, *columns.values())[0]

    def insert_session(self, anonymous_id=None, user_id=None, *, ended=False, **columns):
        """Insert a session that started an hour ago and, if it has a `user_id`, was linked 30 minutes ago.

        `last_sign_in_at` and `link_message_id` stay NULL, as in a row that another service wrote.
        """
        defaults = {
            "anonymous_id": anonymous_id or generate_uuid(),
            "user_id": user_id,
            "created_at": get_past_time(hours=1),
            "last_activity_at": get_past_time(minutes=1),
            "linked_at": get_past_time(minutes=30) if user_id else None,
            "device_user_agent": USER_AGENT,
            "device_ip_address": IP_ADDRESS,
        }
        if ended:
            defaults |= {"status": "Inactive", "ended_at": get_past_time(minutes=1), "duration": timedelta(minutes=59)}
        return self.insert_row("sessions", **defaults | columns)

    def insert_guest_sessions(self, count):
        """Insert a guest session for each of `count` new devices, and return their anonymous ids."""
        rows = self.execute(
            "INSERT INTO sessions (anonymous_id) SELECT gen_random_uuid() FROM generate_series(1, %s) "
            "RETURNING anonymous_id",
            count,
        )
        return [row.anonymous_id for row in rows]

    def insert_view(self, session, **columns):
        """Insert an Active view that started 5 minutes ago."""
        defaults = {
            "session_id": session.id,
            "property_object_id": generate_uuid(),
            "created_at": get_past_time(minutes=5),
        }
        return self.insert_row("property_object_views", **defaults | columns)

    def end_active_session(self, anonymous_id):
        """End the device's Active session, if it has one, without writing an event."""
        self.execute(
            "UPDATE sessions SET status = 'Inactive', ended_at = now(), duration = '0' "
            "WHERE anonymous_id = %s AND status = 'Active'",
            anonymous_id,
        )

    def insert_skipped_sign_in(self, anonymous_id, user_id, **columns):
        """Insert a sign-in that found no Active session 10 minutes ago."""
        defaults = {
            "anonymous_id": anonymous_id,
            "user_id": user_id,
            "signed_in_at": get_past_time(minutes=10),
            "message_id": generate_uuid(),
            "outcome": "skipped-no-active-session",
        }
        return self.insert_row("skipped_sign_ins", **defaults | columns)

    def insert_sign_out(self, anonymous_id, user_id, signed_out_at=None):
        """The default time is 10 minutes ago."""
        signed_out_at = signed_out_at or get_past_time(minutes=10)
        return self.insert_row("sign_outs", anonymous_id=anonymous_id, user_id=user_id, signed_out_at=signed_out_at)

    def insert_outbox_row(self, topic, key=None, payload=b"", **headers):
        return self.insert_row("outbox", topic=topic, key=key, payload=payload, headers=Jsonb(headers))

    def delete_all_rows(self):
        # TRUNCATE would wait for, and could deadlock with, the transactions of running processes.
        for table in DATA_TABLES:
            self.execute(f"DELETE FROM {table}")

    def apply_grants(self):
        """Run every script in `sql/grants`."""
        # The scripts create cluster-wide roles, so xdist workers must not run them concurrently. An advisory lock is
        # local to a database, so every worker takes it in `postgres`.
        with psycopg.connect(_replace_database_name(self.url, "postgres")) as lock_connection:
            lock_connection.execute("SELECT pg_advisory_xact_lock(%s)", [GRANTS_ADVISORY_LOCK_ID])
            for script in files("sql").joinpath("grants").iterdir():
                self.execute(script.read_text())

    def get_role_url(self, role):
        """Return a URL whose connections have only the privileges of `sql/grants/<role>.sql`."""
        separator = "&" if "?" in self.url else "?"
        return f"{self.url}{separator}options=-crole%3Duser_activity_{role}"

    def inject_write_error(self, table, condition, error="raise_exception", message="'refused'"):
        """Make each INSERT or UPDATE on `table` fail if `condition` is true, until `remove_write_error` is called.

        `condition` and `message` are SQL expressions, and `error` is a PL/pgSQL condition name.
        """
        self.execute(f"""
            CREATE FUNCTION raise_injected_error() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
            AS $$ BEGIN RAISE {error} USING MESSAGE = {message}; END $$;
            CREATE TRIGGER raise_injected_error BEFORE INSERT OR UPDATE ON {table}
            FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION raise_injected_error()
        """)

    def remove_write_error(self):
        self.execute("DROP FUNCTION raise_injected_error CASCADE")

    def wait_until_blocked(self, count=1):
        """Wait until at least `count` connections to this database are waiting for a lock."""
        blocked_connections = "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
        wait_until(f"{count} connections to block on a lock", lambda: self.count_rows(blocked_connections) >= count)
