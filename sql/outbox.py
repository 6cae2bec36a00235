"""Inserting messages into the outbox."""

from collections.abc import Sequence

import msgspec

from sql.connection import Connection

_COPY_SQL = "COPY user_activity.outbox (topic, key, payload, headers) FROM STDIN (FORMAT binary)"
# The binary format of `jsonb` is this version byte followed by the JSON text.
_JSONB_FORMAT_VERSION = b"\x01"


class OutboxMessage(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    topic: str
    key: bytes | None
    payload: bytes
    headers_json: bytes


def insert_messages(connection: Connection, messages: Sequence[OutboxMessage]) -> None:
    if not messages:
        return
    with connection.cursor().copy(_COPY_SQL) as copy:
        copy.set_types(["text", "bytea", "bytea", "bytea"])
        for message in messages:
            copy.write_row((message.topic, message.key, message.payload, _JSONB_FORMAT_VERSION + message.headers_json))
