"""The demo: two users share one laptop. Every printed result is read from the database, a topic or an endpoint."""

import json
import shlex
import signal
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import psycopg
from kafka import TopicPartition
from rich.console import Console

from consumer.settings import SIGN_IN_TOPIC
from runtime.errors import CommandError
from runtime.kafka.clients import create_consumer, create_producer
from runtime.kafka.settings import KafkaSettings
from runtime.shutdown import TerminatedBySignal
from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event, generate_uuid, produce_sign_in_event
from scripts.stack.process import PYTHON_COMMAND
from scripts.stack.stack import LocalStack, start_stack, write_env_file
from sessions.events import TOPICS_BY_EVENT_TYPE

LAPTOP = generate_uuid()
ANNA = generate_uuid()
BORIS = generate_uuid()
USER_NAMES = {ANNA: "Anna", BORIS: "Boris", None: "a guest"}

TRACK_PATH = "/api/user-activity/sessions/track"
LINK_PATH = f"/api/internal/user-activity/sessions/{LAPTOP}/link"
PRODUCE_TIMEOUT_SECONDS = 30
POLL_TIMEOUT_MS = 100

_EXAMPLE_SCRIPT = """\
# Load the settings and TOKEN, which is the favorites service's. Choose a device and a user.
set -a; . {env_file}; set +a
DEVICE_ID={device_id} USER_ID={user_id}
# Start a guest session, and send a sign-in.
curl -s -X POST {tracker_url}/api/user-activity/sessions/start -H "X-Anonymous-Id: $DEVICE_ID"
{cli} event send --user $USER_ID --device $DEVICE_ID
# Get the user's own token, which the tracker accepts.
curl -s {issuer_url}/token -d sub=$USER_ID
# Request the device's owner.
curl -s {api_url}/api/internal/user-activity/sessions/$DEVICE_ID/link -H "Authorization: Bearer $TOKEN"\
"""

console = Console(highlight=False, markup=False, soft_wrap=True)


class DemoScenario:
    def __init__(self, stack: LocalStack) -> None:
        """Start the processes and the clients, which run until `stack` stops."""
        self.stack = stack
        self.consumer = stack.start_process("consumer")
        self.relay = stack.start_process("relay")
        self.api = stack.start_process("api")
        self.tracker = stack.start_process("tracker")

        kafka_settings = KafkaSettings(kafka_bootstrap_servers=stack.kafka.bootstrap_servers)
        enter_context = stack.exit_stack.enter_context
        self.connection = enter_context(psycopg.connect(stack.postgres.url, autocommit=True))
        self.event_reader = enter_context(closing(_create_event_reader(kafka_settings)))
        self.sign_in_producer = enter_context(closing(create_producer(kafka_settings)))

        for process in (self.consumer, self.relay, self.api, self.tracker):
            process.wait_until_ready()

    def run_scenario(self) -> None:
        """Raise `CommandError` at the first unexpected result."""
        print_heading("1. A guest opens a listing on a laptop, then signs in as Anna.")
        print_and_verify("tracker", str(self.track_view()), "204")
        print_and_verify("database", self.list_sessions(), ["a guest: Active"])
        anna_sign_in = build_sign_in_event(LAPTOP, ANNA)
        print_and_verify("consumer", self.send_sign_in(anna_sign_in), "linked")
        print_and_verify("database", self.list_sessions(), ["Anna: Active"])
        print_and_verify("Kafka", self.read_published_events(1), ["session-linked: Anna"])

        print_heading("2. Kafka delivers her sign-in again.")
        print_and_verify("consumer", self.send_sign_in(anna_sign_in), "skipped-duplicate")
        print_and_verify("database", self.list_sessions(), ["Anna: Active"])

        print_heading("3. An earlier sign-in by Boris arrives late. It changes no session, but the laptop is shared.")
        print_and_verify("for Anna", self.get_link(ANNA), _summarize_link(ANNA, 1, is_owner=True, is_shared=False))
        late_sign_in = build_sign_in_event(LAPTOP, BORIS, datetime.now(UTC) - timedelta(hours=1))
        print_and_verify("consumer", self.send_sign_in(late_sign_in), "skipped-stale")
        print_and_verify("database", self.list_sessions(), ["Anna: Active"])
        print_and_verify("for Anna", self.get_link(ANNA), _summarize_link(ANNA, 2, is_owner=True, is_shared=True))

        print_heading("4. The relay is stopped, and Boris signs in again.")
        print_and_verify("relay", f"exit status {self.relay.stop()}", "exit status 0")
        print_and_verify("consumer", self.send_sign_in(build_sign_in_event(LAPTOP, BORIS)), "user-switched")
        print_and_verify("database", self.list_sessions(), ["Anna: Inactive", "Boris: Active"])
        print_and_verify("outbox", f"{self.count_outbox_rows()} rows", "2 rows")

        print_heading("5. The relay restarts and publishes the events.")
        self.relay.start().wait_until_ready()
        expected_events = ["property-object-view-ended: Anna", "session-ended: Anna"]
        print_and_verify("Kafka", self.read_published_events(len(expected_events)), expected_events)
        wait_until("the outbox to be empty", lambda: self.count_outbox_rows() == 0)
        print_and_verify("outbox", f"{self.count_outbox_rows()} rows", "0 rows")

        print_heading("6. The favorites service requests the laptop's owner.")
        print_and_verify("for Boris", self.get_link(BORIS), _summarize_link(BORIS, 2, is_owner=True, is_shared=True))
        print_and_verify("for Anna", self.get_link(ANNA), _summarize_link(BORIS, 2, is_owner=False, is_shared=True))

    def build_example_script(self, env_file_path: Path) -> str:
        """Return shell commands that take a new device through a sign-in."""
        return _EXAMPLE_SCRIPT.format(
            env_file=shlex.quote(str(env_file_path)),
            device_id=generate_uuid(),
            user_id=generate_uuid(),
            cli=shlex.join([*PYTHON_COMMAND, "-m", "scripts"]),
            issuer_url=self.stack.issuer.url,
            tracker_url=self.tracker.url,
            api_url=self.api.url,
        )

    def track_view(self) -> int:
        """Report a view from the laptop, and return the tracker's status code."""
        view = {"ViewId": generate_uuid(), "PropertyObjectId": generate_uuid()}
        response = self.tracker.send_request("POST", TRACK_PATH, json=view, headers={"X-Anonymous-Id": LAPTOP})
        return response.status_code

    def send_sign_in(self, event: dict[str, object]) -> str:
        """Produce a sign-in event, and return the outcome that the consumer logs for this delivery."""

        def get_outcomes() -> list[str]:
            entries = self.consumer.get_log_entries(MessageId=event["MessageId"])
            return [entry["event"] for entry in entries if entry["event"] != "consumed"]

        previous_count = len(get_outcomes())
        produce_sign_in_event(self.sign_in_producer, SIGN_IN_TOPIC, event, PRODUCE_TIMEOUT_SECONDS)
        new_outcomes = wait_until("the outcome of the sign-in", lambda: get_outcomes()[previous_count:])
        return new_outcomes[0]

    def list_sessions(self) -> list[str]:
        rows = self.connection.execute("SELECT user_id::text, status FROM user_activity.sessions ORDER BY created_at")
        return [f"{USER_NAMES[user_id]}: {status}" for user_id, status in rows]

    def count_outbox_rows(self) -> int:
        return len(self.connection.execute("SELECT id FROM user_activity.outbox").fetchall())

    def read_published_events(self, expected_count: int) -> list[str]:
        """Wait for `expected_count` new events, and return their sorted summaries."""
        events: list[dict[str, Any]] = []

        def poll_for_expected_count() -> bool:
            for records in self.event_reader.poll(POLL_TIMEOUT_MS).values():
                events.extend(json.loads(record.value) for record in records)
            return len(events) >= expected_count

        wait_until(f"{expected_count} published events", poll_for_expected_count)
        return sorted(_summarize_event(event) for event in events)

    def get_link(self, user_id: str) -> list[str]:
        """Call the link endpoint as the favorites service, and return the main fields of the response."""
        headers = {"Authorization": f"Bearer {self.stack.issue_token()}"}
        link = self.api.send_request("GET", LINK_PATH, params={"userId": user_id}, headers=headers).json()
        return _summarize_link(
            link["UserId"], link["DistinctUserCount"], is_owner=link["IsOwner"], is_shared=link["IsShared"]
        )


