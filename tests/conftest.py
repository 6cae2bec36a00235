"""Configuration for every test. The servers and their fixtures are in `tests/support/fixtures.py`."""

from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

UNIT_TEST_DIRECTORY = Path(__file__).resolve().parent / "unit"

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Load the plugin that starts the servers, unless only unit tests are selected."""
    selected_paths = [
        (config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args
    ]
    if not all(path.is_relative_to(UNIT_TEST_DIRECTORY) for path in selected_paths):
        config.pluginmanager.import_plugin("tests.support.fixtures")
