"""Indexes for the closer and for `erase`, built without blocking writers."""

from alembic import op

revision = "0002"
down_revision = "0001"

_INDEXES = {
    "ix_sessions_idle": "sessions (last_activity_at) WHERE duration IS NULL",
    "ix_sessions_ended": "sessions (ended_at) WHERE ended_at IS NOT NULL",
    "ix_sessions_user": "sessions (user_id) WHERE user_id IS NOT NULL",
    "ix_property_object_views_open": "property_object_views (session_id) WHERE duration IS NULL",
}


def upgrade() -> None:
    with op.get_context().autocommit_block():
        for name, definition in _INDEXES.items():
            op.execute(f"DROP INDEX CONCURRENTLY IF EXISTS user_activity.{name}")  # An interrupted build leaves one.
            op.execute(f"CREATE INDEX CONCURRENTLY {name} ON user_activity.{definition}")
