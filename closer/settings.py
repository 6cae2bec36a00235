"""The closer's settings."""

from typing import Annotated

import msgspec

from runtime.settings import Months, Port, PositiveInt
from runtime.worker import WorkerSettings
from sessions.models import DEFAULT_RETENTION_MONTHS


class CloserSettings(WorkerSettings, frozen=True, kw_only=True):
    port: Port = 8084
    idle_minutes: PositiveInt = 30
    max_session_hours: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] = 24
    retention_months: Months = DEFAULT_RETENTION_MONTHS
