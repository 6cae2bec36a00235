"""The linking rule as a pure function. Times are minutes from `START_TIME`."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from sessions.linking import apply_sign_in, get_rejection
from sessions.models import DeviceState, Owner, Revocations, Session, SignIn, SkippedSignIn, StaleGuard
from tests.support.constants import ANNA, BORIS, VERA

START_TIME = datetime(2027, 1, 4, tzinfo=UTC)
NOW_MINUTE = 60
NO_REVOCATIONS = Revocations()


def get_time(minute):
    return None if minute is None else START_TIME + timedelta(minutes=minute)


def build_session(**fields):
    return Session(id="initial", anonymous_id="device", created_at=get_time(0), last_activity_at=get_time(30), **fields)


def build_sign_in(user_id, minute, **fields):
    return SignIn(anonymous_id="device", user_id=user_id, signed_in_at=get_time(minute), **fields)


def apply_rule(device, sign_in, guard=StaleGuard.SIGN_IN_TIME, revocations=NO_REVOCATIONS, now_minute=NOW_MINUTE):
    return apply_sign_in(device, sign_in, revocations=revocations, guard=guard, database_time=get_time(now_minute))


OWNER = Owner(user_id=ANNA, signed_in_at=get_time(10))
LINKED_AT = get_time(20)
NO_SESSION = DeviceState()
GUEST = DeviceState(active_session=build_session(user_id=None))
LINKED = DeviceState(
    active_session=build_session(user_id=ANNA, linked_at=LINKED_AT), owner=OWNER, last_linked_at=LINKED_AT
)
GUEST_WITH_OWNER = DeviceState(active_session=GUEST.active_session, owner=OWNER)
NO_SESSION_WITH_OWNER = DeviceState(owner=OWNER)


@pytest.mark.parametrize(
    ("device", "sign_in", "sign_in_time_outcome", "linked_at_outcome"),
    [
        (NO_SESSION, build_sign_in(ANNA, 1), "skipped-no-active-session", "skipped-no-active-session"),
        (GUEST, build_sign_in(ANNA, -5), "linked", "linked"),
        (GUEST, build_sign_in(ANNA, -6), "skipped-stale", "linked"),
        (GUEST, build_sign_in(ANNA, -6, is_from_token=True), "linked", "linked"),
        (GUEST, build_sign_in(ANNA, None), "linked", "linked"),
        (LINKED, build_sign_in(ANNA, 1), "skipped-already-linked", "skipped-already-linked"),
        (LINKED, build_sign_in(BORIS, None), "skipped-stale", "skipped-stale"),
        (LINKED, build_sign_in(BORIS, 10), "skipped-stale", "skipped-stale"),
        (LINKED, build_sign_in(BORIS, 11), "user-switched", "skipped-stale"),
        (LINKED, build_sign_in(BORIS, 20), "user-switched", "skipped-stale"),
        (LINKED, build_sign_in(BORIS, 21), "user-switched", "user-switched"),
        (GUEST_WITH_OWNER, build_sign_in(ANNA, 9), "linked", "linked"),
        (GUEST_WITH_OWNER, build_sign_in(BORIS, 10), "skipped-stale", "linked"),
        (GUEST_WITH_OWNER, build_sign_in(BORIS, 11), "linked", "linked"),
    ],
)
def test_outcome_under_each_guard(device, sign_in, sign_in_time_outcome, linked_at_outcome):
    assert apply_rule(device, sign_in, StaleGuard.SIGN_IN_TIME).outcome == sign_in_time_outcome
    assert apply_rule(device, sign_in, StaleGuard.LINKED_AT).outcome == linked_at_outcome


@pytest.mark.parametrize(("minute", "expected_minute"), [(9, 10), (None, 10), (11, 11), (NOW_MINUTE + 1, NOW_MINUTE)])
def test_last_sign_in_at_never_decreases_or_exceeds_database_time(minute, expected_minute):
    result = apply_rule(LINKED, build_sign_in(ANNA, minute))
    assert result.device.owner.signed_in_at == get_time(expected_minute)


def test_user_switch_ends_session_and_creates_successor():
    result = apply_rule(LINKED, build_sign_in(BORIS, 40, message_id="message"))
    assert result.ended_session.id == "initial"
    assert result.ended_session.ended_at == get_time(NOW_MINUTE)
    assert result.ended_session.duration == timedelta(minutes=30)
    assert result.device.active_session == Session(
        id=result.device.active_session.id,
        anonymous_id="device",
        user_id=BORIS,
        created_at=get_time(NOW_MINUTE),
        last_activity_at=get_time(NOW_MINUTE),
        linked_at=get_time(NOW_MINUTE),
        last_sign_in_at=get_time(40),
        link_message_id="message",
        predecessor_id="initial",
    )


def test_second_switch_keeps_stored_predecessor_and_increases_linked_at():
    first = apply_rule(LINKED, build_sign_in(BORIS, 40)).device
    second = apply_rule(first, build_sign_in(VERA, 41)).device
    assert second.active_session.predecessor_id == "initial"
    assert second.active_session.linked_at > first.active_session.linked_at


@pytest.mark.parametrize(
    ("device", "sign_in", "allow_user_switch", "expected_code"),
    [
        (GUEST_WITH_OWNER, None, False, None),
        (GUEST_WITH_OWNER, build_sign_in(BORIS, 10), False, "session-user-mismatch"),
        (GUEST_WITH_OWNER, build_sign_in(BORIS, 11), False, None),
        (NO_SESSION_WITH_OWNER, build_sign_in(BORIS, 10), True, "session-user-mismatch"),
        (NO_SESSION_WITH_OWNER, build_sign_in(BORIS, None), False, "session-user-mismatch"),
        (NO_SESSION_WITH_OWNER, build_sign_in(ANNA, 1), False, None),
        (LINKED, None, False, "session-owned"),
        (LINKED, build_sign_in(ANNA, 1), False, None),
        (LINKED, build_sign_in(BORIS, 11), False, "session-user-mismatch"),
        (LINKED, build_sign_in(BORIS, 11), True, None),
        (LINKED, build_sign_in(BORIS, 10), True, "session-user-mismatch"),
    ],
)
def test_rejection_code_of_tracker_request(device, sign_in, allow_user_switch, expected_code):
    rejection = get_rejection(device, sign_in, revocations=NO_REVOCATIONS, allow_user_switch=allow_user_switch)
    assert (rejection and rejection.code) == expected_code


@pytest.mark.parametrize(
    ("revocations", "expected_outcome", "expected_code"),
    [
        (Revocations(signed_out_at=get_time(39)), "linked", None),
        (Revocations(signed_out_at=get_time(40)), "skipped-stale", "session-user-mismatch"),
        (Revocations(erased_at=get_time(39)), "linked", None),
        (Revocations(erased_at=get_time(40)), "skipped-erased", "unauthenticated"),
        (Revocations(signed_out_at=get_time(40), erased_at=get_time(40)), "skipped-erased", "unauthenticated"),
    ],
)
@pytest.mark.parametrize(
    "sign_in", [build_sign_in(ANNA, 40), build_sign_in(ANNA, None, token_issued_at=get_time(40))], ids=["time", "iat"]
)
def test_revocation_rejects_sign_in_dated_at_or_before_it(sign_in, revocations, expected_outcome, expected_code):
    rejection = get_rejection(GUEST, sign_in, revocations=revocations, allow_user_switch=True)
    assert (rejection and rejection.code) == expected_code
    for guard in StaleGuard:
        assert apply_rule(GUEST, sign_in, guard, revocations).outcome == expected_outcome


def test_sign_in_of_erased_user_changes_nothing():
    result = apply_rule(LINKED, build_sign_in(BORIS, 40), revocations=Revocations(erased_at=get_time(50)))
    assert result.device == LINKED
    assert result.skipped_sign_in is None


@pytest.mark.parametrize(
    ("device", "minute", "expected_outcome", "expected_minute", "expected_owner_id"),
    [
        (NO_SESSION, 1, "skipped-no-active-session", 1, BORIS),
        (NO_SESSION_WITH_OWNER, 10, "skipped-no-active-session", 10, ANNA),
        (NO_SESSION_WITH_OWNER, 11, "skipped-no-active-session", 11, BORIS),
        (NO_SESSION_WITH_OWNER, NOW_MINUTE + 1, "skipped-no-active-session", NOW_MINUTE, BORIS),
        (GUEST, -6, "skipped-stale", -6, BORIS),
        (LINKED, 9, "skipped-stale", 9, ANNA),
    ],
)
def test_skipped_sign_in_is_recorded_except_with_linked_at_guard(
    device, minute, expected_outcome, expected_minute, expected_owner_id
):
    sign_in = build_sign_in(BORIS, minute, message_id="message")
    result = apply_rule(device, sign_in)
    assert result.skipped_sign_in == SkippedSignIn(
        anonymous_id="device",
        user_id=BORIS,
        signed_in_at=get_time(expected_minute),
        message_id="message",
        outcome=expected_outcome,
        was_latest=expected_owner_id == BORIS,
    )
    assert result.device.owner.user_id == expected_owner_id
    assert result.device.active_session == device.active_session
    assert apply_rule(device, sign_in, StaleGuard.LINKED_AT).skipped_sign_in is None


@pytest.mark.parametrize("minute", [40, NOW_MINUTE + 1], ids=["past", "future"])
def test_successor_id_does_not_depend_on_database_time(minute):
    first = apply_rule(LINKED, build_sign_in(BORIS, minute))
    replayed = apply_rule(LINKED, build_sign_in(BORIS, minute), now_minute=NOW_MINUTE + 30)
    assert replayed.device.active_session.id == first.device.active_session.id


def test_successor_id_differs_by_user_and_predecessor():
    other_device = replace(LINKED, active_session=replace(LINKED.active_session, id="other"))
    switches = [(LINKED, BORIS), (LINKED, VERA), (other_device, BORIS)]
    ids = {apply_rule(device, build_sign_in(user_id, 40)).device.active_session.id for device, user_id in switches}
    assert len(ids) == len(switches)


@given(st.lists(st.builds(build_sign_in, st.sampled_from([ANNA, BORIS, VERA]), st.integers(0, 5)), min_size=1))
def test_latest_sign_in_determines_owner_in_any_order(sign_ins):
    device = GUEST
    for sign_in in sign_ins:
        device = apply_rule(device, sign_in).device
    assert device.active_session.user_id == max(sign_ins, key=lambda sign_in: sign_in.signed_in_at).user_id


@given(
    st.lists(
        st.tuples(
            st.sampled_from([ANNA, BORIS, VERA]),
            st.integers(-10, 10),  # A sign-in before minute -5 predates the guest session.
            st.sampled_from([None, "end session", "start session"]),
        ),
        min_size=1,
    )
)
def test_every_sign_in_counts_when_sessions_start_and_end(deliveries):
    device = NO_SESSION
    recorded_user_ids = set()
    for user_id, minute, session_change in deliveries:
        if session_change:
            session = GUEST.active_session if session_change == "start session" else None
            device = replace(device, active_session=session)
        result = apply_rule(device, build_sign_in(user_id, minute))
        device = result.device
        recorded_user_ids.add((result.skipped_sign_in or device.active_session).user_id)
    latest_user_id, latest_minute, _ = max(deliveries, key=lambda delivery: delivery[1])
    assert device.owner == Owner(user_id=latest_user_id, signed_in_at=get_time(latest_minute))
    assert recorded_user_ids == {user_id for user_id, _, _ in deliveries}
