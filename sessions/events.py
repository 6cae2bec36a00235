"""The three outgoing events, as outbox messages."""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any

import msgspec

from sessions.guids import derive_id
from sessions.models import EndedView, Session, SessionEndReason
from sql.outbox import OutboxMessage

CONTRACT_VERSION = 1


class EventType(StrEnum):
    SESSION_LINKED = "pin.user-activity.session-linked"
    SESSION_ENDED = "pin.user-activity.session-ended"
    VIEW_ENDED = "pin.user-activity.property-object-view-ended"


TOPICS_BY_EVENT_TYPE = {event_type: f"{event_type}.v{CONTRACT_VERSION}" for event_type in EventType}

_encoder = msgspec.json.Encoder()


class EventContext(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """The correlation that an event propagates from the sign-in, request or job that caused it."""

    correlation_id: str
    traceparent: str
    tracestate: str | None = None


def build_session_linked_event(session: Session, context: EventContext) -> OutboxMessage:
    fields = {"LinkedAt": session.linked_at}
    return _build_event(EventType.SESSION_LINKED, session, context, created_at=session.linked_at, fields=fields)


def build_session_ended_event(session: Session, reason: SessionEndReason, context: EventContext) -> OutboxMessage:
    assert session.duration is not None
    fields = _build_duration_fields(session.created_at, session.ended_at, session.duration) | {"Reason": reason}
    return _build_event(EventType.SESSION_ENDED, session, context, created_at=session.ended_at, fields=fields)


def build_view_ended_event(session: Session, view: EndedView, context: EventContext) -> OutboxMessage:
    fields = {"ViewId": view.id, "PropertyObjectId": view.property_object_id}
    fields |= _build_duration_fields(view.created_at, session.ended_at, view.duration)
    return _build_event(
        EventType.VIEW_ENDED, session, context, created_at=session.ended_at, fields=fields, view_id=view.id
    )


def format_timespan(duration: timedelta) -> str:
    """Format as a .NET TimeSpan: `[d.]hh:mm:ss[.fffffff]`."""
    total_minutes, seconds = divmod(duration.seconds, 60)
    hours, minutes = divmod(total_minutes, 60)
    days = f"{duration.days}." if duration.days else ""
    fraction = f".{duration.microseconds:06}0" if duration.microseconds else ""
    return f"{days}{hours:02}:{minutes:02}:{seconds:02}{fraction}"


def _build_duration_fields(started_at: datetime, ended_at: datetime | None, duration: timedelta) -> dict[str, Any]:
    return {"StartedAt": started_at, "EndedAt": ended_at, "Duration": format_timespan(duration)}


def _build_event(
    event_type: EventType,
    session: Session,
    context: EventContext,
    *,
    created_at: datetime | None,
    fields: dict[str, Any],
    view_id: str | None = None,
) -> OutboxMessage:
    """The event's aggregate is the view if `view_id` is given, and otherwise the session."""
    aggregate_id = view_id or session.id
    # An event that is written again after a database recovery has the same id, so readers drop it as a duplicate.
    message_id = derive_id(event_type, aggregate_id, session.user_id)
    payload = {
        "MessageId": message_id,
        "EventType": event_type,
        "CreatedAt": created_at,
        "Version": CONTRACT_VERSION,
        "AggregateType": "PropertyObjectView" if view_id else "Session",
        "AggregateId": aggregate_id,
        "SessionId": session.id,
        "AnonymousId": session.anonymous_id,
        "UserId": session.user_id,
        **fields,
    }
    headers = {
        "MessageId": message_id,
        "EventType": event_type,
        "CorrelationId": context.correlation_id,
        "traceparent": context.traceparent,
    }
    if context.tracestate:
        headers["tracestate"] = context.tracestate
    return OutboxMessage(
        topic=TOPICS_BY_EVENT_TYPE[event_type],
        key=aggregate_id.encode(),
        payload=_encoder.encode(payload),
        headers_json=_encoder.encode(headers),
    )
