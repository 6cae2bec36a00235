"""Stops a relay at a known point of its transaction."""

from contextlib import contextmanager

# The function overrides the relay's `lock_timeout`, which would otherwise end the wait after one second.
_CREATE_TRIGGER_SQL = """
CREATE OR REPLACE FUNCTION wait_for_test_lock() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
AS $$ BEGIN PERFORM pg_advisory_xact_lock_shared(hashtext('block_outbox_deletes')); RETURN NULL; END $$;
CREATE OR REPLACE TRIGGER wait_for_test_lock AFTER DELETE ON outbox EXECUTE FUNCTION wait_for_test_lock()
"""


@contextmanager
def block_outbox_deletes(db):
    """Make a relay wait in its DELETE, where it holds the relay lock and has not committed its batch.

    `db.wait_until_blocked()` returns once a relay has reached that point.
    """
    db.execute(_CREATE_TRIGGER_SQL)
    with db.connect() as lock_connection:
        lock_connection.execute("SELECT pg_advisory_xact_lock(hashtext('block_outbox_deletes'))")
        yield
