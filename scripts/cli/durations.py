"""Durations as an operator reads and writes them."""

import re
from datetime import timedelta

_SECONDS_BY_UNIT = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1}
_DURATION_PATTERN = re.compile(rf"(\d+) ?({'|'.join(_SECONDS_BY_UNIT)})")


def format_duration(seconds: float) -> str:
    """Use the largest unit of which there are at least two."""
    for unit in ("d", "h", "min"):
        unit_count = seconds // _SECONDS_BY_UNIT[unit]
        if unit_count >= 2:
            return f"{unit_count:.0f} {unit}"
    return f"{seconds:.0f} s"


def parse_duration(text: str) -> timedelta | None:
    """Return None unless `text` is like `90m` or `2 h`. Raises `OverflowError`."""
    match = _DURATION_PATTERN.fullmatch(text)
    return timedelta(seconds=int(match[1]) * _SECONDS_BY_UNIT[match[2]]) if match else None
