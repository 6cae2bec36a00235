import re
import subprocess
import sys

import pytest

from scripts.stack.process import build_environment
from tests.support.constants import REPOSITORY_ROOT

CHAOS_TIMEOUT_SECONDS = 500
FAILOVER_EFFECTS_HEADING = "Effects of the failovers"
COUNT_LINE_PATTERN = re.compile(r"^ +(?P<count>\d+)  (?P<description>.+)$", re.MULTILINE)

pytestmark = pytest.mark.timeout(CHAOS_TIMEOUT_SECONDS + 100)


def run_chaos_command(*arguments):
    completed_process = subprocess.run(
        [sys.executable, "-m", "tests.chaos", *arguments],
        cwd=REPOSITORY_ROOT,
        env=build_environment({}),
        capture_output=True,
        text=True,
        timeout=CHAOS_TIMEOUT_SECONDS,
    )
    # pytest shows this output, which lists the injected faults, if the test fails.
    print(completed_process.stdout, completed_process.stderr)
    return completed_process


def parse_counts(text):
    return {match["description"]: int(match["count"]) for match in COUNT_LINE_PATTERN.finditer(text)}


def parse_violation_counts(report):
    return parse_counts(report.partition(FAILOVER_EFFECTS_HEADING)[0])


def parse_failover_effect_counts(report):
    return parse_counts(report.partition(FAILOVER_EFFECTS_HEADING)[2])


def test_audit_finds_no_violations_after_short_chaos_run():
    completed_process = run_chaos_command("--seed", "1", "--minutes", "0.5")

    assert set(parse_violation_counts(completed_process.stdout).values()) == {0}
    assert completed_process.returncode == 0


def test_audit_reports_lost_sign_ins_when_offsets_are_committed_before_transaction():
    completed_process = run_chaos_command("--seed", "2", "--minutes", "0.15", "--sabotage")

    assert parse_violation_counts(completed_process.stdout)["sign-ins lost"] > 0
    assert completed_process.returncode == 1


def test_audit_finds_no_violations_after_failover_and_faults_on_three_brokers():
    # The first three faults are a failover, a suspended broker and a killed broker.
    completed_process = run_chaos_command("--cluster", "--minutes", "0.3", "--min-faults", "3")

    assert set(parse_violation_counts(completed_process.stdout).values()) == {0}
    effect_counts = parse_failover_effect_counts(completed_process.stdout)
    assert effect_counts["sign-ins applied again after a lost commit"] > 0
    assert effect_counts["seeded sessions lost during a lag"] > 0
    assert effect_counts["erasures lost during a lag"] > 0
    assert completed_process.returncode == 0


def test_audit_reports_lost_sign_ins_and_wrong_owners_after_failover_when_rewind_is_disabled():
    completed_process = run_chaos_command("--cluster", "--minutes", "0.15", "--sabotage")

    violation_counts = parse_violation_counts(completed_process.stdout)
    assert violation_counts["sign-ins lost"] > 0
    assert violation_counts["devices with a wrong IsOwner"] > 0
    assert completed_process.returncode == 1
