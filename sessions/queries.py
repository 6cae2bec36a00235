"""Reads the current state of devices, for the linking rule and for the link endpoint."""

from collections.abc import Collection
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import exists, func, literal_column, select, true, union

from sessions.expressions import IS_LINKED, join_device_history, select_erased_at, select_signed_out_at
from sessions.locking import DeviceLocks
from sessions.models import DeviceLink, DeviceState, Owner, Revocations, SignIn
from sql.connection import Connection
from sql.prepared import PreparedStatement
from sql.statements import Statement, cast_to_text, define_guid_rows, format_array
from sql.tables import consumer_offsets, sessions, skipped_sign_ins

_sign_ins = define_guid_rows("anonymous_id", "user_id")
_sign_in_history = join_device_history(_sign_ins)
_SELECT_SIGN_IN_STATES = Statement(
    select(
        cast_to_text(_sign_ins.c.anonymous_id),
        cast_to_text(_sign_ins.c.user_id),
        cast_to_text(_sign_in_history.owner_id),
        _sign_in_history.owner_signed_in_at,
        _sign_in_history.linked_at,
        select_signed_out_at(_sign_ins.c.anonymous_id, _sign_ins.c.user_id),
        select_erased_at(_sign_ins.c.user_id),
    ).select_from(_sign_in_history.from_clause)
)

_devices = define_guid_rows("anonymous_id")
_history = join_device_history(_devices)
# `uuid_send` keeps the planner from scanning a whole index on `user_id` for its order.
_distinct_users = union(
    select(func.uuid_send(sessions.c.user_id))
    .where(sessions.c.anonymous_id == _devices.c.anonymous_id, IS_LINKED)
    .correlate(_devices),
    select(func.uuid_send(skipped_sign_ins.c.user_id))
    .where(skipped_sign_ins.c.anonymous_id == _devices.c.anonymous_id)
    .correlate(_devices),
)
_is_partition_current = consumer_offsets.c.applied_through >= func.now() - literal_column("interval '5 seconds'")
_has_lagging_partition = exists(consumer_offsets.c.applied_through).where(_is_partition_current.is_not(true()))
_SELECT_LINKS = PreparedStatement(
    select(
        cast_to_text(_devices.c.anonymous_id),
        cast_to_text(_history.linked_user_id),
        func.to_json(_history.linked_at).op("#>>")("{}"),  # ISO 8601 under any `DateStyle`.
        cast_to_text(_history.owner_id),
        select(func.count()).select_from(_distinct_users.subquery()).scalar_subquery(),
        ~_has_lagging_partition,
    ).select_from(_history.from_clause)
)


class SignInState(NamedTuple):
    """The inputs of the linking rule for a batch of sign-ins."""

    devices: dict[str, DeviceState]  # By `anonymous_id`.
    revocations: dict[tuple[str, str], Revocations]  # By `anonymous_id` and `user_id`.


def read_sign_in_state(connection: Connection, sign_ins: Collection[SignIn], locks: DeviceLocks) -> SignInState:
    """This statement is separate from the locking ones, so that it sees what was committed during their wait."""
    pairs = {(sign_in.anonymous_id, sign_in.user_id) for sign_in in sign_ins}
    rows = _SELECT_SIGN_IN_STATES.execute(
        connection,
        anonymous_ids=format_array(anonymous_id for anonymous_id, _ in pairs),
        user_ids=format_array(user_id for _, user_id in pairs),
    ).fetchall()
    state = SignInState(devices={}, revocations={})
    for anonymous_id, user_id, owner_id, owner_signed_in_at, last_linked_at, signed_out_at, erased_at in rows:
        state.devices[anonymous_id] = DeviceState(
            active_session=locks.active_sessions.get(anonymous_id),
            owner=Owner(user_id=owner_id, signed_in_at=owner_signed_in_at) if owner_id else None,
            last_linked_at=last_linked_at,
        )
        state.revocations[anonymous_id, user_id] = Revocations(signed_out_at=signed_out_at, erased_at=erased_at)
    return state


def get_device_links(connection: Connection, anonymous_ids: Collection[str]) -> dict[str, DeviceLink]:
    """Return a link for every id, known or not, in one round trip."""
    rows = _SELECT_LINKS.fetch_rows(connection, anonymous_ids=format_array(anonymous_ids))
    return {
        anonymous_id: DeviceLink(
            user_id=user_id,
            linked_at=datetime.fromisoformat(linked_at).astimezone(UTC) if linked_at else None,
            owner_id=owner_id,
            distinct_user_count=distinct_user_count,
            is_current=is_current,
        )
        for anonymous_id, user_id, linked_at, owner_id, distinct_user_count, is_current in rows
    }


def build_link_response(anonymous_id: str, link: DeviceLink, requested_user_id: str | None = None) -> dict[str, object]:
    """Return the body of the link endpoint's response."""
    is_linked = link.user_id is not None
    body: dict[str, object] = {
        "AnonymousId": anonymous_id,
        "IsLinked": is_linked,
        "UserId": link.user_id,
        "LinkedAt": link.linked_at,
        "DistinctUserCount": link.distinct_user_count if is_linked else 0,
    }
    if requested_user_id:
        is_owner = link.owner_id == requested_user_id
        has_other_owner = link.owner_id is not None and not is_owner
        body |= {
            "IsOwner": is_owner,
            "IsShared": has_other_owner or link.distinct_user_count > 1,
            "IsCurrent": link.is_current,
        }
    return body
