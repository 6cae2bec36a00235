"""The `api` command."""

import click

from api.bootstrap import prepare_gevent_process


@click.command("api")
def command() -> None:
    with prepare_gevent_process():
        from api.link.app import create_app
        from api.server import run_server
        from api.settings import ApiSettings
        from runtime.settings import load_settings

        settings = load_settings(ApiSettings)
        run_server("api", settings, lambda: create_app(settings))
