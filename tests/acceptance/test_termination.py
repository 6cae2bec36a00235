"""The exit status of a command after a signal."""

import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest

from consumer.settings import SIGN_IN_TOPIC
from runtime.shutdown import TERMINATION_SIGNALS
from scripts.stack.child import wait_until
from scripts.stack.process import PYTHON_COMMAND, ServiceProcess, build_environment
from tests.support.harness import wait_for_log_entries

PROCESS_NAMES = ("consumer", "relay", "api", "tracker", "closer")
SHUTDOWN_TIMEOUT_SECONDS = 30
PIPE_WRITE_SIZES = (4096, 1)
SLOW_FORK_PROGRAM = """
import functools, os, time
os.register_at_fork(after_in_child=functools.partial(time.sleep, 1))
import scripts.__main__
"""
# The kernel can deliver a signal to any thread. With this program it never selects the main thread.
MASKED_MAIN_THREAD_PROGRAM = """
import signal, threading
threading.Thread(target=threading.Event().wait, daemon=True).start()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
import scripts.__main__
"""


def fill_pipe(file_descriptor):
    for size in PIPE_WRITE_SIZES:
        with suppress(BlockingIOError):
            while True:
                os.write(file_descriptor, b"\n" * size)


def send_request_without_waiting(process):
    """Return whether the port is open. A web application logs the 404 of this request."""
    try:
        with socket.create_connection(("127.0.0.1", process.port)) as connection:
            connection.sendall(b"GET /missing HTTP/1.1\r\nHost: localhost\r\n\r\n")
    except ConnectionRefusedError:
        return False
    return True


def test_processes_exit_with_status_0_after_sigterm_when_standard_output_is_blocked(harness, kafka_client, tmp_path):
    kafka_client.create_topics(SIGN_IN_TOPIC)
    with ExitStack() as exit_stack:

        def start_with_unread_pipe(name, *, is_full, command=()):
            process = ServiceProcess(name, tmp_path, harness.get_role_settings(name), command)
            os.mkfifo(process.log_path)
            pipe_descriptor = os.open(process.log_path, os.O_RDWR | os.O_NONBLOCK)
            exit_stack.callback(os.close, pipe_descriptor)
            if is_full:
                fill_pipe(pipe_descriptor)
            return exit_stack.enter_context(process), pipe_descriptor

        # The processes wait for their shutdown timeouts concurrently.
        processes_by_case = {}
        processes_by_case["closer", "signal on other thread"], _ = start_with_unread_pipe(
            "closer", is_full=True, command=[*PYTHON_COMMAND, "-c", MASKED_MAIN_THREAD_PROGRAM, "closer"]
        )
        for name in PROCESS_NAMES:
            processes_by_case[name, "blocked at start"], _ = start_with_unread_pipe(name, is_full=True)
            process, pipe_descriptor = start_with_unread_pipe(name, is_full=False)
            wait_until(f"{name} to be ready", process.is_ready)
            fill_pipe(pipe_descriptor)
            processes_by_case[name, "blocked when ready"] = process
        for process in processes_by_case.values():
            wait_until(f"{process.name} to listen", lambda process=process: send_request_without_waiting(process))

        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        for process in processes_by_case.values():
            process.process.terminate()
        for process in processes_by_case.values():
            with suppress(subprocess.TimeoutExpired):
                process.process.wait(max(0, deadline - time.monotonic()))

        exit_codes = {case: process.process.poll() for case, process in processes_by_case.items()}
        assert exit_codes == dict.fromkeys(processes_by_case, 0)
        # A worker that outlived its master would still hold the port.
        assert [case for case, process in processes_by_case.items() if send_request_without_waiting(process)] == []


@pytest.mark.parametrize(("signal_number", "expected_exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_one_shot_command_exits_with_128_plus_signal_number_when_interrupted(db, signal_number, expected_exit_code):
    command = [*PYTHON_COMMAND, "-m", "scripts", "migrate"]
    with db.connect() as connection:
        connection.execute("LOCK alembic_version")
        with subprocess.Popen(command, env=build_environment({"UA_DATABASE_URL": db.url})) as process:
            db.wait_until_blocked()
            process.send_signal(signal_number)

            assert process.wait(SHUTDOWN_TIMEOUT_SECONDS) == expected_exit_code


def test_other_entry_point_exits_with_143_when_its_argument_names_long_running_command():
    # As in `python -m benchmarks consumer`.
    program = "import signal; from scripts.cli.main import main; main(lambda: signal.raise_signal(signal.SIGTERM))"

    assert subprocess.run([*PYTHON_COMMAND, "-c", program, "consumer"]).returncode == 143


@pytest.mark.parametrize("signal_number", TERMINATION_SIGNALS, ids=lambda signal_number: signal_number.name)
def test_web_worker_handles_signal_that_arrives_directly_after_fork(harness, signal_number):
    command = [*PYTHON_COMMAND, "-c", SLOW_FORK_PROGRAM, "api"]
    with ServiceProcess("api", harness.work_directory, harness.get_role_settings("api"), command) as api:
        wait_for_log_entries(api, "started")
        wait_until("the worker to be forked", lambda: len(api.inspect_process_tree("status")) > 1)

        assert api.stop(signal_number) == 0
        assert api.get_log_entries(level="error") == []  # gunicorn reports a worker that it has to kill.
