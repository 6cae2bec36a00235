"""Skipped sign-ins, sign-outs, erased users, and an index for the maximum session duration."""

from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    with op.get_context().autocommit_block():
        # An interrupted build leaves an invalid index.
        op.execute("DROP INDEX CONCURRENTLY IF EXISTS user_activity.ix_sessions_open")
        op.execute(
            "CREATE INDEX CONCURRENTLY ix_sessions_open ON user_activity.sessions (created_at) WHERE duration IS NULL"
        )
    op.execute("""
CREATE TABLE user_activity.skipped_sign_ins (
    anonymous_id uuid NOT NULL,
    user_id uuid NOT NULL,
    signed_in_at timestamptz NOT NULL,
    message_id text,
    outcome text NOT NULL,
    was_latest boolean NOT NULL DEFAULT true,
    PRIMARY KEY (anonymous_id, user_id)
);
CREATE INDEX ix_skipped_sign_ins_user ON user_activity.skipped_sign_ins (user_id);
CREATE INDEX ix_skipped_sign_ins_time ON user_activity.skipped_sign_ins (signed_in_at);

CREATE TABLE user_activity.sign_outs (
    user_id uuid NOT NULL,
    anonymous_id uuid NOT NULL,
    signed_out_at timestamptz NOT NULL,
    PRIMARY KEY (user_id, anonymous_id)
);
CREATE INDEX ix_sign_outs_time ON user_activity.sign_outs (signed_out_at);

CREATE TABLE user_activity.erased_users (
    user_hash bytea PRIMARY KEY,
    erased_at timestamptz NOT NULL
)""")
