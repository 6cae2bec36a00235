"""The time through which an offset proves a partition applied."""

import pytest

from consumer.lag import count_lag_records
from consumer.watermarks import MAX_SAMPLES, WatermarkHistory, WatermarkSample

TOPIC_ID = "current"


def build_history(*high_watermarks):
    """Sample partition 0 once per second, from second 1."""
    history = WatermarkHistory()
    for seconds, offset in enumerate(high_watermarks, start=1):
        history.add_sample(WatermarkSample(requested_at=seconds, topic_id=TOPIC_ID, high_watermarks={0: offset}))
    return history


@pytest.mark.parametrize(("offset", "expected_time"), [(9, None), (10, 2), (19, 2), (20, 3), (25, 3)])
def test_history_returns_latest_sample_at_or_below_offset(offset, expected_time):
    assert build_history(10, 10, 20).find_latest_reached(TOPIC_ID, 0, offset) == expected_time


def test_history_ignores_samples_of_another_topic_id():
    assert build_history(10).find_latest_reached("previous", 0, 10) is None


def test_history_ignores_samples_without_the_partition():
    assert build_history(10).find_latest_reached(TOPIC_ID, 1, 10) is None


def test_history_drops_oldest_sample_at_limit():
    assert build_history(0, *[10] * MAX_SAMPLES).find_latest_reached(TOPIC_ID, 0, 0) is None


@pytest.mark.parametrize(("high_watermarks", "expected"), [((), {}), ((10, 20), {0: 20})])
def test_latest_watermarks_are_those_of_newest_sample(high_watermarks, expected):
    assert build_history(*high_watermarks).get_latest_watermarks() == expected


def test_lag_records_include_unread_partition_and_are_never_negative():
    assert count_lag_records({0: 10, 1: 5, 2: 3}, {0: 4, 1: 9}) == 6 + 0 + 3
