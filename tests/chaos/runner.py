"""One chaos run: apply load and faults concurrently, wait until all work is processed, and audit the results."""

import gc
import random
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event

import click

from runtime.errors import CommandError
from scripts.stack.child import wait_until
from scripts.stack.process import PYTHON_COMMAND
from scripts.stack.stack import LocalStack, start_stack
from tests.chaos.audit import Auditor
from tests.chaos.database import connect_to_primary, count_stored_records
from tests.chaos.failover import FailoverHistory
from tests.chaos.faults import CONSUMER_SESSION_TIMEOUT_SECONDS, Replicas, generate_faults
from tests.chaos.guest_sessions import SessionSeeder, has_idle_sessions
from tests.chaos.memory import MemoryUsage
from tests.chaos.report import ChaosReport
from tests.chaos.sabotage import EARLY_COMMIT_VARIABLE
from tests.chaos.sign_in_load import SignInLoadGenerator
from tests.chaos.tracker_load import TrackerLoadGenerator
from tests.support.constants import REPOSITORY_ROOT

IDLE_SESSIONS_PER_FAULT = 500
# The closers end the sessions of this many sign-in devices, whose later sign-ins then find no Active session.
ENDED_SESSIONS_PER_FAULT = 100
# Longer than any run and shorter than `guest_sessions.IDLE_SESSION_AGE`: the closers end only the idle sessions.
CLOSER_IDLE_MINUTES = 600
# Frequent checkpoints keep crash recovery short.
POSTGRES_CONFIG = {"shared_buffers": "512MB", "max_wal_size": "512MB"}

LAG_POLL_INTERVAL_SECONDS = 0.5
CONSUMER_DRAIN_TIMEOUT_SECONDS = 600
CLOSER_DRAIN_TIMEOUT_SECONDS = 120
RELAY_DRAIN_TIMEOUT_SECONDS = 300


@dataclass(frozen=True, kw_only=True)
class ChaosOptions:
    seed: int
    sign_in_count: int
    min_fault_count: int
    cluster: bool
    sabotage: bool


def run_chaos(options: ChaosOptions) -> ChaosReport:
    """Raises `CommandError` if the run cannot be completed. Violated invariants are counted in the report."""
    with start_stack(postgres_config=POSTGRES_CONFIG, replicated=options.cluster) as stack:
        run = _ChaosRun(stack, options)
        run.inject_faults_under_load()
        run.wait_until_drained()
        return run.build_report()


