"""The domain's values. The members of each enum are public: they appear in settings, logs, events and responses."""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

DEFAULT_RETENTION_MONTHS = 12


class StaleGuard(StrEnum):
    SIGN_IN_TIME = "sign-in-time"
    LINKED_AT = "linked-at"


class Outcome(StrEnum):
    """The result of a sign-in or of a tracker request."""

    LINKED = "linked"
    USER_SWITCHED = "user-switched"
    SESSION_STARTED = "session-started"
    SIGNED_OUT = "signed-out"
    SKIPPED_ALREADY_LINKED = "skipped-already-linked"
    SKIPPED_NO_ACTIVE_SESSION = "skipped-no-active-session"
    SKIPPED_STALE = "skipped-stale"
    SKIPPED_ERASED = "skipped-erased"
    SKIPPED_DUPLICATE = "skipped-duplicate"
    SKIPPED_NO_CORRELATION = "skipped-no-correlation"
    SKIPPED_OTHER_EVENT = "skipped-other-event"
    FAILED = "failed"


class RejectionCode(StrEnum):
    """Why the tracker rejects a valid request."""

    USER_MISMATCH = "session-user-mismatch"
    SESSION_OWNED = "session-owned"
    USER_ERASED = "unauthenticated"
    TOO_MANY_VIEWS = "too-many-views"


class SessionEndReason(StrEnum):
    USER_SWITCHED = "UserSwitched"
    INACTIVITY = "Inactivity"
    SIGNED_OUT = "SignedOut"
    MAX_DURATION = "MaxDuration"


class SessionStatus(StrEnum):
    ACTIVE = "Active"
    INACTIVE = "Inactive"


class Session(Struct, frozen=True, gc=False):
    """A row of `sessions`. Each field except `predecessor_id` has the name of its column."""

    id: str
    anonymous_id: str
    user_id: str | None
    created_at: datetime
    last_activity_at: datetime
    linked_at: datetime | None = None
    last_sign_in_at: datetime | None = None
    link_message_id: str | None = None
    ended_at: datetime | None = None
    duration: timedelta | None = None
    # Set only while the session is not yet stored: the stored session whose user agent and IP address it copies.
    predecessor_id: str | None = None

    def mark_ended(self, ended_at: datetime) -> Self:
        """Return a copy with `ended_at` and `duration` set."""
        duration = max(self.last_activity_at - self.created_at, timedelta())
        return replace(self, ended_at=ended_at, duration=duration)


class EndedView(Struct, frozen=True, kw_only=True, gc=False):
    id: str
    property_object_id: str
    created_at: datetime
    duration: timedelta


class Owner(Struct, frozen=True, kw_only=True, gc=False):
    """The user who made a device's latest sign-in, whether or not it linked a session."""

    user_id: str
    signed_in_at: datetime


class DeviceState(Struct, frozen=True, kw_only=True, gc=False):
    active_session: Session | None = None
    owner: Owner | None = None
    last_linked_at: datetime | None = None


class Revocations(Struct, frozen=True, kw_only=True, gc=False):
    """A user's sign-ins and tokens that are dated at or before one of these times are no longer valid."""

    signed_out_at: datetime | None = None  # On one device.
    erased_at: datetime | None = None


class SignIn(Struct, frozen=True, kw_only=True, gc=False):
    anonymous_id: str
    user_id: str
    signed_in_at: datetime | None  # None for a token without a sign-in time, which displaces no other user.
    message_id: str | None = None
    is_from_token: bool = False  # The user is at the device now, as opposed to an event that can be delayed.
    token_issued_at: datetime | None = None

    @property
    def dated_at(self) -> datetime | None:
        return self.signed_in_at or self.token_issued_at


class SkippedSignIn(Struct, frozen=True, kw_only=True, gc=False):
    """A row of `skipped_sign_ins`."""

    anonymous_id: str
    user_id: str
    signed_in_at: datetime
    message_id: str | None
    outcome: Outcome
    was_latest: bool


class LinkResult(Struct, frozen=True, kw_only=True, gc=False):
    outcome: Outcome
    device: DeviceState
    ended_session: Session | None = None
    skipped_sign_in: SkippedSignIn | None = None


class Rejection(Struct, frozen=True, kw_only=True, gc=False):
    code: RejectionCode
    reason: str  # For the log. It is never sent to the caller.


class DeviceLink(Struct, frozen=True, kw_only=True, gc=False):
    """What the link endpoint reports about a device."""

    user_id: str | None = None  # The user of the latest linked session.
    linked_at: datetime | None = None
    owner_id: str | None = None
    distinct_user_count: int = 0
    is_current: bool = True  # The consumer has applied all sign-ins except those of the last few seconds.
