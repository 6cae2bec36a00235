"""Sends generated requests to each web app, and validates the responses against its OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.constants import ANNA

SCHEMATHESIS_PATH = Path(sys.executable).with_name("schemathesis")
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]
OUTPUT_TAIL_LENGTH = 5000


@pytest.mark.parametrize(("name", "has_token"), [("api", True), ("tracker", True), ("tracker", False)])
def test_generated_requests_get_only_documented_responses_and_no_5xx(harness, issuer, tmp_path, name, has_token):
    process = harness.start_process_and_wait(name)
    command = [
        SCHEMATHESIS_PATH,
        "run",
        f"{process.url}/openapi.json",
        f"--url={process.url}",
        "--seed=1",
        "--max-examples=25",
        "--phases=coverage,fuzzing",
        f"--checks={','.join(CHECKS)}",
    ]
    if has_token:
        command.append(f"--header=Authorization: Bearer {issuer.issue_token(sub=ANNA)}")

    completed_process = subprocess.run(command, cwd=tmp_path, env={"NO_COLOR": "1"}, capture_output=True, text=True)

    assert completed_process.returncode == 0, completed_process.stdout[-OUTPUT_TAIL_LENGTH:] + completed_process.stderr
    # The run must include both valid and invalid requests.
    assert process.get_log_entries("session-link resolved", "session-started", "linked")
    assert process.get_log_entries("refused", status=400)
    assert process.get_log_entries(level="error") == []
