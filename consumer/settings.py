"""The consumer's settings, and the names of its topics and group."""

from typing import Annotated

import msgspec

from runtime.settings import Months, Port, PositiveInt, Settings
from runtime.worker import WorkerSettings
from sessions.models import DEFAULT_RETENTION_MONTHS, StaleGuard

SIGN_IN_TOPIC = "pin.identity.sign-ins.v1"
DEAD_LETTER_TOPIC = "pin.user-activity.sign-ins-dlq.v1"
CONSUMER_GROUP_ID = "pin-user-activity-sign-ins"


class ReplaySettings(Settings, frozen=True, kw_only=True):
    stale_guard: StaleGuard = StaleGuard.SIGN_IN_TIME


class ConsumerSettings(WorkerSettings, frozen=True, kw_only=True):
    port: Port = 8081
    stale_guard: StaleGuard = StaleGuard.SIGN_IN_TIME
    key_retention_days: Annotated[int, msgspec.Meta(ge=1, le=36500)] = 30
    retention_months: Months = DEFAULT_RETENTION_MONTHS
    kafka_session_timeout_ms: PositiveInt = 10_000
    kafka_max_poll_interval_ms: PositiveInt = 300_000
