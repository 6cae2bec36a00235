"""The lookup that the Flask and FastAPI peers share. It reads the same tables as user-activity, for one device."""

from collections.abc import Sequence
from typing import Any

from sessions.models import DeviceLink

# Not imported from `api`, which would add Flask and gevent to the FastAPI peer's memory usage.
READ_LINK_SCOPE = "user-activity.sessions.read-link"
ALLOWED_CLIENT_ID = "favorites"

# One row per sign-in, or one without a user if there is none. A standby returns no row.
SELECT_SIGN_INS_SQL_TEMPLATE = """
SELECT user_id::text, linked_at, signed_in_at, NOT EXISTS (
    SELECT FROM user_activity.consumer_offsets WHERE (applied_through >= now() - interval '5 seconds') IS NOT TRUE
) AS is_current
FROM (SELECT) single_row LEFT JOIN (
    SELECT user_id, linked_at, coalesce(last_sign_in_at, linked_at) AS signed_in_at
    FROM user_activity.sessions WHERE anonymous_id = {anonymous_id} AND linked_at IS NOT NULL
    UNION ALL
    SELECT user_id, NULL, signed_in_at FROM user_activity.skipped_sign_ins WHERE anonymous_id = {anonymous_id}
) sign_ins ON true
WHERE NOT pg_is_in_recovery()
"""


def is_client_authorized(claims: dict[str, Any]) -> bool:
    is_user_token = "auth_time" in claims or "sid" in claims
    return not is_user_token and claims["client_id"] == ALLOWED_CLIENT_ID and READ_LINK_SCOPE in claims["scope"].split()


def build_device_link(rows: Sequence[Any]) -> DeviceLink:
    """`rows` are the result of `SELECT_SIGN_INS_SQL_TEMPLATE`, as mappings."""
    is_current = rows[0]["is_current"]
    if rows[0]["user_id"] is None:
        return DeviceLink(is_current=is_current)
    latest_link = max((row for row in rows if row["linked_at"]), key=lambda row: row["linked_at"], default=None)
    skipped_rows = [row for row in rows if not row["linked_at"]]
    # On equal times `max` returns the first row, so the session wins.
    latest_sign_in = max([latest_link, *skipped_rows] if latest_link else rows, key=lambda row: row["signed_in_at"])
    return DeviceLink(
        user_id=latest_link["user_id"] if latest_link else None,
        linked_at=latest_link["linked_at"] if latest_link else None,
        owner_id=latest_sign_in["user_id"],
        distinct_user_count=len({row["user_id"] for row in rows}),
        is_current=is_current,
    )
