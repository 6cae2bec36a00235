"""The linking rule: the effect of one sign-in on one device. It does no I/O and reads no clock."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from sessions.guids import derive_time_ordered_id
from sessions.models import (
    DeviceState,
    LinkResult,
    Outcome,
    Owner,
    Rejection,
    RejectionCode,
    Revocations,
    Session,
    SignIn,
    SkippedSignIn,
    StaleGuard,
)

# A guest session that started this long after a sign-in event can belong to another person.
GUEST_SESSION_GRACE_PERIOD = timedelta(minutes=5)
TIMESTAMP_RESOLUTION = timedelta(microseconds=1)


def apply_sign_in(
    device: DeviceState, sign_in: SignIn, *, revocations: Revocations, guard: StaleGuard, database_time: datetime
) -> LinkResult:
    """Return the outcome and the device's new state."""
    session = device.active_session
    if is_revoked(sign_in, revocations.erased_at):
        return LinkResult(outcome=Outcome.SKIPPED_ERASED, device=device)
    if is_revoked(sign_in, revocations.signed_out_at) or (session and _is_stale(session, device.owner, sign_in, guard)):
        return _skip_sign_in(device, sign_in, Outcome.SKIPPED_STALE, guard, database_time)
    if session is None:
        return _skip_sign_in(device, sign_in, Outcome.SKIPPED_NO_ACTIVE_SESSION, guard, database_time)

    owner = _compute_new_owner(device.owner, sign_in, database_time)
    if session.user_id == sign_in.user_id:
        if guard is StaleGuard.SIGN_IN_TIME and owner != device.owner:
            device = replace(device, active_session=replace(session, last_sign_in_at=owner.signed_in_at), owner=owner)
        return LinkResult(outcome=Outcome.SKIPPED_ALREADY_LINKED, device=device)

    linked_at = _advance_past(device.last_linked_at, database_time)
    linked_session = replace(
        session,
        user_id=sign_in.user_id,
        linked_at=linked_at,
        last_sign_in_at=owner.signed_in_at,
        link_message_id=sign_in.message_id,
    )
    if session.user_id is None:
        device = DeviceState(active_session=linked_session, owner=owner, last_linked_at=linked_at)
        return LinkResult(outcome=Outcome.LINKED, device=device)
    successor = replace(
        linked_session,
        # The same switch creates the same session if it is applied again after the database has lost it. The time is
        # therefore not the capped one, which depends on `database_time`.
        id=derive_time_ordered_id(sign_in.dated_at or linked_at, session.id, sign_in.user_id),
        created_at=linked_at,
        last_activity_at=linked_at,
        predecessor_id=session.predecessor_id or session.id,
    )
    device = DeviceState(active_session=successor, owner=owner, last_linked_at=linked_at)
    return LinkResult(outcome=Outcome.USER_SWITCHED, device=device, ended_session=session.mark_ended(linked_at))


def get_rejection(
    device: DeviceState, sign_in: SignIn | None, *, revocations: Revocations, allow_user_switch: bool
) -> Rejection | None:
    """Return why a tracker request may not use the device, or None if it may. A guest has no `sign_in`."""
    session_user_id = device.active_session.user_id if device.active_session else None
    if sign_in is None:
        if session_user_id:
            return Rejection(code=RejectionCode.SESSION_OWNED, reason="the session is linked, and there is no token")
        return None
    if rejection := get_revocation_rejection(sign_in, revocations):
        return rejection
    if device.owner and _is_superseded(device.owner, sign_in):
        reason = (
            f"the token's sign-in time ({sign_in.signed_in_at or 'no usable auth_time'}) is not later than "
            f"another user's ({device.owner.signed_in_at})"
        )
        return Rejection(code=RejectionCode.USER_MISMATCH, reason=reason)
    if session_user_id not in (None, sign_in.user_id) and not allow_user_switch:
        reason = "the token's user id claim is not the session's user, and only /link switches users"
        return Rejection(code=RejectionCode.USER_MISMATCH, reason=reason)
    return None


