"""The `user-activity` command with deliberate bugs. A chaos run uses it to show that the audit detects lost sign-ins.

The consumer never rewinds to the offsets that are stored in PostgreSQL. If `EARLY_COMMIT_VARIABLE` is set, it also
commits offsets to Kafka before it stores their records, which loses sign-ins even without a failover.
"""

import os
from unittest.mock import patch

from consumer import recovery
from consumer.offsets import StoredOffset
from consumer.subscription import PollResult, SignInSubscription
from runtime.kafka.consumer_adapter import Position
from scripts.cli.main import main

EARLY_COMMIT_VARIABLE = "SABOTAGE_EARLY_COMMIT"

_original_poll_records = SignInSubscription.poll_records


def _start_at_group_offset(stored: StoredOffset, committed: Position | None) -> recovery.StartPoint:
    return recovery.StartPoint(stored=stored, position=committed)


def _start_at_last_written_offset(stored: StoredOffset, last_written: StoredOffset, *_: object) -> recovery.StartPoint:
    return recovery.StartPoint(stored=stored, position=last_written.position)


def _poll_and_commit(subscription: SignInSubscription, *, timeout_ms: int, paused: bool) -> PollResult:
    result = _original_poll_records(subscription, timeout_ms=timeout_ms, paused=paused)
    if result.records:
        subscription.commit_offsets(result.positions)
    return result


if __name__ == "__main__":
    patch.object(recovery, "choose_start_after_assignment", _start_at_group_offset).start()
    patch.object(recovery, "choose_start_after_conflict", _start_at_last_written_offset).start()
    if os.environ.get(EARLY_COMMIT_VARIABLE):
        patch.object(SignInSubscription, "poll_records", _poll_and_commit).start()
    main()
