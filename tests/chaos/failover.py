"""A failover to a standby that lacks the latest commits, and the record of what it can have lost."""

import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

from runtime.errors import CommandError
from scripts.stack.child import wait_until
from scripts.stack.identity import generate_uuid
from scripts.stack.postgres import ReplicatedPostgres
from scripts.stack.process import PYTHON_COMMAND, build_environment
from tests.chaos.database import count_stored_records
from tests.chaos.guest_sessions import SessionSeeder

UNREPLICATED_SESSION_COUNT = 100
ERASE_TIMEOUT_SECONDS = 60
# The consumers can be waiting for a rebalance, or have nothing left to store.
PROGRESS_TIMEOUT_SECONDS = 15
# A log entry or a record follows its commit by at most this long.
REPORTING_DELAY_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Failover:
    """Only commits between the two Unix times can have been lost."""

    lag_started_at: float
    promoted_at: float
    erased_user_id: str
    unreplicated_anonymous_ids: list[str]


class FailoverHistory:
    def __init__(self) -> None:
        self.failovers: list[Failover] = []

    def overlaps_lag(self, started_at: float, finished_at: float) -> bool:
        """Return whether a commit between the two Unix times can have been lost."""
        return any(
            started_at <= failover.promoted_at and failover.lag_started_at <= finished_at for failover in self.failovers
        )

    def can_report_lost_commit(self, reported_at: float) -> bool:
        """Return whether a log entry or a record with this Unix time can be the result of a lost commit."""
        return self.overlaps_lag(reported_at - REPORTING_DELAY_SECONDS, reported_at)


def fail_over_to_lagging_standby(postgres: ReplicatedPostgres, seeder: SessionSeeder, history: FailoverHistory) -> None:
    """Stop replication, let every kind of writer commit, promote the standby, and build a new one."""
    erased_user_id = generate_uuid()
    seeder.insert_linked_session(erased_user_id)
    postgres.standby.wait_until_replicated()  # Otherwise a replay backlog would extend the recorded lag.
    lag_started_at = time.time()
    postgres.standby.stop_replication()

    record_count = count_stored_records(postgres.url)
    unreplicated_anonymous_ids = seeder.insert_idle_sessions(UNREPLICATED_SESSION_COUNT)
    _erase_user(postgres.url, erased_user_id)
    with suppress(CommandError):
        wait_until(
            "the consumers to store a record",
            lambda: count_stored_records(postgres.url) > record_count,
            PROGRESS_TIMEOUT_SECONDS,
        )

    postgres.fail_over()
    history.failovers.append(
        Failover(
            lag_started_at=lag_started_at,
            promoted_at=time.time(),
            erased_user_id=erased_user_id,
            unreplicated_anonymous_ids=unreplicated_anonymous_ids,
        )
    )
    postgres.rebuild_standby()


def _erase_user(database_url: str, user_id: str) -> None:
    completed_process = subprocess.run(
        [*PYTHON_COMMAND, "-m", "scripts", "erase", "--user", user_id],
        env=build_environment({"UA_DATABASE_URL": database_url}),
        capture_output=True,
        text=True,
        timeout=ERASE_TIMEOUT_SECONDS,
    )
    if completed_process.returncode != 0:
        raise CommandError(f"erase failed under load: {completed_process.stderr}")
