"""The main loop of a background process, with retries, readiness probes, a watchdog and graceful shutdown."""

import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

import msgspec
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential

from runtime.errors import format_error
from runtime.health import start_health_server
from runtime.settings import ProcessSettings
from runtime.shutdown import SHUTDOWN_TIMEOUT_SECONDS, call_on_termination_signal
from runtime.telemetry.logs import configure_library_logging, log_event
from runtime.telemetry.tracing import configure_tracing

PROBE_INTERVAL_SECONDS = 2
IDLE_SLEEP_SECONDS = 0.1
# With the default of 5 ms, each response from PostgreSQL waits that long for a busy thread to release the GIL.
GIL_SWITCH_INTERVAL_SECONDS = 0.0002


class WorkerSettings(ProcessSettings, frozen=True, kw_only=True):
    watchdog_seconds: Annotated[int, msgspec.Meta(ge=2)] = 120


def _sleep_briefly() -> None:
    time.sleep(IDLE_SLEEP_SECONDS)


class Worker:
    """Repeats one function. `retriable_errors` are retried with exponential backoff; others end the process."""

    def __init__(
        self,
        name: str,
        settings: WorkerSettings,
        *,
        retriable_errors: tuple[type[Exception], ...],
        max_backoff_seconds: float,
        on_idle: Callable[[], object] = _sleep_briefly,
        on_retry: Callable[[], object] = lambda: None,
    ) -> None:
        """`on_idle` is called repeatedly during delays and backoff, and must block briefly."""
        self.shutdown_requested = False
        self._name = name
        self._settings = settings
        self._on_idle = on_idle
        self._on_retry = on_retry
        self._last_heartbeat = time.monotonic()
        self._has_dependency_recovered = False  # Since the current attempt started.
        self._readiness_errors = {"loop": "starting"}
        self._background_tasks: list[Callable[[], object]] = [self._run_watchdog]
        self._retrying = Retrying(
            retry=retry_if_exception_type(retriable_errors),
            wait=wait_exponential(max=max_backoff_seconds),
            before_sleep=self._report_retry,
            sleep=self._back_off,
        )

    def add_readiness_probe(
        self, dependency: str, probe: Callable[[], float | None], *, interval_seconds: float = PROBE_INTERVAL_SECONDS
    ) -> None:
        """Call `probe` periodically on its own thread. It can return a longer delay than `interval_seconds`.

        The process is unready while `probe` raises. When it succeeds again, the loop's current backoff ends.
        """
        self._readiness_errors[dependency] = "starting"
        self.add_background_task(partial(self._run_probe_loop, dependency, probe, interval_seconds))

    def add_background_task(self, task: Callable[[], object]) -> None:
        """Run `task` on a daemon thread once the process has started."""
        self._background_tasks.append(task)

    def run_process(self, run_once: Callable[[], float | None]) -> None:
        """Set up telemetry, signal handlers and background threads, then run the loop until SIGTERM or SIGINT."""
        sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
        configure_library_logging()
        configure_tracing(self._name)
        call_on_termination_signal(self.request_shutdown)
        self._start_background_threads()
        log_event("info", "started", process=self._name, host=self._settings.host, port=self._settings.port)
        self.run_loop(run_once)
        log_event("info", "stopped", process=self._name)

    def run_loop(self, run_once: Callable[[], float | None]) -> None:
        """Call `run_once` until shutdown is requested. It returns the delay in seconds before the next call."""

        def run_attempt() -> float | None:
            self._has_dependency_recovered = False
            return None if self.shutdown_requested else run_once()

        while not self.shutdown_requested:
            delay_seconds = self._retrying(run_attempt)
            self._last_heartbeat = time.monotonic()
            self._readiness_errors.pop("loop", None)
            self._wait_idle(delay_seconds or 0)

    def request_shutdown(self, *_: object) -> None:
        self.shutdown_requested = True

    def check_liveness(self) -> dict[str, str]:
        seconds_since_heartbeat = time.monotonic() - self._last_heartbeat
        if seconds_since_heartbeat > self._settings.watchdog_seconds / 2:
            return {"loop": f"stuck for {seconds_since_heartbeat:.0f} s"}
        return {}

    def check_readiness(self) -> dict[str, str]:
        return self._readiness_errors.copy()

    def _report_retry(self, state: RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        assert error is not None
        message = format_error(error)
        self._readiness_errors["loop"] = message
        log_event("warning", "retrying", error=message, attempt=state.attempt_number, seconds=state.upcoming_sleep)
        self._on_retry()

    def _back_off(self, duration_seconds: float) -> None:
        self._wait_idle(duration_seconds, is_finished=lambda: self._has_dependency_recovered)

    def _wait_idle(self, duration_seconds: float, is_finished: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + duration_seconds
        while not self.shutdown_requested and time.monotonic() < deadline and not is_finished():
            self._last_heartbeat = time.monotonic()
            self._on_idle()

    def _start_background_threads(self) -> None:
        start_health_server(
            self._settings.host,
            self._settings.port,
            check_liveness=self.check_liveness,
            check_readiness=self.check_readiness,
        )
        for task in self._background_tasks:
            threading.Thread(target=task, daemon=True).start()

    def _run_probe_loop(self, dependency: str, probe: Callable[[], float | None], interval_seconds: float) -> None:
        while not self.shutdown_requested:
            delay_seconds = None
            try:
                delay_seconds = probe()
                if self._readiness_errors.pop(dependency, None):
                    self._has_dependency_recovered = True
            except Exception as error:
                self._readiness_errors[dependency] = format_error(error)
            time.sleep(max(interval_seconds, delay_seconds or 0))

    def _run_watchdog(self) -> None:
        """Exit if the heartbeat is unchanged for `watchdog_seconds`, or shutdown exceeds `SHUTDOWN_TIMEOUT_SECONDS`.

        PostgreSQL rolls back the open transaction, so nothing is lost. Seconds are counted as iterations, so that
        time during which the whole process was suspended does not count.
        """
        stalled_seconds = 0
        shutdown_seconds = 0
        while stalled_seconds < self._settings.watchdog_seconds and shutdown_seconds < SHUTDOWN_TIMEOUT_SECONDS:
            previous_heartbeat = self._last_heartbeat
            time.sleep(1)
            stalled_seconds = stalled_seconds + 1 if previous_heartbeat == self._last_heartbeat else 0
            if self.shutdown_requested:
                shutdown_seconds += 1
        # The timer starts before the log entry is written, because writing to standard output can block.
        exit_code = 0 if self.shutdown_requested else 1
        threading.Timer(1, os._exit, [exit_code]).start()
        log_event("error", "stuck", process=self._name, seconds=stalled_seconds)
