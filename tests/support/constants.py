"""Values that several test modules share. This module imports no application code, so unit tests can use it."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]

# User ids.
ANNA = "a0a0a0a0-1c3e-4a57-9b21-5d7f0c6e8a01"
BORIS = "b0b0b0b0-2d4f-4b68-8c32-6e8a1d7f9b02"
VERA = "c0c0c0c0-3e5a-4c79-ad43-7f9b2e8a0c03"

# Personal data of a session. It must not appear in any log or error message.
USER_AGENT = "Secret-Browser/1.0"
IP_ADDRESS = "203.0.113.77"

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACEPARENT = f"00-{TRACE_ID}-00f067aa0ba902b7-01"

# Public names. They are literals, so that a change in the source fails the tests.
LINK_PATH_TEMPLATE = "/api/internal/user-activity/sessions/{}/link"
PROBLEM_CONTENT_TYPE = "application/problem+json"
STALE_GUARDS = ("sign-in-time", "linked-at")

SESSION_LINKED_EVENT_TYPE = "pin.user-activity.session-linked"
SESSION_ENDED_EVENT_TYPE = "pin.user-activity.session-ended"
VIEW_ENDED_EVENT_TYPE = "pin.user-activity.property-object-view-ended"

SESSION_LINKED_TOPIC = "pin.user-activity.session-linked.v1"
SESSION_ENDED_TOPIC = "pin.user-activity.session-ended.v1"
VIEW_ENDED_TOPIC = "pin.user-activity.property-object-view-ended.v1"
