"""Compares the idempotency keys and the consumers' logs with the sign-ins that a chaos run sent."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import msgspec
import psycopg

from consumer.idempotency import KEY_PREFIX
from sessions.models import Outcome
from tests.chaos.database import fetch_values
from tests.chaos.failover import FailoverHistory

# A redelivered message can have these outcomes any number of times. It can have any other outcome only once.
_REPEATABLE_OUTCOMES = frozenset({Outcome.SKIPPED_DUPLICATE, Outcome.FAILED})

_SELECT_KEY_TIMES_SQL = "SELECT key, date_part('epoch', created_at) FROM idempotency_keys"
# The message ids of sign-ins are numbers. The pattern excludes the sessions that the tracker linked.
_SELECT_DUPLICATE_LINK_MESSAGE_IDS_SQL = """
SELECT link_message_id FROM sessions WHERE link_message_id ~ '^[0-9]' GROUP BY link_message_id HAVING count(*) > 1
"""


class _LogEntry(msgspec.Struct):
    timestamp: datetime
    event: str
    message_id: str | None = msgspec.field(default=None, name="MessageId")


class SignInCounts(NamedTuple):
    lost: int
    applied_twice: int  # It linked more than one session, or more than one of its commits survived.
    redone: int  # A failover lost its commit, and it was applied again.


def audit_sign_ins(
    connection: psycopg.Connection, sign_in_count: int, consumer_log_paths: Iterable[Path], history: FailoverHistory
) -> SignInCounts:
    stored_at_by_key: dict[str, float] = dict(connection.execute(_SELECT_KEY_TIMES_SQL).fetchall())
    application_counts: Counter[str] = Counter()
    redone_ids = set()
    for entry in _read_applied_entries(consumer_log_paths):
        message_id = str(entry.message_id)
        logged_at = entry.timestamp.timestamp()
        # An entry follows its commit. If the stored key is newer, the entry is that of another transaction.
        if logged_at < stored_at_by_key.get(KEY_PREFIX + message_id, 0) and history.can_report_lost_commit(logged_at):
            redone_ids.add(message_id)
        else:
            application_counts[message_id] += 1

    duplicate_ids = fetch_values(connection, _SELECT_DUPLICATE_LINK_MESSAGE_IDS_SQL)
    duplicate_ids.update(message_id for message_id, count in application_counts.items() if count > 1)
    return SignInCounts(
        lost=sum(f"{KEY_PREFIX}{number}" not in stored_at_by_key for number in range(sign_in_count)),
        applied_twice=len(duplicate_ids),
        redone=len(redone_ids),
    )


def _read_applied_entries(log_paths: Iterable[Path]) -> Iterator[_LogEntry]:
    applied_outcomes = set(Outcome) - _REPEATABLE_OUTCOMES
    decoder = msgspec.json.Decoder(_LogEntry)
    for log_path in log_paths:
        with log_path.open("rb") as log_file:
            for line in log_file:
                try:
                    entry = decoder.decode(line)
                except msgspec.DecodeError:
                    continue  # SIGKILL can truncate a line.
                if entry.event in applied_outcomes:
                    yield entry
