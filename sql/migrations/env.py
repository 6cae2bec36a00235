"""Alembic's entry point. Without a connection, it prints the SQL."""

from alembic import context

# CREATE SCHEMA IF NOT EXISTS requires the CREATE privilege even if an administrator has already created the schema.
CREATE_SCHEMA_SQL = (
    "DO $$ BEGIN IF to_regnamespace('user_activity') IS NULL THEN CREATE SCHEMA user_activity; END IF; END $$"
)

context.configure(
    connection=context.config.attributes["connection"],
    dialect_name="postgresql",
    version_table_schema="user_activity",
)
with context.begin_transaction():
    # Lookups queue behind a statement that waits for a table lock, so time out early. `apply_migrations` retries.
    context.execute("SET LOCAL lock_timeout = '500ms'")
    context.execute(CREATE_SCHEMA_SQL)
    context.run_migrations()
