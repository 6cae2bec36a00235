"""A real Prometheus that evaluates the project's alert rules."""

import re

import yaml

from scripts.stack.child import reserve_free_port, wait_until
from scripts.stack.process import ServiceProcess
from tests.support.constants import REPOSITORY_ROOT

ALERTS_YAML = (REPOSITORY_ROOT / "compose/alerts.yaml").read_text()


class Prometheus(ServiceProcess):
    """Scrapes every second, and evaluates the alert rules with their minutes converted to seconds."""

    def __init__(self, work_directory, ports_by_process_name):
        # A 5 s range would contain too few samples, so it is doubled.
        rules_yaml = re.sub(r"(\d)m\b", r"\1s", ALERTS_YAML.replace("[5m]", "[10m]"))
        (work_directory / "alerts.yaml").write_text(rules_yaml)
        scrape_configs = [
            {
                "job_name": f"user-activity-{name}",
                "static_configs": [{"targets": [f"127.0.0.1:{port}"]}],
            }
            for name, port in ports_by_process_name.items()
        ]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "scrape_configs": scrape_configs,
            "rule_files": ["alerts.yaml"],
        }
        config_path = work_directory / "prometheus.yaml"
        config_path.write_text(yaml.safe_dump(config))
        port = reserve_free_port()
        command = [
            "prometheus",
            f"--config.file={config_path}",
            f"--web.listen-address=127.0.0.1:{port}",
            f"--storage.tsdb.path={work_directory / 'data'}",
        ]
        super().__init__("prometheus", work_directory, {"UA_PORT": str(port)}, command, readiness_path="/-/ready")

    def query_series(self, expression):
        return self.send_request("GET", "/api/v1/query", params={"query": expression}).json()["data"]["result"]

    def has_data(self, expression):
        series = self.query_series(expression)
        if not series:
            return False
        _timestamp, value = series[0]["value"]
        return value != "NaN"

    def assert_alert_fires(self, alert_name, generate_load=None):
        """Wait until the alert fires. `generate_load` is called before each check."""

        def is_firing():
            if generate_load:
                generate_load()
            return self.query_series(f'ALERTS{{alertname="{alert_name}",alertstate="firing"}}')

        wait_until(f"{alert_name} to fire", is_firing)

    def assert_alerts_resolve(self, name_pattern=".+"):
        """Wait until no alert whose name matches `name_pattern` is pending or firing."""
        expression = f'ALERTS{{alertname=~"{name_pattern}"}}'
        wait_until(f"{expression} to be empty", lambda: not self.query_series(expression))
