"""Guids, represented as lower-case strings in .NET's D format."""

import re
import uuid
from datetime import datetime

NIL_GUID = str(uuid.NIL)
_NAMESPACE = uuid.UUID("6b0f4a3e-51c7-4d0b-9a36-0c8e2f7d5b14")

# `uuid.UUID` is not used for parsing, because it also accepts underscores and a `urn:uuid:` prefix.
_HYPHENATED_GUID = "[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}"
_CANONICAL_GUID_PATTERN = re.compile(_HYPHENATED_GUID)
_GUID_PATTERN = re.compile(
    rf"{_HYPHENATED_GUID}|[0-9a-f]{{32}}|\{{{_HYPHENATED_GUID}\}}|\({_HYPHENATED_GUID}\)", re.IGNORECASE | re.ASCII
)


def normalize_guid(text: str) -> str | None:
    """Convert a Guid in D, N, B or P format and any letter case. Return None for any other text."""
    if _CANONICAL_GUID_PATTERN.fullmatch(text):
        return text
    if not _GUID_PATTERN.fullmatch(text):
        return None
    return str(uuid.UUID(text.strip("{}()")))


def parse_guid(value: object) -> str | None:
    """Like `normalize_guid`, but return None also for a non-string and for the nil Guid, .NET's unset value."""
    guid = normalize_guid(value) if isinstance(value, str) else None
    return None if guid == NIL_GUID else guid


def generate_id() -> str:
    """Return a version 7 UUID. It starts with a timestamp, so new rows are adjacent in an index."""
    return str(uuid.uuid7())


def derive_id(*parts: str | None) -> str:
    """Return a version 5 UUID, which is the same whenever `parts` are the same."""
    return str(uuid.uuid5(_NAMESPACE, "/".join(part or "" for part in parts)))


def derive_time_ordered_id(timestamp: datetime, *parts: str) -> str:
    """Like `derive_id`, but return a version 7 UUID that starts with `timestamp`."""
    milliseconds = max(0, int(timestamp.timestamp() * 1000))
    return str(uuid.UUID(f"{milliseconds:012x}{derive_id(*parts)[14:]}", version=7))
