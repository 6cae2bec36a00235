"""Statements that a role must not run. The other tests show that each process works with its own role."""

import pytest
from psycopg.errors import InsufficientPrivilege


@pytest.mark.parametrize(
    ("role", "statement"),
    [
        ("api", "SELECT device_user_agent FROM sessions"),
        ("api", "SELECT device_ip_address FROM sessions"),
        ("api", "SELECT FROM property_object_views"),
        ("api", "UPDATE sessions SET user_id = NULL"),
        ("api", "SELECT message_id FROM skipped_sign_ins"),
        ("api", "SELECT FROM sign_outs"),
        ("api", "SELECT FROM erased_users"),
        ("api", "UPDATE consumer_offsets SET applied_through = now()"),
        ("relay", "SELECT FROM sessions"),
        ("relay", "SELECT FROM skipped_sign_ins"),
        ("relay", "UPDATE outbox SET payload = ''"),
        ("consumer", "DELETE FROM sessions"),
        ("consumer", "DELETE FROM outbox"),
        ("consumer", "UPDATE sessions SET anonymous_id = id"),
        ("consumer", "DELETE FROM erased_users"),
        ("consumer", "INSERT INTO sign_outs VALUES (gen_random_uuid(), gen_random_uuid(), now())"),
        ("tracker", "DELETE FROM sessions"),
        ("tracker", "DELETE FROM sign_outs"),
        ("tracker", "DELETE FROM erased_users"),
        ("tracker", "UPDATE skipped_sign_ins SET signed_in_at = now()"),
        ("tracker", "SELECT FROM consumer_offsets"),
        ("closer", "SELECT FROM skipped_sign_ins"),
        ("tracker", "SELECT FROM outbox"),
        ("closer", "INSERT INTO sessions (anonymous_id) VALUES (gen_random_uuid())"),
    ],
)
def test_role_lacks_unneeded_privilege(db, role, statement):
    db.execute(f"SET ROLE user_activity_{role}")
    with pytest.raises(InsufficientPrivilege):
        db.execute(statement)
