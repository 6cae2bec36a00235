"""Termination by a signal."""

import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGINT)
SHUTDOWN_TIMEOUT_SECONDS = 25
_SIGNAL_EXIT_CODE_BASE = 128


class TerminatedBySignal(SystemExit):
    """Exits with the status that a shell reports for the signal, so that `command && next` stops."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(_SIGNAL_EXIT_CODE_BASE + signal_number)


def call_on_termination_signal(callback: Callable[[], object]) -> None:
    """Call `callback` at least once after SIGTERM or SIGINT. The process must handle no other signal.

    Python runs a handler only on the main thread. If the kernel delivers the signal to another thread, such as a new
    one for a health check, a blocked main thread never runs it. A second thread therefore waits for the signal too.
    """
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    signal.set_wakeup_fd(write_descriptor, warn_on_full_buffer=False)
    for signal_number in TERMINATION_SIGNALS:
        signal.signal(signal_number, lambda *_: callback())

    def wait_for_signal() -> None:
        os.read(read_descriptor, 1)
        callback()

    threading.Thread(target=wait_for_signal, daemon=True).start()


def enforce_shutdown_timeout(before_exit: Callable[[], object] = lambda: None) -> None:
    """Extend the current signal handlers, so that the process exits in time even if standard output blocks."""

    def exit_immediately(*_: object) -> None:
        before_exit()
        os._exit(0)

    signal.signal(signal.SIGALRM, exit_immediately)
    for signal_number in TERMINATION_SIGNALS:
        signal.signal(signal_number, partial(_start_timer_and_delegate, signal.getsignal(signal_number)))


def _start_timer_and_delegate(handler: Any, signal_number: int, frame: FrameType | None) -> None:
    remaining_seconds = signal.alarm(0)  # A repeated signal does not extend the timeout.
    signal.alarm(remaining_seconds or SHUTDOWN_TIMEOUT_SECONDS)
    handler(signal_number, frame)
