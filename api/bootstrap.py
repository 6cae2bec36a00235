"""Process set-up that must precede the import of a web application."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from gevent import monkey


@contextmanager
def prepare_gevent_process() -> Iterator[None]:
    """psycopg detects gevent, and prometheus-client its multiprocess mode, only when they are first imported."""
    monkey.patch_all()
    master_pid = os.getpid()
    metrics_directory = tempfile.mkdtemp(prefix="user-activity-metrics-")
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_directory
    try:
        yield
    finally:
        if os.getpid() == master_pid:  # Forked workers also exit through this block.
            shutil.rmtree(metrics_directory)
