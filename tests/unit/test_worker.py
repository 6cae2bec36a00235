"""`Worker.run_loop`, on a simulated clock."""

import json
from types import SimpleNamespace

import pytest

from runtime import worker as worker_module
from runtime.worker import Worker, WorkerSettings

IDLE_STEP_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 4
WATCHDOG_SECONDS = 10
SETTINGS = WorkerSettings(database_url="dbname=unused", port=8081, watchdog_seconds=WATCHDOG_SECONDS)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(worker_module, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


def create_worker(clock, on_idle=lambda: None, **options):
    def advance_clock():
        clock.seconds += IDLE_STEP_SECONDS
        on_idle()

    return Worker(
        "test",
        SETTINGS,
        retriable_errors=(ConnectionError,),
        max_backoff_seconds=MAX_BACKOFF_SECONDS,
        on_idle=advance_clock,
        **options,
    )


def run_with_results(worker, clock, results):
    """Have `run_once` return or raise each result, and then request shutdown. Return the delays between its calls."""
    remaining_results = list(results)
    delays = []
    previous_call_time = None

    def run_once():
        nonlocal previous_call_time
        if previous_call_time is not None:
            delays.append(clock.seconds - previous_call_time)
        previous_call_time = clock.seconds
        if not remaining_results:
            return worker.request_shutdown()
        result = remaining_results.pop(0)
        if isinstance(result, Exception):
            raise result
        return result

    worker.run_loop(run_once)
    return delays


def test_loop_waits_for_returned_delay(clock):
    assert run_with_results(create_worker(clock), clock, [3, None, 0, 1]) == [3, 0, 0, 1]


def test_backoff_doubles_up_to_maximum_and_resets_after_success(clock):
    results = [*[ConnectionError()] * 4, None, ConnectionError()]
    assert run_with_results(create_worker(clock), clock, results) == [1, 2, 4, MAX_BACKOFF_SECONDS, 0, 1]


def test_loop_raises_non_retriable_error(clock):
    with pytest.raises(ValueError, match="defect"):
        run_with_results(create_worker(clock), clock, [ValueError("defect")])


def test_retry_is_logged_and_calls_on_retry_before_backoff(clock, capsys):
    retry_times = []
    worker = create_worker(clock, on_retry=lambda: retry_times.append(clock.seconds))
    run_with_results(worker, clock, [ConnectionError("reset")])
    assert retry_times == [0]
    entry = json.loads(capsys.readouterr().out)
    assert entry["event"] == "retrying"
    assert entry["error"] == "ConnectionError: reset"


@pytest.mark.parametrize("result", [60, ConnectionError()], ids=["delay", "backoff"])
def test_shutdown_interrupts_wait_without_another_call(clock, result):
    worker = create_worker(clock, on_idle=lambda: worker.request_shutdown())
    assert run_with_results(worker, clock, [result]) == []
    assert clock.seconds == IDLE_STEP_SECONDS


def test_backoff_is_skipped_when_dependency_recovers_during_failing_attempt(clock, monkeypatch):
    worker = create_worker(clock)
    worker.add_readiness_probe("database", lambda: None)
    run_probe_loop = worker._background_tasks[-1]
    monkeypatch.setattr(worker_module.time, "sleep", worker.request_shutdown, raising=False)
    call_times = []

    def run_once():
        call_times.append(clock.seconds)
        if len(call_times) > 1:
            return worker.request_shutdown()
        run_probe_loop()  # Its first sleep ends it.
        worker.shutdown_requested = False
        raise ConnectionError

    worker.run_loop(run_once)
    assert call_times == [0, 0]


def test_readiness_fails_until_iteration_succeeds(clock):
    readiness_during_backoff = {}
    worker = create_worker(clock, on_retry=lambda: readiness_during_backoff.update(worker.check_readiness()))
    assert worker.check_readiness() == {"loop": "starting"}
    run_with_results(worker, clock, [ConnectionError("reset")])
    assert readiness_during_backoff == {"loop": "ConnectionError: reset"}
    assert worker.check_readiness() == {}


def test_liveness_passes_during_long_delay(clock):
    liveness_errors = {}
    worker = create_worker(clock, on_idle=lambda: liveness_errors.update(worker.check_liveness()))
    run_with_results(worker, clock, [WATCHDOG_SECONDS * 2])
    assert liveness_errors == {}


def test_liveness_fails_after_half_of_watchdog_timeout_without_heartbeat(clock):
    worker = create_worker(clock)
    clock.seconds = WATCHDOG_SECONDS / 2
    assert worker.check_liveness() == {}
    clock.seconds += 1
    assert worker.check_liveness() == {"loop": "stuck for 6 s"}
