"""The `migrate` command, and the schema that it creates."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from sqlalchemy import NullPool, create_engine

from sql.tables import metadata
from tests.support.harness import run_cli

SELECT_DEFINITIONS_SQL = """
SELECT concat_ws(' ', table_name, column_name, udt_name, is_nullable, column_default, is_identity, collation_name)
FROM information_schema.columns WHERE table_schema = 'user_activity'
UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'user_activity'
UNION ALL SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint
WHERE connamespace = 'user_activity'::regnamespace
"""


def get_schema_definitions(db):
    """Return the definition of every column, index and constraint, except those of Alembic's own table."""
    return sorted(definition for (definition,) in db.execute(SELECT_DEFINITIONS_SQL) if "version_num" not in definition)


def get_revision(db):
    return db.fetch_value("TABLE alembic_version")


def test_declared_tables_match_migrations(db, empty_db):
    empty_db.execute("CREATE SCHEMA user_activity")
    engine = create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(empty_db.url), poolclass=NullPool)
    metadata.create_all(engine)
    migrated_definitions = get_schema_definitions(db)
    assert len(migrated_definitions) > 50
    assert get_schema_definitions(empty_db) == migrated_definitions


def test_migrate_succeeds_when_run_concurrently_and_repeatedly(db, empty_db):
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(run_cli, "migrate", UA_DATABASE_URL=empty_db.url) for _ in range(3)]
    concurrent_runs = [future.result() for future in futures]
    repeated_run = run_cli("migrate", UA_DATABASE_URL=empty_db.url)
    for completed_process in [*concurrent_runs, repeated_run]:
        assert completed_process.stderr == ""
        assert completed_process.stdout == f"The schema is at {get_revision(db)}.\n"
        assert completed_process.returncode == 0
    assert get_schema_definitions(empty_db) == get_schema_definitions(db)


def test_printed_sql_creates_same_schema(db, empty_db):
    for statement in run_cli("migrate", "--sql").stdout.split(";\n\n"):
        empty_db.execute(statement)
    assert get_schema_definitions(empty_db) == get_schema_definitions(db)
    assert get_revision(empty_db) == get_revision(db)


def test_migrate_keeps_newer_revision(db):
    db.execute("UPDATE alembic_version SET version_num = '9999'")
    assert run_cli("migrate", UA_DATABASE_URL=db.url).stdout == "The schema is at 9999.\n"


@pytest.mark.parametrize(
    ("assignments", "constraint_name"),
    [
        ("status = 'Inactive', duration = '0'", "ck_sessions_ended_at"),
        ("duration = '0'", "ck_sessions_duration"),
        ("user_id = id", "ck_sessions_linked_at"),
        ("anonymous_id = (SELECT anonymous_id FROM sessions LIMIT 1)", "ux_sessions_active_anonymous"),
    ],
)
def test_constraint_rejects_inconsistent_session(db, assignments, constraint_name):
    db.insert_guest_sessions(2)
    with pytest.raises(psycopg.IntegrityError, match=constraint_name):
        db.execute(f"UPDATE sessions SET {assignments}")