class _ChaosRun:
    def __init__(self, stack: LocalStack, options: ChaosOptions) -> None:
        self._stack = stack
        self._options = options
        self._started_at = time.monotonic()
        self._fault_count = 0
        self._rss_samples_by_service: defaultdict[str, list[float]] = defaultdict(list)
        self._history = FailoverHistory()
        self._sign_in_load = SignInLoadGenerator(options.seed, options.sign_in_count)
        self._seeder = SessionSeeder(stack.postgres.url)
        self._seeder.insert_recent_sessions(self._sign_in_load.list_devices_with_session())
        self._replicas_by_service = _start_services(stack, options)
        self._tracker_load = TrackerLoadGenerator(
            stack, self._replicas_by_service["tracker"], self._sign_in_load.anonymous_ids, options.seed
        )

    def inject_faults_under_load(self) -> None:
        """Inject one fault after another until every sign-in has been sent and `min_fault_count` is reached."""
        stack, seed = self._stack, self._options.seed
        rng = random.Random(seed)
        stop_requested = Event()
        with ThreadPoolExecutor() as executor:
            try:
                tracker_future = executor.submit(self._tracker_load.generate_requests, stop_requested)
                sign_in_future = executor.submit(
                    self._sign_in_load.send_sign_ins, stack.kafka.bootstrap_servers, stop_requested
                )
                for fault in generate_faults(stack, self._replicas_by_service, self._seeder, self._history, seed):
                    self._fault_count += 1
                    self._print_progress(f"fault {self._fault_count}: {fault.description}")
                    self._seeder.insert_idle_sessions(IDLE_SESSIONS_PER_FAULT)
                    self._seeder.mark_sessions_idle(
                        rng.sample(self._sign_in_load.anonymous_ids, ENDED_SESSIONS_PER_FAULT)
                    )
                    fault.inject()
                    self._sample_memory_usage()
                    if sign_in_future.done() and self._fault_count >= self._options.min_fault_count:
                        break
                sign_in_future.result()
            finally:
                stop_requested.set()
            tracker_future.result()
        if delivery_errors := self._sign_in_load.delivery_errors:
            raise CommandError(f"Kafka rejected {len(delivery_errors)} sign-ins; first error: {delivery_errors[0]}")

    def wait_until_drained(self) -> None:
        self._print_progress("waiting for the processes to finish the remaining work")
        database_url = self._stack.postgres.url
        closer = self._replicas_by_service["closer"].restartable
        closer.stop()
        closer.start()  # It sweeps at once, and not at the end of its interval.
        record_count = self._sign_in_load.acknowledged_count

        def is_lag_zero() -> bool:
            time.sleep(LAG_POLL_INTERVAL_SECONDS)
            return count_stored_records(database_url) >= record_count

        wait_until(f"the consumers to store {record_count} records", is_lag_zero, CONSUMER_DRAIN_TIMEOUT_SECONDS)
        with connect_to_primary(database_url) as connection:
            wait_until(
                "the closers to end the idle sessions",
                lambda: not has_idle_sessions(connection),
                CLOSER_DRAIN_TIMEOUT_SECONDS,
            )
            wait_until(
                "the relays to empty the outbox",
                lambda: not connection.execute("SELECT FROM outbox LIMIT 1").rowcount,
                RELAY_DRAIN_TIMEOUT_SECONDS,
            )
        self._sample_memory_usage()

    def build_report(self) -> ChaosReport:
        self._print_progress("auditing")
        gc.disable()  # The audit holds millions of objects, and creates no reference cycles.
        audit_result = Auditor(
            stack=self._stack,
            replicas_by_service=self._replicas_by_service,
            sign_in_load=self._sign_in_load,
            tracker_load=self._tracker_load,
            seeder=self._seeder,
            history=self._history,
        ).verify_invariants()
        self._print_progress("finished")
        memory_usage_by_service = {
            name: MemoryUsage.from_samples(samples) for name, samples in self._rss_samples_by_service.items()
        }
        audit_result.violation_counts["processes over a memory limit"] = sum(
            usage.exceeds_limits for usage in memory_usage_by_service.values()
        )
        return ChaosReport(
            seed=self._options.seed,
            sign_in_count=self._options.sign_in_count,
            sign_in_device_count=len(self._sign_in_load.expected_ownerships),
            tracker_device_count=len(self._tracker_load.devices),
            idle_session_count=len(self._seeder.idle_anonymous_ids),
            fault_count=self._fault_count,
            failover_count=len(self._history.failovers),
            memory_usage_by_service=memory_usage_by_service,
            audit_result=audit_result,
        )

    def _sample_memory_usage(self) -> None:
        for service_name, replicas in self._replicas_by_service.items():
            for process in replicas:
                process.assert_running()
            self._rss_samples_by_service[service_name].append(replicas.long_lived.get_rss_megabytes())

    def _print_progress(self, activity: str) -> None:
        elapsed_seconds = time.monotonic() - self._started_at
        sent_count, stored_count = self._sign_in_load.sent_count, count_stored_records(self._stack.postgres.url)
        click.echo(f"{elapsed_seconds:>4.0f} s {sent_count:>10,} sent {stored_count:>10,} stored  {activity}", err=True)


def _start_services(stack: LocalStack, options: ChaosOptions) -> dict[str, Replicas]:
    def start_replicas(service_name: str, *command: str, **settings: str) -> Replicas:
        return Replicas(
            long_lived=stack.start_process(service_name, command, **settings),
            restartable=stack.start_process(service_name, command, **settings),
        )

    consumer_command = []
    consumer_settings = {"UA_KAFKA_SESSION_TIMEOUT_MS": str(CONSUMER_SESSION_TIMEOUT_SECONDS * 1000)}
    if options.sabotage:
        consumer_command = [*PYTHON_COMMAND, "-m", "tests.chaos.sabotage", "consumer"]
        # `tests` is not installed, and `python -P` does not add the working directory to `sys.path`.
        consumer_settings["PYTHONPATH"] = str(REPOSITORY_ROOT)
        if not options.cluster:
            consumer_settings[EARLY_COMMIT_VARIABLE] = "1"
    replicas_by_service = {
        "consumer": start_replicas("consumer", *consumer_command, **consumer_settings),
        "relay": start_replicas("relay"),
        "api": start_replicas("api", UA_WORKERS="1"),
        "tracker": start_replicas("tracker", UA_WORKERS="1"),
        "closer": start_replicas("closer", UA_IDLE_MINUTES=str(CLOSER_IDLE_MINUTES)),
    }
    for replicas in replicas_by_service.values():
        for process in replicas:
            process.wait_until_ready()
    wait_until(
        "both consumers to join the group",
        lambda: all(process.get_log_entries("assigned") for process in replicas_by_service["consumer"]),
    )
    return replicas_by_service
