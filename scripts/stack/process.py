"""A child process that serves HTTP: by default, one of the `user-activity` processes."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import requests
from prometheus_client.parser import text_string_to_metric_families

from scripts.stack.child import ChildProcess, reserve_free_port

# -P keeps the working directory off `sys.path`, where a directory named `scripts` or `api` would shadow the package.
PYTHON_COMMAND = (sys.executable, "-P")
HTTP_TIMEOUT_SECONDS = 10


def create_http_session() -> requests.Session:
    """Return a session for loopback, which ignores the environment's proxy settings."""
    session = requests.Session()
    session.trust_env = False
    return session


def build_environment(settings: Mapping[str, str]) -> dict[str, str]:
    """Return this process's environment with `settings` as the only `UA_*` and `OTEL_*` variables.

    The inherited ones are removed because they can refer to a production database.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("UA_", "OTEL_"))}
    return {**inherited, **settings}


class ServiceProcess(ChildProcess):
    def __init__(
        self,
        name: str,
        work_directory: Path,
        settings: Mapping[str, str],
        command: Sequence[str] = (),
        readiness_path: str = "/readyz",
    ) -> None:
        """`command` defaults to `user-activity <name>`. It must listen on `UA_PORT`, by default a free port."""
        self.port = int(settings.get("UA_PORT") or reserve_free_port())
        self.url = f"http://127.0.0.1:{self.port}"
        self._readiness_path = readiness_path
        super().__init__(
            name,
            command or [*PYTHON_COMMAND, "-m", "scripts", name],
            log_path=work_directory / f"{name}-{self.port}.log",
            env=build_environment({"UA_PORT": str(self.port), "TMPDIR": str(work_directory), **settings}),
        )

    def send_request(self, method: str, path: str, **options: Any) -> requests.Response:
        """Send one HTTP request on a new connection. `options` are those of `requests.request`."""
        with create_http_session() as session:
            return session.request(method, self.url + path, timeout=HTTP_TIMEOUT_SECONDS, **options)

    def is_ready(self) -> bool:
        try:
            return self.send_request("GET", self._readiness_path).ok
        except requests.RequestException:
            return False

    def get_metric(self, name: str, **labels: str) -> float:
        """Return the sum of the samples that have `labels`. Raises `KeyError` if no sample is named `name`."""
        metrics = text_string_to_metric_families(self.send_request("GET", "/metrics").text)
        samples = [sample for metric in metrics for sample in metric.samples if sample.name == name]
        if not samples:
            raise KeyError(name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def get_log_entries(self, *events: str, **fields: object) -> list[dict[str, Any]]:
        """Return the JSON log entries that have all of `fields` and, if `events` are given, one of those events."""
        *complete_lines, _partial_line = self.log_path.read_text().split("\n")
        entries = [json.loads(line) for line in complete_lines]
        if events:
            entries = [entry for entry in entries if entry["event"] in events]
        return [entry for entry in entries if fields.items() <= entry.items()]