def get_revocation_rejection(sign_in: SignIn, revocations: Revocations) -> Rejection | None:
    if is_revoked(sign_in, revocations.erased_at):
        reason = f"the token is dated {sign_in.dated_at}, and the user was erased at {revocations.erased_at}"
        return Rejection(code=RejectionCode.USER_ERASED, reason=reason)
    if is_revoked(sign_in, revocations.signed_out_at):
        reason = f"the token is dated {sign_in.dated_at}, and the user signed out at {revocations.signed_out_at}"
        return Rejection(code=RejectionCode.USER_MISMATCH, reason=reason)
    return None


def is_revoked(sign_in: SignIn, revoked_at: datetime | None) -> bool:
    return revoked_at is not None and not _is_later(sign_in.dated_at, revoked_at)


def _skip_sign_in(
    device: DeviceState, sign_in: SignIn, outcome: Outcome, guard: StaleGuard, database_time: datetime
) -> LinkResult:
    """The sign-in changes no session, but it counts toward the device's users and can be its latest sign-in."""
    if guard is StaleGuard.LINKED_AT:
        return LinkResult(outcome=outcome, device=device)
    signed_in_at = _cap_sign_in_time(device.owner, sign_in, database_time)
    is_latest = device.owner is None or signed_in_at > device.owner.signed_in_at
    if is_latest:
        device = replace(device, owner=Owner(user_id=sign_in.user_id, signed_in_at=signed_in_at))
    skipped_sign_in = SkippedSignIn(
        anonymous_id=sign_in.anonymous_id,
        user_id=sign_in.user_id,
        signed_in_at=signed_in_at,
        message_id=sign_in.message_id,
        outcome=outcome,
        was_latest=is_latest,
    )
    return LinkResult(outcome=outcome, device=device, skipped_sign_in=skipped_sign_in)


def _compute_new_owner(owner: Owner | None, sign_in: SignIn, database_time: datetime) -> Owner:
    """An owner's sign-in time never decreases, and a token without a sign-in time does not raise it."""
    if owner and owner.user_id == sign_in.user_id and not _is_later(sign_in.signed_in_at, owner.signed_in_at):
        return owner
    return Owner(user_id=sign_in.user_id, signed_in_at=_cap_sign_in_time(owner, sign_in, database_time))


def _cap_sign_in_time(owner: Owner | None, sign_in: SignIn, database_time: datetime) -> datetime:
    """Limit the time to the present, so that a time in the future cannot make later sign-ins stale."""
    now = _advance_past(owner.signed_in_at if owner else None, database_time)
    return min(sign_in.dated_at or now, now)


def _advance_past(previous_time: datetime | None, database_time: datetime) -> datetime:
    """Keep a device's times strictly increasing within one transaction, and if the database clock moves backward."""
    return max(database_time, previous_time + TIMESTAMP_RESOLUTION) if previous_time else database_time


def _is_stale(session: Session, owner: Owner | None, sign_in: SignIn, guard: StaleGuard) -> bool:
    if guard is StaleGuard.SIGN_IN_TIME:
        return _predates_guest_session(session, sign_in) or _is_superseded(owner, sign_in)
    if session.linked_at is None or session.user_id == sign_in.user_id:
        return False
    return not _is_later(sign_in.signed_in_at, session.linked_at)


def _predates_guest_session(session: Session, sign_in: SignIn) -> bool:
    if session.user_id or sign_in.is_from_token or sign_in.signed_in_at is None:
        return False
    return session.created_at - sign_in.signed_in_at > GUEST_SESSION_GRACE_PERIOD


def _is_superseded(owner: Owner | None, sign_in: SignIn) -> bool:
    if owner is None or owner.user_id == sign_in.user_id:
        return False
    return not _is_later(sign_in.signed_in_at, owner.signed_in_at)


def _is_later(timestamp: datetime | None, other: datetime) -> bool:
    return timestamp is not None and timestamp > other
