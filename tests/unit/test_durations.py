"""Durations in the commands' options and output."""

from datetime import timedelta

import pytest

from scripts.cli.durations import format_duration, parse_duration


@pytest.mark.parametrize(
    ("seconds", "expected_text"), [(0, "0 s"), (119, "119 s"), (120, "2 min"), (7199, "119 min"), (172_800, "2 d")]
)
def test_duration_is_formatted_in_a_form_that_can_be_parsed(seconds, expected_text):
    assert format_duration(seconds) == expected_text
    assert seconds - 60 < parse_duration(expected_text).total_seconds() <= seconds


@pytest.mark.parametrize(
    ("text", "expected"), [("90m", timedelta(minutes=90)), ("0s", timedelta()), ("1w", None), ("2027-01-04", None)]
)
def test_duration_is_parsed_only_with_a_known_unit(text, expected):
    assert parse_duration(text) == expected
