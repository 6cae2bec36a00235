"""A route's single prepared statement has the same effect as its transaction with the linking rule."""

from itertools import product

import pytest

from api.tracker import operations
from api.tracker.operations import RequestRejectedError, TrackerOperations
from scripts.stack.identity import generate_uuid
from tests.support.constants import ANNA, BORIS
from tests.support.database import get_past_time
from tests.support.transactions import call_tracker

NEW_VIEW_ID = generate_uuid()
OLD_VIEW_ID = generate_uuid()
PROPERTY_OBJECT_ID = generate_uuid()
SELECT_EFFECT_SQL = """
SELECT user_id, status, last_activity_at > now() - interval '1 min', last_sign_in_at, (
    SELECT array_agg((v.id, property_object_id, v.last_activity_at > now() - interval '1 min')::text ORDER BY v.id)
    FROM property_object_views v WHERE v.session_id = s.id
)
FROM sessions s WHERE anonymous_id = %s ORDER BY created_at
"""


def insert_device(db, session_user_id, later_event):
    """The session is two hours old. `later_event` is a sign-in by Boris or a sign-out by Anna, an hour ago."""
    started_at = get_past_time(hours=2)
    linked_at = started_at if session_user_id else None
    session = db.insert_session(
        user_id=session_user_id, created_at=started_at, last_activity_at=started_at, linked_at=linked_at
    )
    db.execute("DELETE FROM property_object_views")
    db.insert_view(session, id=OLD_VIEW_ID, created_at=started_at, last_activity_at=started_at)
    if later_event == "sign-in":
        db.insert_skipped_sign_in(session.anonymous_id, BORIS, signed_in_at=get_past_time(hours=1))
    elif later_event == "sign-out":
        db.insert_sign_out(session.anonymous_id, ANNA, get_past_time(hours=1))
    return session.anonymous_id


def get_effect(db, operation, anonymous_id, **options):
    """Return the rejection's code, or the device's rows after the request. The request is rolled back."""
    with db.database.begin_transaction(commit=False) as connection:
        connection.execute("SET LOCAL search_path = user_activity")
        try:
            call_tracker(connection, operation, anonymous_id, **options)
        except RequestRejectedError as error:
            return error.rejection.code
        return connection.execute(SELECT_EFFECT_SQL, [anonymous_id]).fetchall()


@pytest.mark.parametrize(
    ("operation", "options"),
    [
        (TrackerOperations.start_session, {}),
        (TrackerOperations.record_heartbeat, {"view_id": OLD_VIEW_ID}),
        (TrackerOperations.track_view, {"view_id": NEW_VIEW_ID, "property_object_id": PROPERTY_OBJECT_ID}),
        (TrackerOperations.track_view, {"view_id": OLD_VIEW_ID, "property_object_id": PROPERTY_OBJECT_ID}),
    ],
    ids=["start", "heartbeat", "new view", "repeated view"],
)
def test_fast_path_has_same_effect_as_transaction(db, monkeypatch, operation, options):
    callers = [{}] + [{"user_id": ANNA, "signed_in_at": get_past_time(minutes=age)} for age in (10, 90, 180)]
    for session_user_id, later_event in product([None, ANNA, BORIS], [None, "sign-in", "sign-out"]):
        anonymous_id = insert_device(db, session_user_id, later_event)
        for caller in callers:
            actual = get_effect(db, operation, anonymous_id, **caller, **options)
            with monkeypatch.context() as patch:
                patch.setattr(operations, "_try_fast_path", lambda *_, **__: False)
                expected = get_effect(db, operation, anonymous_id, **caller, **options)
            assert actual == expected, (session_user_id, later_event, caller)


@pytest.mark.parametrize("user_id", [None, ANNA], ids=["guest", "signed in"])
def test_page_load_on_existing_session_needs_no_transaction(db, monkeypatch, user_id):
    anonymous_id = insert_device(db, user_id, later_event=None)
    caller = {"user_id": user_id, "signed_in_at": get_past_time(hours=3)}
    monkeypatch.delattr(TrackerOperations, "_enter_session")

    with db.database.begin_transaction() as connection:
        call_tracker(connection, TrackerOperations.start_session, anonymous_id, **caller)
        view = {"view_id": NEW_VIEW_ID, "property_object_id": PROPERTY_OBJECT_ID}
        call_tracker(connection, TrackerOperations.track_view, anonymous_id, **caller, **view)

    assert db.count_rows("property_object_views WHERE id = %s", NEW_VIEW_ID) == 1
