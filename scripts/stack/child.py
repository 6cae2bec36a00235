"""Child processes that are stopped when their parent exits."""

import ctypes
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from runtime.errors import CommandError

# Below the ephemeral range, from which the kernel assigns the source ports of outgoing connections.
PORT_RANGE = range(10_000, 32_000)
POLL_INTERVAL_SECONDS = 0.05
# Longer than the shutdown timeout of the project's own processes.
STOP_TIMEOUT_SECONDS = 35
LOG_TAIL_LENGTH = 1500

_MAX_ERROR_LINE_COUNT = 5
_ERROR_LINE_PATTERN = re.compile(r".*(?:ERROR|Caused by).*\n")
_PR_SET_PDEATHSIG = 1  # The prctl(2) option that sends a signal to a process when its parent exits.


def reserve_free_port() -> int:
    """Return a free TCP port on loopback that no other caller, in any process, receives until this process exits.

    A server takes seconds to bind its port, and releases it during a restart. The reservation is therefore the UDP
    port with the same number, which this process keeps bound.
    """
    while True:
        port = secrets.choice(PORT_RANGE)
        address = ("127.0.0.1", port)
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as reservation_socket:
            socket.create_server(address).close()
            reservation_socket.bind(address)
            reservation_socket.detach()  # The file descriptor stays open.
            return port


def wait_until[T](description: str, condition: Callable[[], T | None], timeout_seconds: float = 60) -> T:
    """Poll `condition` and return its first truthy result. Raises `CommandError` after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise CommandError(f"timed out after {timeout_seconds} s waiting for {description}")
        time.sleep(POLL_INTERVAL_SECONDS)
    return result


class ChildProcess:
    """A process that starts on entering a `with` block and stops on leaving it. Its output goes to `log_path`."""

    stop_signal = signal.SIGTERM  # The default of `stop()`.
    abort_signal = signal.SIGKILL  # Sent at the end of the `with` block, and when the parent process exits.

    def __init__(self, name: str, command: Sequence[str | Path], log_path: Path, **popen_options: Any) -> None:
        self.name = name
        self.log_path = log_path
        self._command = command
        self._popen_options = popen_options

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop(self.abort_signal)

    def start(self) -> Self:
        """Start or restart the process, without waiting until it is ready."""
        set_parent_death_signal = None
        if sys.platform == "linux":
            set_parent_death_signal = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, self.abort_signal)
        with self.log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,  # Ctrl-C reaches only the parent, which stops its children in order.
                preexec_fn=set_parent_death_signal,
                **self._popen_options,
            )
        return self

    def is_ready(self) -> bool:
        raise NotImplementedError

    def assert_running(self) -> Self:
        """Raise `CommandError` with an excerpt of the log if the process has exited."""
        exit_code = self.process.poll()
        if exit_code is None:
            return self
        log_text = self.log_path.read_text(errors="replace")
        # Kafka logs the cause first and then its whole shutdown sequence, so the tail alone does not contain it.
        error_lines = "".join(_ERROR_LINE_PATTERN.findall(log_text)[:_MAX_ERROR_LINE_COUNT])
        raise CommandError(f"{self.name} exited with code {exit_code}: {error_lines}{log_text[-LOG_TAIL_LENGTH:]}")

    def wait_until_ready(self, timeout_seconds: float = 90) -> Self:
        """Raise `CommandError` if the process exits, or is not ready within `timeout_seconds`."""
        wait_until(f"{self.name} to be ready", lambda: self.assert_running().is_ready(), timeout_seconds)
        return self

    def inspect_process_tree(self, attribute_name: str) -> dict[Any, Any]:
        """Map the `psutil.Process` of this process and of each descendant to one attribute, such as `memory_info`.

        A process that exits during the call is omitted.
        """
        import psutil  # Only the tests and the benchmarks install it.

        root_process = psutil.Process(self.process.pid)
        values_by_process = {}
        for process in (root_process, *root_process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                values_by_process[process] = getattr(process, attribute_name)()
        return values_by_process

    def get_rss_megabytes(self) -> float:
        """Return the total resident set size of the process tree."""
        rss_bytes: int = sum(memory.rss for memory in self.inspect_process_tree("memory_info").values())
        return rss_bytes / 1e6

    def send_signal(self, signal_number: int) -> None:
        """Send a signal to the whole process group, unless the process has exited."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal_number)

    def stop(self, signal_number: int | None = None) -> int:
        """Send `signal_number` or `stop_signal`, then SIGKILL after `STOP_TIMEOUT_SECONDS`. Return the exit code."""
        if signal_number == signal.SIGKILL:
            self.send_signal(signal.SIGKILL)  # A killed process cannot stop its own children.
        else:
            self.process.send_signal(signal_number or self.stop_signal)
            self.send_signal(signal.SIGCONT)  # A suspended process handles the signal only after it is resumed.
        try:
            return self.process.wait(STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return self.stop(signal.SIGKILL)
