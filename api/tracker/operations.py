"""The database operations of the tracker's routes."""

from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from api.tracker import statements
from api.tracker.pool import DatabaseLease
from api.tracker.rate_limit import SessionRateLimiter
from api.tracker.statements import MAX_VIEWS_PER_SESSION
from sessions import linking
from sessions.events import EventContext
from sessions.guids import generate_id
from sessions.locking import LockMode, lock_devices
from sessions.models import (
    DeviceState,
    LinkResult,
    Outcome,
    Rejection,
    RejectionCode,
    Revocations,
    Session,
    SessionEndReason,
    SignIn,
    StaleGuard,
)
from sessions.queries import read_sign_in_state
from sessions.unit_of_work import SessionUnitOfWork
from sql.connection import Connection
from sql.errors import ConcurrentUpdateError


class RequestRejectedError(Exception):
    """The request's transaction is rolled back, so it writes nothing."""

    def __init__(self, rejection: Rejection) -> None:
        self.rejection = rejection


class TrackerRequest(NamedTuple):
    anonymous_id: str
    sign_in: SignIn | None  # None for a guest.
    user_agent: str | None
    ip_address: str | None
    context: EventContext


class _LockedDevice(NamedTuple):
    state: DeviceState
    revocations: Revocations
    database_time: datetime


class _EnteredSession(NamedTuple):
    id: str
    outcome: Outcome | None


class TrackerOperations:
    """Each operation returns its effect on the session, or None if it had none. It can raise `RequestRejectedError`."""

    def __init__(self, guard: StaleGuard, rate_limiter: SessionRateLimiter) -> None:
        self._guard = guard
        self._rate_limiter = rate_limiter

    def start_session(self, lease: DatabaseLease, request: TrackerRequest) -> Outcome | None:
        if _try_fast_path(lease, request, statements.START_FAST_PATH):
            return _get_unchanged_outcome(request)
        with lease.begin_transaction() as connection:
            return self._enter_session(connection, request).outcome

    def link_session(self, lease: DatabaseLease, request: TrackerRequest) -> Outcome | None:
        with lease.begin_transaction() as connection:
            return self._enter_session(connection, request, allow_user_switch=True).outcome

    def track_view(
        self, lease: DatabaseLease, request: TrackerRequest, *, view_id: str, property_object_id: str
    ) -> Outcome | None:
        view = {"view_id": view_id, "property_object_id": property_object_id}
        if _try_fast_path(lease, request, statements.TRACK_FAST_PATH, **view):
            return _get_unchanged_outcome(request)
        with lease.begin_transaction() as connection:
            session = self._enter_session(connection, request)
            cursor = statements.INSERT_VIEW.execute(connection, session_id=session.id, **view)
            if cursor.rowcount:
                if statements.COUNT_VIEWS.fetch_value(connection, session_id=session.id) > MAX_VIEWS_PER_SESSION:
                    reason = f"the session has {MAX_VIEWS_PER_SESSION} views"
                    raise RequestRejectedError(Rejection(code=RejectionCode.TOO_MANY_VIEWS, reason=reason))
                statements.UPDATE_LOCKED_ACTIVITY.execute(connection, device_id=request.anonymous_id, view_id=None)
            return session.outcome

    def record_heartbeat(self, lease: DatabaseLease, request: TrackerRequest, *, view_id: str | None) -> Outcome | None:
        if _try_fast_path(lease, request, statements.HEARTBEAT_FAST_PATH, view_id=view_id):
            return None
        with lease.begin_transaction() as connection:
            session = self._enter_session(connection, request)
            statements.UPDATE_LOCKED_ACTIVITY.execute(connection, device_id=request.anonymous_id, view_id=view_id)
            return session.outcome

    def sign_out(self, lease: DatabaseLease, request: TrackerRequest) -> Outcome | None:
        """Revoke the user's tokens on the device, and end the Active session if it is theirs."""
        sign_in = request.sign_in
        assert sign_in
        with lease.begin_transaction() as connection:
            device = _lock_device(connection, request)
            session = device.state.active_session
            own_session = session if session and session.user_id == sign_in.user_id else None
            if rejection := linking.get_revocation_rejection(sign_in, device.revocations):
                if own_session or rejection.code is RejectionCode.USER_ERASED:
                    raise RequestRejectedError(rejection)
                return None  # The sign-out is repeated.
            statements.UPSERT_SIGN_OUT.execute(
                connection,
                caller_id=sign_in.user_id,
                device_id=request.anonymous_id,
                database_time=device.database_time,
            )
            if own_session:
                unit_of_work = SessionUnitOfWork()
                ended_session = own_session.mark_ended(device.database_time)
                unit_of_work.end_session(ended_session, SessionEndReason.SIGNED_OUT, request.context)
                unit_of_work.flush_changes(connection)
            return Outcome.SIGNED_OUT

    def _enter_session(
        self, connection: Connection, request: TrackerRequest, *, allow_user_switch: bool = False
    ) -> _EnteredSession:
        """Lock the device's Active session, starting one if it has none, and apply the request's sign-in."""
        device = _lock_device(connection, request)
        if rejection := linking.get_rejection(
            device.state, request.sign_in, revocations=device.revocations, allow_user_switch=allow_user_switch
        ):
            raise RequestRejectedError(rejection)
        if device.state.active_session is None:
            return self._create_session(connection, request, device)
        if request.sign_in is None:
            return _EnteredSession(id=device.state.active_session.id, outcome=None)

        result = self._apply_sign_in(device, request.sign_in)
        unit_of_work = SessionUnitOfWork()
        unit_of_work.add_result(device.state, result, request.context)
        unit_of_work.flush_changes(connection)
        assert result.device.active_session
        return _EnteredSession(id=result.device.active_session.id, outcome=result.outcome)

    def _create_session(
        self, connection: Connection, request: TrackerRequest, device: _LockedDevice
    ) -> _EnteredSession:
        """With a sign-in, the session is created already linked, which publishes no event."""
        self._rate_limiter.count_session(request.ip_address)
        session = Session(
            id=generate_id(),
            anonymous_id=request.anonymous_id,
            user_id=None,
            created_at=device.database_time,
            last_activity_at=device.database_time,
        )
        outcome = Outcome.SESSION_STARTED
        if request.sign_in:
            result = self._apply_sign_in(
                device._replace(state=replace(device.state, active_session=session)), request.sign_in
            )
            assert result.device.active_session
            session, outcome = result.device.active_session, result.outcome
        cursor = statements.INSERT_SESSION.execute(
            connection,
            session_id=session.id,
            anonymous_id=session.anonymous_id,
            user_id=session.user_id,
            started_at=session.linked_at or session.created_at,
            linked_at=session.linked_at,
            last_sign_in_at=session.last_sign_in_at,
            link_message_id=session.link_message_id,
            user_agent=request.user_agent,
            ip_address=request.ip_address,
        )
        if not cursor.rowcount:
            raise ConcurrentUpdateError("another component started a session")
        return _EnteredSession(id=session.id, outcome=outcome)

    def _apply_sign_in(self, device: _LockedDevice, sign_in: SignIn) -> LinkResult:
        result = linking.apply_sign_in(
            device.state, sign_in, revocations=device.revocations, guard=self._guard, database_time=device.database_time
        )
        if result.outcome is Outcome.SKIPPED_STALE:  # Only the `linked-at` guard is stricter than `get_rejection`.
            linked_at = device.state.last_linked_at
            reason = f"the token's sign-in time ({sign_in.signed_in_at}) is not later than linked_at ({linked_at})"
            raise RequestRejectedError(Rejection(code=RejectionCode.USER_MISMATCH, reason=reason))
        return result