def run_demo(keep: bool) -> None:
    """Run the scenario on a temporary stack. With `keep`, the stack then runs until the process is interrupted."""
    with start_stack() as stack:
        scenario = DemoScenario(stack)
        scenario.run_scenario()
        print_heading("All steps passed.")
        if not keep:
            return
        env_file_path = stack.work_directory / "stack.env"
        with write_env_file(stack, env_file_path), suppress(TerminatedBySignal):
            console.print("\nStill running; Ctrl-C stops all processes. In another terminal, try:\n")
            console.print(scenario.build_example_script(env_file_path))
            while True:
                signal.pause()


def print_heading(text: str) -> None:
    console.print(f"\n{text}", style="bold")


def print_and_verify(source: str, actual: str | list[str], expected: str | list[str]) -> None:
    """Print `actual`. Raises `CommandError` if it differs from `expected`."""
    text = actual if isinstance(actual, str) else ", ".join(actual)
    console.print(f"   {source:<10} {text}")
    if actual != expected:
        raise CommandError(f"demo verification failed for {source}: expected {expected}, actual {actual}")


def _create_event_reader(kafka_settings: KafkaSettings) -> Any:
    """Return a `KafkaConsumer` that is assigned every partition of the outgoing event topics."""
    reader = create_consumer(kafka_settings)
    topics = TOPICS_BY_EVENT_TYPE.values()
    reader.assign([TopicPartition(topic, index) for topic in topics for index in reader.partitions_for_topic(topic)])
    return reader


def _summarize_event(event: dict[str, Any]) -> str:
    short_event_type = event["EventType"].rpartition(".")[2]
    return f"{short_event_type}: {USER_NAMES[event['UserId']]}"


def _summarize_link(user_id: str | None, distinct_user_count: int, *, is_owner: bool, is_shared: bool) -> list[str]:
    return [
        f"UserId: {USER_NAMES[user_id]}",
        f"DistinctUserCount: {distinct_user_count}",
        f"IsOwner: {is_owner}",
        f"IsShared: {is_shared}",
    ]
