"""The consumer's offsets, and an index on the keys of held outbox rows."""

from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    with op.get_context().autocommit_block():
        # An interrupted build leaves an invalid index.
        op.execute("DROP INDEX CONCURRENTLY IF EXISTS user_activity.ix_outbox_held_key")
        op.execute(
            "CREATE INDEX CONCURRENTLY ix_outbox_held_key ON user_activity.outbox (sha256(key), (topic || ''), id) "
            "WHERE held::int = 1"
        )
    op.execute("""
CREATE TABLE user_activity.consumer_offsets (
    partition integer PRIMARY KEY,
    topic_id uuid,
    next_offset bigint,
    leader_epoch integer NOT NULL DEFAULT -1,
    applied_through timestamptz,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now()
) WITH (autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false)""")