def _lock_device(connection: Connection, request: TrackerRequest) -> _LockedDevice:
    locks = lock_devices(connection, [request.anonymous_id], LockMode.EXCLUSIVE)
    if request.sign_in is None:
        state = DeviceState(active_session=locks.active_sessions.get(request.anonymous_id))
        return _LockedDevice(state=state, revocations=Revocations(), database_time=locks.database_time)
    sign_in_state = read_sign_in_state(connection, [request.sign_in], locks)
    return _LockedDevice(
        state=sign_in_state.devices[request.anonymous_id],
        revocations=sign_in_state.revocations[request.anonymous_id, request.sign_in.user_id],
        database_time=locks.database_time,
    )


def _try_fast_path(
    lease: DatabaseLease, request: TrackerRequest, fast_path: statements.FastPath, **parameters: object
) -> bool:
    """Return False, and change nothing, if the request needs the linking rule."""
    statement = fast_path.for_guest
    parameters["device_id"] = request.anonymous_id
    if sign_in := request.sign_in:
        statement = fast_path.for_user
        parameters |= {"caller_id": sign_in.user_id, "signed_in_at": sign_in.signed_in_at, "dated_at": sign_in.dated_at}
    with lease.database.use_connection() as connection:
        rows = statement.fetch_rows(connection, lock_timeout_seconds=lease.lock_timeout_seconds, **parameters)
    return bool(rows)


def _get_unchanged_outcome(request: TrackerRequest) -> Outcome | None:
    return Outcome.SKIPPED_ALREADY_LINKED if request.sign_in else None
