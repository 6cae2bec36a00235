"""The schema after all migrations. A test verifies that the two agree."""

from datetime import datetime

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    DateTime,
    ForeignKey,
    Identity,
    Index,
    Integer,
    Interval,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    Text,
    Uuid,
    func,
    text,
)
from sqlalchemy.dialects.postgresql import INET, JSONB
from sqlalchemy.schema import SchemaItem

metadata = MetaData(schema="user_activity")

# `duration IS NULL` is equivalent to `status = 'Active'` (see `ck_*_duration`). Only the closer's queries use this
# predicate, so the planner cannot choose these partial indexes for other queries when statistics are stale.
_NOT_ENDED = text("duration IS NULL")


def _create_timestamp_column(name: str) -> Column[datetime]:
    return Column(name, DateTime(timezone=True), nullable=False, server_default=func.now())


def _create_lifecycle_columns(table_name: str) -> list[SchemaItem]:
    """Return the columns and constraints that sessions and views share. Each row is Active and then ends once."""
    return [
        Column("id", Uuid, primary_key=True, server_default=func.gen_random_uuid()),
        Column("status", Text, nullable=False, server_default="Active"),
        _create_timestamp_column("created_at"),
        _create_timestamp_column("last_activity_at"),
        Column("ended_at", DateTime(timezone=True)),
        Column("duration", Interval),
        CheckConstraint("status IN ('Active', 'Inactive')", name=f"ck_{table_name}_status"),
        CheckConstraint("(status = 'Active') = (ended_at IS NULL)", name=f"ck_{table_name}_ended_at"),
        CheckConstraint("(status = 'Active') = (duration IS NULL)", name=f"ck_{table_name}_duration"),
    ]


# No index contains `last_activity_at`, so that a heartbeat is a HOT update.
sessions = Table(
    "sessions",
    metadata,
    *_create_lifecycle_columns("sessions"),
    Column("anonymous_id", Uuid, nullable=False),
    Column("user_id", Uuid),
    Column("linked_at", DateTime(timezone=True)),
    Column("device_user_agent", Text),
    Column("device_ip_address", INET),
    Column("last_sign_in_at", DateTime(timezone=True)),
    Column("link_message_id", Text),
    CheckConstraint("(user_id IS NULL) = (linked_at IS NULL)", name="ck_sessions_linked_at"),
    Index("ux_sessions_active_anonymous", "anonymous_id", unique=True, postgresql_where=text("status = 'Active'")),
    Index("ix_sessions_link", "anonymous_id", "linked_at", "id", postgresql_include=["user_id"]),
    Index("ix_sessions_open", "created_at", postgresql_where=_NOT_ENDED),
    Index("ix_sessions_ended", "ended_at", postgresql_where=text("ended_at IS NOT NULL")),
    Index("ix_sessions_user", "user_id", postgresql_where=text("user_id IS NOT NULL")),
)

property_object_views = Table(
    "property_object_views",
    metadata,
    *_create_lifecycle_columns("property_object_views"),
    Column("session_id", Uuid, ForeignKey(sessions.c.id, ondelete="CASCADE"), nullable=False),
    Column("property_object_id", Uuid, nullable=False),
    Index("ix_property_object_views_session", "session_id"),
    Index("ix_property_object_views_open", "session_id", postgresql_where=_NOT_ENDED),
)

# Each user's latest sign-in on a device among those that changed no session.
skipped_sign_ins = Table(
    "skipped_sign_ins",
    metadata,
    Column("anonymous_id", Uuid, primary_key=True),
    Column("user_id", Uuid, primary_key=True),
    Column("signed_in_at", DateTime(timezone=True), nullable=False),
    Column("message_id", Text),
    Column("outcome", Text, nullable=False),
    # Whether it became the device's latest sign-in when it was applied. Among equal times, only the first did.
    Column("was_latest", Boolean, nullable=False, server_default="true"),
    Index("ix_skipped_sign_ins_user", "user_id"),
    Index("ix_skipped_sign_ins_time", "signed_in_at"),
)

sign_outs = Table(
    "sign_outs",
    metadata,
    Column("user_id", Uuid, primary_key=True),
    Column("anonymous_id", Uuid, primary_key=True),
    Column("signed_out_at", DateTime(timezone=True), nullable=False),
    Index("ix_sign_outs_time", "signed_out_at"),
)

erased_users = Table(
    "erased_users",
    metadata,
    Column("user_hash", LargeBinary, primary_key=True),
    Column("erased_at", DateTime(timezone=True), nullable=False),
)

idempotency_keys = Table(
    "idempotency_keys",
    metadata,
    Column("key", Text(collation="C"), primary_key=True),
    _create_timestamp_column("created_at"),
    Index("ix_idempotency_keys_created_at", "created_at"),
)

# One row per partition of the sign-in topic. It is written in the same transaction as the sign-ins.
consumer_offsets = Table(
    "consumer_offsets",
    metadata,
    Column("partition", Integer, primary_key=True, autoincrement=False),
    Column("topic_id", Uuid),  # Null if the broker reports no topic ids.
    Column("next_offset", BigInteger),  # Every earlier record is stored. Null means the start of the partition.
    Column("leader_epoch", Integer, nullable=False, server_default=text("-1")),
    # Every record that the broker held at this time is stored. Null until the consumer first catches up.
    Column("applied_through", DateTime(timezone=True)),
    _create_timestamp_column("created_at"),
    _create_timestamp_column("updated_at"),  # Changes with every write, so it also serves as the row's version.
)

# A parked row has an `error`. It and the rows that it blocks are `held`, which moves them out of the primary key range
# that the relay scans.
outbox = Table(
    "outbox",
    metadata,
    Column("id", BigInteger, Identity(), nullable=False),
    Column("topic", Text(collation="C"), nullable=False),
    Column("key", LargeBinary),
    Column("payload", LargeBinary, nullable=False),
    Column("headers", JSONB, nullable=False, server_default="{}"),
    _create_timestamp_column("created_at"),
    Column("held", Boolean, nullable=False, server_default="false"),
    Column("error", Text),
    PrimaryKeyConstraint("held", "topic", "id"),
    CheckConstraint(
        """jsonb_typeof(headers) = 'object' AND NOT headers @? 'strict $.* ? (@.type() != "string")'""",
        name="ck_outbox_headers_are_text",
    ),
    Index("ix_outbox_parked", "id", postgresql_where=text("error IS NOT NULL")),
    # `topic || ''` and `held::int` keep the planner from using the primary key, with which it would scan all held rows.
    Index(
        "ix_outbox_held_key", text("sha256(key)"), text("(topic || '')"), "id", postgresql_where=text("held::int = 1")
    ),
    Index("ix_outbox_parked_key", "topic", text("sha256(key)"), postgresql_where=text("error IS NOT NULL")),
)

# Dead letters are stored in Kafka. This table records which of them an operator has replayed or dismissed.
dead_letter_states = Table(
    "dead_letter_states",
    metadata,
    Column("id", Text, primary_key=True),
    Column("state", Text, nullable=False),
    _create_timestamp_column("created_at"),
    CheckConstraint("state IN ('applied', 'dismissed')", name="ck_dead_letter_states_state"),
)
