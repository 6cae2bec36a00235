"""Numbered devices with sessions in every state, and sign-ins for them whose outcomes are known in advance.

A device's anonymous id is a function of its number, so SQL, Python and wrk's Lua can each compute it. The id starts
with a multiplicative hash of the number, which distributes the ids over an index as random ids would be.
"""

import json
import random
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from benchmarks.environment import BenchmarkEnvironment
from scripts.stack import external_client
from scripts.stack.identity import build_sign_in_event, generate_uuid
from sessions.models import Outcome

DEFAULT_SESSION_COUNT = 1_000_000
ID_HASH_MULTIPLIER = 387_420_489
ID_HASH_MODULUS = 2**32
RANDOM_SEED = 1

# A device's group is its number modulo GROUP_COUNT. The group determines the initial state of its session.
GROUP_COUNT = 10
ENDED_GROUP = 0
GUEST_GROUPS = range(1, 5)
LINKED_GROUPS = range(5, 10)  # The user id of these sessions equals the anonymous id.
# These linked groups receive a sign-in of their owner, or a stale one. The other linked groups receive a user switch.
SAME_USER_GROUPS = (5, 6)
STALE_SIGN_IN_GROUP = 7
SHARED_GROUP = 9  # These linked devices also have an older skipped sign-in of another user.

DUPLICATE_FRACTION = 0.02
UNCORRELATED_FRACTION = 0.02

# Every session has been idle for 40 to 60 minutes. Each linked session has one open view.
_INSERT_SESSIONS_SQL = f"""
WITH new_sessions AS (
    INSERT INTO sessions (
        anonymous_id, user_id, linked_at, status, ended_at, duration, created_at, last_activity_at,
        device_user_agent, device_ip_address
    )
    SELECT anonymous_id,
           CASE WHEN is_linked THEN anonymous_id END,
           CASE WHEN is_linked THEN now() - interval '1 h' END,
           CASE WHEN is_ended THEN 'Inactive' ELSE 'Active' END,
           CASE WHEN is_ended THEN now() END,
           CASE WHEN is_ended THEN interval '2 h' END,
           now() - interval '2 h',
           now() - random() * interval '20 min' - interval '40 min',
           'Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0',
           '192.0.2.1'
    FROM generate_series(0, %s::bigint - 1) device_number, LATERAL (
        SELECT mod(device_number, {GROUP_COUNT}) = {ENDED_GROUP} AS is_ended,
               mod(device_number, {GROUP_COUNT}) >= {LINKED_GROUPS.start} AS is_linked,
               (lpad(to_hex(mod(device_number * {ID_HASH_MULTIPLIER}, {ID_HASH_MODULUS})), 8, '0')
                || '000040008000' || lpad(to_hex(device_number), 12, '0'))::uuid AS anonymous_id
    ) device
    RETURNING id, anonymous_id, user_id
), new_skipped_sign_ins AS (
    INSERT INTO skipped_sign_ins (anonymous_id, user_id, signed_in_at, outcome)
    SELECT anonymous_id, gen_random_uuid(), now() - interval '2 days', '{Outcome.SKIPPED_NO_ACTIVE_SESSION}'
    FROM new_sessions
    WHERE mod(('x' || right(anonymous_id::text, 12))::bit(48)::bigint, {GROUP_COUNT}) = {SHARED_GROUP}
)
INSERT INTO property_object_views (session_id, property_object_id)
SELECT id, id FROM new_sessions WHERE user_id IS NOT NULL
"""
_INSERT_GUEST_SESSIONS_SQL = """
INSERT INTO sessions (anonymous_id) SELECT gen_random_uuid() FROM generate_series(1, %s) RETURNING anonymous_id::text
"""

type SignInEvent = dict[str, object]


@dataclass(frozen=True, kw_only=True)
class Workload:
    sign_ins: list[SignInEvent]
    expected_outcome_counts: Counter[Outcome]


