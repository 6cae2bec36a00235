"""The `tracker` command."""

import click

from api.bootstrap import prepare_gevent_process


@click.command("tracker")
def command() -> None:
    with prepare_gevent_process():
        from api.server import run_server
        from api.settings import TrackerSettings
        from api.tracker.app import create_app
        from runtime.settings import load_settings

        settings = load_settings(TrackerSettings)
        extra_ports = [settings.metrics_port] if settings.metrics_port else []
        run_server("tracker", settings, lambda: create_app(settings), extra_ports)
