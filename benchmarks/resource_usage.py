"""Memory and CPU usage of child processes. Peak memory is read from Linux's /proc."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from scripts.stack.child import ChildProcess

IDLE_DELAY_SECONDS = 5
IDLE_MEASUREMENT_SECONDS = 10
IDLE_CPU_METRIC = "idle CPU %"

# Writing this value to /proc/PID/clear_refs resets VmHWM, the peak resident set size. See proc_pid_clear_refs(5).
_RESET_PEAK_RSS_COMMAND = "5"
_MEGABYTES_PER_KIBIBYTE = 1024 / 1e6


@dataclass(frozen=True, kw_only=True)
class ThroughputMeasurement:
    items_per_second: float
    peak_rss_megabytes: float


@dataclass
class PeakRss:
    megabytes: float = 0


@contextmanager
def measure_peak_rss(child: ChildProcess) -> Iterator[PeakRss]:
    """Yield a `PeakRss` that is set, when the block exits, to the peak resident set size of `child` in the block."""
    proc_directory = Path(f"/proc/{child.process.pid}")
    (proc_directory / "clear_refs").write_text(_RESET_PEAK_RSS_COMMAND)
    peak_rss = PeakRss()
    yield peak_rss
    _, _, text_after_label = (proc_directory / "status").read_text().partition("VmHWM:")
    peak_kibibytes = int(text_after_label.split()[0])
    peak_rss.megabytes = peak_kibibytes * _MEGABYTES_PER_KIBIBYTE


def measure_idle_cpu_percent(children: Sequence[ChildProcess]) -> dict[str, float]:
    """Return the CPU usage of each child's process tree, as a percentage of one core, by the child's name."""
    time.sleep(IDLE_DELAY_SECONDS)
    initial_cpu_seconds = {child.name: _get_cpu_seconds(child) for child in children}
    time.sleep(IDLE_MEASUREMENT_SECONDS)
    return {
        child.name: 100 * (_get_cpu_seconds(child) - initial_cpu_seconds[child.name]) / IDLE_MEASUREMENT_SECONDS
        for child in children
    }


def _get_cpu_seconds(child: ChildProcess) -> float:
    cpu_times_by_process = child.inspect_process_tree("cpu_times")
    return float(sum(cpu_times.user + cpu_times.system for cpu_times in cpu_times_by_process.values()))
