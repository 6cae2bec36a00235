"""The `export` command, and the history query of docs/users.md."""

import json
import re
from datetime import datetime

import pytest
from psycopg import RawCursor

from scripts.stack.identity import build_sign_in_event, generate_uuid
from tests.support.batches import apply_sign_ins
from tests.support.constants import ANNA, BORIS, IP_ADDRESS, REPOSITORY_ROOT, USER_AGENT
from tests.support.database import get_past_time

ANONYMOUS_ID = generate_uuid()


@pytest.fixture
def user_views(db):
    """ANNA's views from before and after her sign-in. An earlier guest and BORIS used the same device."""
    db.insert_view(db.insert_session(ANONYMOUS_ID, ended=True))
    session = db.insert_session(ANONYMOUS_ID)
    guest_view = db.insert_view(session)
    apply_sign_ins(db, build_sign_in_event(ANONYMOUS_ID, ANNA))
    signed_in_view = db.insert_view(session, created_at=get_past_time())
    apply_sign_ins(db, build_sign_in_event(ANONYMOUS_ID, BORIS))
    db.insert_view(db.get_sessions(ANONYMOUS_ID)[-1])
    return [guest_view, signed_in_view]


def test_export_has_all_rows_of_user_and_none_of_other_users(harness, db, user_views):
    sign_in = db.insert_skipped_sign_in(generate_uuid(), ANNA)
    sign_out = db.insert_sign_out(ANONYMOUS_ID, ANNA)
    other_sign_in = db.insert_skipped_sign_in(sign_in.anonymous_id, BORIS)
    db.insert_sign_out(ANONYMOUS_ID, BORIS)

    output = harness.run_command("export", "--user", ANNA.upper()).stdout

    document = json.loads(output)
    assert document["user_id"] == ANNA
    (session,) = document["sessions"]
    assert session["anonymous_id"] == ANONYMOUS_ID
    assert session["device_user_agent"] == USER_AGENT
    assert session["device_ip_address"] == IP_ADDRESS
    assert [view["property_object_id"] for view in session["views"]] == [view.property_object_id for view in user_views]
    assert [row["message_id"] for row in document["skipped_sign_ins"]] == [sign_in.message_id]
    assert [datetime.fromisoformat(row["signed_out_at"]) for row in document["sign_outs"]] == [sign_out.signed_out_at]
    assert BORIS not in output
    assert other_sign_in.message_id not in output


def test_export_has_empty_lists_for_unknown_user(harness):
    document = harness.run_json_command("export", "--user", ANNA)
    assert document == {"user_id": ANNA, "sessions": [], "skipped_sign_ins": [], "sign_outs": []}


def test_documented_history_query_includes_views_made_as_guest(db, user_views):
    (query,) = re.findall(r"```sql\n(.*?)```", (REPOSITORY_ROOT / "docs/users.md").read_text(), re.DOTALL)
    with db.connect() as connection:
        rows = RawCursor(connection).execute(query, [ANNA]).fetchall()
    assert [row.property_object_id for row in rows] == [view.property_object_id for view in user_views]
    assert [row.viewed_as_guest for row in rows] == [True, False]