class SessionDataset:
    """Inserts one session for each device number in `range(session_count)`."""

    def __init__(self, environment: BenchmarkEnvironment, session_count: int) -> None:
        self.environment = environment
        self.session_count = session_count
        environment.connection.execute(_INSERT_SESSIONS_SQL, [session_count])
        environment.connection.execute("VACUUM ANALYZE")
        self._rng = random.Random(RANDOM_SEED)
        # No suite signs in on more than DEFAULT_SESSION_COUNT devices, so a larger sample would only use memory.
        sample_size = min(session_count, DEFAULT_SESSION_COUNT)
        self._unused_device_numbers = self._rng.sample(range(session_count), sample_size)

    def generate_sign_ins(self, sign_in_count: int) -> Workload:
        """Return sign-ins that cover every outcome. No device is used twice, except by an exact duplicate."""
        sign_ins: list[SignInEvent] = []
        outcome_counts: Counter[Outcome] = Counter()
        for _ in range(sign_in_count):
            random_value = self._rng.random()
            if random_value < DUPLICATE_FRACTION and sign_ins:
                sign_in = sign_ins[-1]
                # An uncorrelated sign-in stores no idempotency key.
                outcome = Outcome.SKIPPED_DUPLICATE if sign_in["AnonymousId"] else Outcome.SKIPPED_NO_CORRELATION
            elif random_value < DUPLICATE_FRACTION + UNCORRELATED_FRACTION:
                outcome = Outcome.SKIPPED_NO_CORRELATION
                sign_in = build_sign_in_event(None, generate_uuid())
            else:
                device_number = self._unused_device_numbers.pop()
                outcome = _get_expected_outcome(device_number)
                sign_in = _build_device_sign_in(device_number)
            sign_ins.append(sign_in)
            outcome_counts[outcome] += 1
        return Workload(sign_ins=sign_ins, expected_outcome_counts=outcome_counts)


def compute_anonymous_id(device_number: int) -> str:
    id_hash = device_number * ID_HASH_MULTIPLIER % ID_HASH_MODULUS
    return f"{id_hash:08x}-0000-4000-8000-{device_number:012x}"


def get_expected_owner(device_number: int) -> str | None:
    """Return the user id that the device is linked to before any sign-in."""
    is_linked = device_number % GROUP_COUNT in LINKED_GROUPS
    return compute_anonymous_id(device_number) if is_linked else None


def insert_guest_sessions(environment: BenchmarkEnvironment, session_count: int) -> list[str]:
    """Insert guest sessions on new, unnumbered devices, and return their anonymous ids."""
    cursor = environment.connection.execute(_INSERT_GUEST_SESSIONS_SQL, [session_count])
    return [anonymous_id for (anonymous_id,) in cursor]


def produce_sign_ins(environment: BenchmarkEnvironment, workload: Workload) -> None:
    # A limit of 0 makes the producer's queue unbounded.
    producer = external_client.create_producer(environment.bootstrap_servers, queue_buffering_max_messages=0)
    for sign_in in workload.sign_ins:
        producer.produce(environment.sign_in_topic, value=json.dumps(sign_in), key=str(sign_in["UserId"]))
    producer.flush()


def _build_device_sign_in(device_number: int) -> SignInEvent:
    group = device_number % GROUP_COUNT
    anonymous_id = compute_anonymous_id(device_number)
    if group in SAME_USER_GROUPS:
        return build_sign_in_event(anonymous_id, user_id=anonymous_id)
    if group == STALE_SIGN_IN_GROUP:
        return build_sign_in_event(anonymous_id, generate_uuid(), signed_in_at=datetime.now(UTC) - timedelta(days=1))
    return build_sign_in_event(anonymous_id, generate_uuid())


def _get_expected_outcome(device_number: int) -> Outcome:
    group = device_number % GROUP_COUNT
    if group == ENDED_GROUP:
        return Outcome.SKIPPED_NO_ACTIVE_SESSION
    if group in GUEST_GROUPS:
        return Outcome.LINKED
    if group in SAME_USER_GROUPS:
        return Outcome.SKIPPED_ALREADY_LINKED
    if group == STALE_SIGN_IN_GROUP:
        return Outcome.SKIPPED_STALE
    return Outcome.USER_SWITCHED
