"""The faults that a chaos run injects into the processes and servers that it started."""

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from signal import SIGCONT, SIGINT, SIGKILL, SIGQUIT, SIGSTOP, SIGTERM, Signals
from typing import NamedTuple

from scripts.stack.child import ChildProcess
from scripts.stack.kafka import KafkaCluster
from scripts.stack.postgres import ReplicatedPostgres
from scripts.stack.process import ServiceProcess
from scripts.stack.stack import LocalStack
from tests.chaos.database import connect_to_primary
from tests.chaos.failover import FailoverHistory, fail_over_to_lagging_standby
from tests.chaos.guest_sessions import SessionSeeder

MAX_RESTART_DELAY_SECONDS = 1
CONSUMER_SESSION_TIMEOUT_SECONDS = 6  # The minimum that a broker accepts by default.
# The longest duration exceeds a consumer's session timeout, so that the group reassigns its partitions.
SUSPENSION_DURATIONS_SECONDS = (0.5, 0.5, 1, 1, 2, CONSUMER_SESSION_TIMEOUT_SECONDS + 2)
# The longer duration exceeds a broker's session timeout, so that the controller moves its leaders.
BROKER_SUSPENSION_DURATIONS_SECONDS = (2, 6)
# Long enough for both consumers to poll a batch, unless one is still recovering from the previous fault.
TABLE_LOCK_DURATION_SECONDS = 2


class Replicas(NamedTuple):
    """The two processes of a service. `long_lived` is suspended but never killed, so that a memory leak accumulates."""

    long_lived: ServiceProcess
    restartable: ServiceProcess


@dataclass(frozen=True)
class Fault:
    description: str
    inject: Callable[[], None]  # Returns after the affected process has been restarted or resumed.


def generate_faults(
    stack: LocalStack,
    replicas_by_service: Mapping[str, Replicas],
    seeder: SessionSeeder,
    failover_history: FailoverHistory,
    seed: int,
) -> Iterator[Fault]:
    """Yield faults indefinitely, in rounds that contain every fault once.

    The first round starts with the faults that expose a sabotage, so that the shortest run includes them.
    """
    rng = random.Random(seed)
    consumer = replicas_by_service["consumer"].restartable
    faults = []
    if isinstance(stack.postgres, ReplicatedPostgres):
        fail_over = partial(fail_over_to_lagging_standby, stack.postgres, seeder, failover_history)
        faults.append(Fault("fail over to the lagging standby", fail_over))
    if isinstance(stack.kafka, KafkaCluster):
        brokers = stack.kafka.brokers
        faults += [
            Fault("suspend a broker", partial(_suspend_process, rng, brokers, BROKER_SUSPENSION_DURATIONS_SECONDS)),
            Fault("kill a broker", lambda: _restart_process(rng, rng.choice(brokers), SIGKILL)),
        ]
    faults.append(Fault("kill a consumer mid-batch", partial(_kill_mid_batch, consumer, stack.postgres.url)))
    ordered_fault_count = len(faults)

    if not isinstance(stack.kafka, KafkaCluster):
        faults.append(Fault("restart Kafka", partial(_restart_process, rng, stack.kafka, SIGTERM, SIGKILL)))
    faults.append(Fault("restart PostgreSQL", partial(_restart_primary, rng, stack)))
    faults.append(Fault("stop a consumer", partial(_restart_process, rng, consumer, SIGTERM)))
    for name, replicas in replicas_by_service.items():
        faults += [
            Fault(f"kill one {name}", partial(_restart_process, rng, replicas.restartable, SIGKILL)),
            Fault(f"suspend one {name}", partial(_suspend_process, rng, replicas, SUSPENSION_DURATIONS_SECONDS)),
        ]

    yield from faults[:ordered_fault_count]
    yield from rng.sample(faults[ordered_fault_count:], len(faults) - ordered_fault_count)
    while True:
        yield from rng.sample(faults, len(faults))


def _restart_process(rng: random.Random, child: ChildProcess, *stop_signals: Signals) -> None:
    """Stop `child` with a random one of `stop_signals`, and start it again."""
    child.stop(rng.choice(stop_signals))
    time.sleep(rng.uniform(0, MAX_RESTART_DELAY_SECONDS))
    child.start()
    # A consumer is not ready until the group has expelled its killed predecessor. The next fault overlaps that wait.
    if child.name != "consumer":
        child.wait_until_ready()


def _restart_primary(rng: random.Random, stack: LocalStack) -> None:
    """PostgreSQL performs a fast shutdown on SIGINT. On SIGQUIT it exits immediately, and recovers at start-up."""
    primary = stack.postgres.primary if isinstance(stack.postgres, ReplicatedPostgres) else stack.postgres
    _restart_process(rng, primary, SIGINT, SIGQUIT)


def _suspend_process(
    rng: random.Random, candidates: Sequence[ChildProcess], durations_seconds: Sequence[float]
) -> None:
    process = rng.choice(candidates)
    process.send_signal(SIGSTOP)
    time.sleep(rng.choice(durations_seconds))
    process.send_signal(SIGCONT)


def _kill_mid_batch(consumer: ServiceProcess, database_url: str) -> None:
    """Kill `consumer` while a table lock prevents it from storing the batch that it has polled."""
    with connect_to_primary(database_url, autocommit=False) as connection:
        connection.execute("LOCK idempotency_keys")
        time.sleep(TABLE_LOCK_DURATION_SECONDS)
        consumer.stop(SIGKILL)
    consumer.start()
