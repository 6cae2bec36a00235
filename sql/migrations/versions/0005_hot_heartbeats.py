"""Make a heartbeat a HOT update: no index contains `last_activity_at`, and each new page has room for row versions."""

from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    with op.get_context().autocommit_block():
        op.execute("DROP INDEX CONCURRENTLY IF EXISTS user_activity.ix_sessions_idle")
    op.execute("ALTER TABLE user_activity.sessions SET (fillfactor = 90)")
    op.execute("ALTER TABLE user_activity.property_object_views SET (fillfactor = 90)")
