"""The local stack, its child processes, and the wheel."""

import re
import secrets
import signal
import socket
import subprocess
import sys
import zipfile
from http import HTTPStatus

import psutil
import psycopg
import pytest
from uv import find_uv_bin

from runtime.errors import CommandError
from scripts.stack.child import ChildProcess, reserve_free_port, wait_until
from scripts.stack.identity import generate_uuid
from scripts.stack.kafka import KafkaBroker
from scripts.stack.process import PYTHON_COMMAND, ServiceProcess, build_environment
from scripts.stack.programs import resolve_classpath
from tests.support.constants import LINK_PATH_TEMPLATE, REPOSITORY_ROOT

STACK_START_TIMEOUT_SECONDS = 180
PACKAGE_NAMES = {"api", "closer", "consumer", "relay", "runtime", "scripts", "sessions", "sql"}


def run_command(*command, cwd):
    """Assert that `command` succeeds, and return its standard output."""
    completed_process = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert completed_process.returncode == 0, completed_process.stdout + completed_process.stderr
    return completed_process.stdout


def run_uv(*arguments, cwd):
    return run_command(find_uv_bin(), "--system-certs", *arguments, cwd=cwd)


def test_stack_command_writes_usable_settings_and_cleans_up_on_sigint(world_readable_directory, tmp_path):
    env_file_path = tmp_path / "stack.env"
    world_readable_directory.chmod(0o711)  # PostgreSQL can run as `nobody`, in a subdirectory.
    command = [*PYTHON_COMMAND, "-m", "scripts", "stack", "--env-file", env_file_path]
    environment = build_environment({"TMPDIR": str(world_readable_directory)})

    with ChildProcess("stack", command, tmp_path / "stack.log", env=environment) as stack:
        wait_until(
            "the env file", lambda: stack.assert_running() and env_file_path.exists(), STACK_START_TIMEOUT_SECONDS
        )
        settings = dict(line.split("=", 1) for line in env_file_path.read_text().splitlines())
        with psycopg.connect(settings["UA_DATABASE_URL"]) as connection:
            assert connection.execute("SHOW fsync").fetchone() == ("on",)
        with ServiceProcess("api", tmp_path, settings) as api:
            api.wait_until_ready()
            headers = {"Authorization": f"Bearer {settings['TOKEN']}"}
            response = api.send_request("GET", LINK_PATH_TEMPLATE.format(generate_uuid()), headers=headers)
            assert response.status_code == HTTPStatus.OK
        names_by_process = stack.inspect_process_tree("name")
        assert "java" in names_by_process.values()
        assert "postgres" in names_by_process.values()

        assert stack.stop(signal.SIGINT) == 0

    assert [process for process in names_by_process if process.is_running()] == []
    assert list(world_readable_directory.iterdir()) == []
    assert not env_file_path.exists()


def test_process_tree_skips_exited_process(tmp_path, monkeypatch):
    with subprocess.Popen(["sleep", "60"]) as popen:
        exited_process = psutil.Process(popen.pid)
        popen.kill()
    monkeypatch.setattr(psutil.Process, "children", lambda *_, **__: [exited_process])

    with ChildProcess("sleep", ["sleep", "60"], tmp_path / "sleep.log") as child:
        assert [process.pid for process in child.inspect_process_tree("name")] == [child.process.pid]


def test_reserve_free_port_skips_reserved_port_that_no_server_has_bound(monkeypatch):
    reserved_port = reserve_free_port()
    forced_candidates = [reserved_port]
    choose_randomly = secrets.choice

    def choose_reserved_port_first(ports):
        return forced_candidates.pop() if forced_candidates else choose_randomly(ports)

    monkeypatch.setattr(secrets, "choice", choose_reserved_port_first)

    assert reserve_free_port() != reserved_port
    assert forced_candidates == []


def test_broker_error_contains_cause_when_port_is_in_use(world_readable_directory):
    broker = KafkaBroker(world_readable_directory / "kafka")
    host, port = broker.bootstrap_servers.split(":")

    with socket.create_server((host, int(port))), broker, pytest.raises(CommandError, match="Address already in use"):
        broker.wait_until_ready()


@pytest.fixture
def install_fake_maven(tmp_path, monkeypatch):
    """Return a function that installs an `mvn` with the given exit code, and returns a POM that is not cached."""
    monkeypatch.setattr("scripts.stack.programs._get_cache_directory", lambda: tmp_path / "cache")
    monkeypatch.setattr("scripts.stack.programs._find_system_java", lambda: tmp_path / "java")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    def install_with_exit_code(exit_code):
        maven_path = tmp_path / "mvn"
        maven_path.write_text(f"#!/bin/sh\necho 'Maven output'\nexit {exit_code}\n")
        maven_path.chmod(0o755)
        pom_path = tmp_path / "example.xml"
        pom_path.write_text("<project/>")
        return pom_path

    return install_with_exit_code


def test_download_prints_only_progress_line_when_maven_succeeds(install_fake_maven, capfd):
    resolve_classpath(install_fake_maven(exit_code=0))

    output = capfd.readouterr()
    assert output.out == ""
    assert output.err.startswith("Downloading example")
    assert output.err.count("\n") == 1


def test_download_prints_maven_output_when_maven_fails(install_fake_maven, capfd):
    with pytest.raises(CommandError, match="Maven could not download example"):
        resolve_classpath(install_fake_maven(exit_code=1))

    assert "Maven output" in capfd.readouterr().err


@pytest.mark.timeout(600)
def test_wheel_contains_only_product_packages_and_runs_demo_in_new_environment(tmp_path):
    run_uv("build", "--python", sys.executable, "--out-dir", "dist", REPOSITORY_ROOT, cwd=tmp_path)
    (wheel_path,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        top_level_names = {name.partition("/")[0] for name in wheel.namelist() if ".dist-info/" not in name}
    assert top_level_names == PACKAGE_NAMES  # In particular, neither `benchmarks` nor `tests`.

    run_uv("venv", "--python", sys.executable, "venv", cwd=tmp_path)
    options = [
        "--python",
        "venv/bin/python",
        "--compile-bytecode",
        "--constraints",
        REPOSITORY_ROOT / "constraints.txt",
    ]
    run_uv("pip", "install", *options, wheel_path, cwd=tmp_path)
    with ChildProcess(
        "demo", [tmp_path / "venv/bin/user-activity", "demo", "--keep"], tmp_path / "demo.log", cwd=tmp_path
    ) as demo:
        wait_until(
            "the example script",
            lambda: demo.assert_running() and "$TOKEN" in demo.log_path.read_text(),
            STACK_START_TIMEOUT_SECONDS,
        )
        scenario_output, example_script = demo.log_path.read_text().split("try:\n")
        assert "All steps passed." in scenario_output
        user_id = re.search(r"USER_ID=(\S+)", example_script)[1]
        output = run_command("sh", "-ec", example_script, cwd=tmp_path)
        assert "access_token" in output
        lookup_script = "\n".join(line for line in example_script.splitlines() if "event send" not in line)
        wait_until("the link", lambda: f'"UserId":"{user_id}"' in run_command("sh", "-ec", lookup_script, cwd=tmp_path))
        assert demo.stop(signal.SIGINT) == 0
