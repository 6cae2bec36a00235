"""The pause after a repeated query, with a simulated clock."""

from unittest import mock

import pytest

from relay import duty_cycle, main, monitor
from relay.duty_cycle import MAX_DELAY_SECONDS, DutyCycleLimiter

BUSY_FRACTION = 0.05


def get_delay_after_queries(*durations_seconds):
    limiter = DutyCycleLimiter(BUSY_FRACTION)
    for duration_seconds in durations_seconds:
        with mock.patch.object(duty_cycle, "time") as clock:
            clock.monotonic.side_effect = [0, duration_seconds]
            with limiter.measure_query():
                pass
    return limiter.get_delay_seconds()


def test_delay_is_zero_before_first_query():
    assert get_delay_after_queries() == 0


@pytest.mark.parametrize("duration_seconds", [0.001, 0.1, 5])
def test_delay_limits_busy_fraction_when_queries_stay_slow(duration_seconds):
    delay_seconds = get_delay_after_queries(duration_seconds, duration_seconds)
    assert duration_seconds / delay_seconds == pytest.approx(BUSY_FRACTION)


def test_delay_is_unchanged_after_one_slow_query():
    assert get_delay_after_queries(0.001, 0.001, 5) == get_delay_after_queries(0.001, 0.001)


def test_delay_is_short_again_after_one_fast_query():
    assert get_delay_after_queries(5, 5, 0.001) == get_delay_after_queries(0.001, 0.001)


def test_delay_is_capped_when_queries_are_very_slow():
    assert get_delay_after_queries(60, 60) == MAX_DELAY_SECONDS


def test_busy_fractions_of_idle_relay_total_less_than_a_tenth():
    assert main.MAX_POLL_BUSY_FRACTION + main.MAX_RELEASE_BUSY_FRACTION + monitor.MAX_BUSY_FRACTION < 0.1
