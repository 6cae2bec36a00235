"""Where the consumer starts a partition, and whether it reports lost commits."""

from datetime import UTC, datetime, timedelta

import pytest

from consumer.offsets import StoredOffset
from consumer.recovery import RecoveryReason, choose_start_after_assignment, choose_start_after_conflict
from runtime.kafka.consumer_adapter import Position

LOST = RecoveryReason.COMMITS_LOST
LEADER_EPOCH = 3
LAST_WRITTEN_AT = datetime(2027, 1, 1, tzinfo=UTC)


def build_row(next_offset, seconds_after_last_write=0):
    updated_at = LAST_WRITTEN_AT + timedelta(seconds=seconds_after_last_write)
    return StoredOffset(
        partition=0, topic_id=None, next_offset=next_offset, leader_epoch=LEADER_EPOCH, updated_at=updated_at
    )


def build_position(offset):
    return None if offset is None else Position(offset=offset, leader_epoch=LEADER_EPOCH)


@pytest.mark.parametrize(
    ("stored_offset", "committed_offset", "expected_offset", "expected_reason"),
    [
        pytest.param(None, None, None, None, id="new group"),
        pytest.param(5, 5, 5, None, id="equal"),
        pytest.param(5, None, None, None, id="group deleted"),
        pytest.param(5, 2, 2, None, id="group moved backward"),
        pytest.param(5, 0, 0, None, id="group moved to zero"),
        pytest.param(2, 5, 2, LOST, id="database behind"),
        pytest.param(0, 5, 0, LOST, id="database at zero"),
        pytest.param(None, 5, None, LOST, id="database at start of partition"),
    ],
)
def test_assignment_starts_at_lower_offset(stored_offset, committed_offset, expected_offset, expected_reason):
    start_point = choose_start_after_assignment(build_row(stored_offset), build_position(committed_offset))
    assert start_point.position == build_position(expected_offset)
    assert start_point.recovery_reason is expected_reason


def test_assignment_keeps_stored_leader_epoch_when_offsets_are_equal():
    start_point = choose_start_after_assignment(build_row(5), Position(offset=5))
    assert start_point.position.leader_epoch == LEADER_EPOCH


@pytest.mark.parametrize(
    ("stored", "read_offset", "expected_reason"),
    [
        pytest.param(build_row(2, -1), 5, LOST, id="older row with lower offset"),
        pytest.param(build_row(None, -1), 5, LOST, id="older row without offset"),
        pytest.param(build_row(5, -1), 8, LOST, id="older row behind deferred message"),
        pytest.param(build_row(5, -1), 5, None, id="older row of idle partition"),
        pytest.param(build_row(5), 8, None, id="unchanged row"),
        pytest.param(build_row(8, 1), 8, None, id="own commit without response"),
        pytest.param(build_row(2, 1), 5, None, id="lower offset from another consumer"),
    ],
)
def test_conflict_starts_at_stored_offset(stored, read_offset, expected_reason):
    start_point = choose_start_after_conflict(stored, build_row(5), build_position(read_offset))
    assert start_point.position == stored.position
    assert start_point.recovery_reason is expected_reason
