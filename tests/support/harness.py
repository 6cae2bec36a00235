"""Runs the application's processes and commands against one test's database and topics."""

import json
import subprocess
from contextlib import ExitStack

from scripts.stack.child import wait_until
from scripts.stack.process import PYTHON_COMMAND, ServiceProcess, build_environment
from scripts.stack.stack import build_issuer_settings
from scripts.topics import ALL_TOPICS
from tests.support.constants import LINK_PATH_TEMPLATE

LOG_TAIL_LENGTH = 4000

# Log events that have a MessageId but are not the outcome of the message.
_NON_OUTCOME_EVENTS = frozenset({"consumed", "contract-warning", "session-locked", "unexpected-error"})


def run_cli(*arguments, timeout_seconds=120, **settings):
    """Run `user-activity` with no `UA_*` variables except `settings`, and return the completed process."""
    command = [*PYTHON_COMMAND, "-m", "scripts", *map(str, arguments)]
    environment = build_environment(settings)
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout_seconds)


def wait_for_outcomes(consumer, event, count=1):
    """Wait until `consumer` has logged at least `count` outcomes for the sign-in `event`, and return all of them."""
    message_id = event["MessageId"]

    def get_outcomes():
        entries = consumer.get_log_entries(MessageId=message_id)
        outcomes = [entry["event"] for entry in entries if entry["event"] not in _NON_OUTCOME_EVENTS]
        return outcomes if len(outcomes) >= count else None

    return wait_until(f"{count} outcomes of message {message_id}", get_outcomes)


def wait_for_log_entries(process, event, count=1, timeout_seconds=60, **fields):
    """Wait until `process` has logged at least `count` entries with `event` and `fields`, and return all of them."""

    def get_entries():
        # A substring search is much cheaper than parsing a large log on every poll.
        if process.log_path.read_bytes().count(f'"{event}"'.encode()) < count:
            return None
        entries = process.get_log_entries(event, **fields)
        return entries if len(entries) >= count else None

    return wait_until(f"{count} log entries of {event}", get_entries, timeout_seconds)


def get_assigned_partition_counts(consumer):
    """Return the number of partitions that each rebalance assigned to `consumer`."""
    return [len(entry["partitions"]) for entry in consumer.get_log_entries("assigned")]


class ServiceHarness:
    """Starts processes with `settings`, and kills them when it is closed."""

    def __init__(self, db, kafka_client, issuer, work_directory):
        self.db = db
        self.kafka_client = kafka_client
        self.issuer = issuer
        self.work_directory = work_directory
        self.settings = {
            "UA_KAFKA_BOOTSTRAP_SERVERS": kafka_client.bootstrap_servers,
            "UA_KAFKA_PREFIX": kafka_client.prefix,
            "UA_WORKERS": "1",  # Each gunicorn worker adds start-up time. A test that needs more overrides this.
            **build_issuer_settings(issuer.url),
        }
        self._exit_stack = ExitStack()
        self._processes = []

    def close(self):
        self._exit_stack.close()
        self.print_process_logs()

    def print_process_logs(self):
        """Print the end of each log. pytest shows it if the test failed."""
        for process in self._processes:
            print(f"--- {process.name}\n{process.log_path.read_text()[-LOG_TAIL_LENGTH:]}")

    def get_role_settings(self, role):
        """Return the settings of a process that has only the database privileges of `sql/grants/<role>.sql`."""
        return {"UA_DATABASE_URL": self.db.get_role_url(role)} | self.settings

    def start_process(self, name, **settings):
        """Start `user-activity <name>`, and return without waiting for readiness."""
        process = ServiceProcess(name, self.work_directory, self.get_role_settings(name) | settings)
        self._exit_stack.enter_context(process)
        self._processes.append(process)
        return process

    def start_process_and_wait(self, name, **settings):
        return self.start_process(name, **settings).wait_until_ready()

    def start_consumer_and_relay(self, **settings):
        """Create every topic, and return a consumer and a relay that are ready."""
        self.kafka_client.create_topics(*ALL_TOPICS)
        consumer = self.start_process("consumer", **settings)
        relay = self.start_process("relay", **settings)
        return consumer.wait_until_ready(), relay.wait_until_ready()

    def run_command(self, *arguments, **settings):
        """Run `user-activity` with the operator role, and return the completed process."""
        return run_cli(*arguments, **self.get_role_settings("operator") | settings)

    def run_json_command(self, *arguments, expected_exit_code=0, **settings):
        """Run `user-activity` with `--json`, and return its parsed output."""
        completed_process = self.run_command(*arguments, "--json", **settings)
        assert completed_process.returncode == expected_exit_code, completed_process.stderr
        return json.loads(completed_process.stdout)

    def get_link(self, api, anonymous_id, token=None, headers=(), **query_parameters):
        """Return the link endpoint's response. The default `token` is a valid one of the favorites service."""
        request_headers = {"Authorization": f"Bearer {token or self.issuer.issue_token()}", **dict(headers)}
        path = LINK_PATH_TEMPLATE.format(anonymous_id)
        return api.send_request("GET", path, headers=request_headers, params=query_parameters)

    def wait_until_outbox_empty(self):
        wait_until("the outbox to be empty", lambda: not self.db.fetch_value("SELECT EXISTS (SELECT FROM outbox)"))

    def wait_and_read_topic(self, topic):
        """Wait until the outbox is empty, and return every record of `topic`."""
        self.wait_until_outbox_empty()
        return self.kafka_client.read_topic(topic)
