"""Tables and JSON for a terminal. Control characters in the data are escaped."""

import json
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

import click
from rich.console import Console
from rich.progress import Progress

from runtime.escaping import escape_unprintable
from scripts.cli.durations import format_duration

MAX_CELL_WIDTH = 120

type Rows = Sequence[Mapping[str, object]]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(data: object) -> None:
    click.echo(json.dumps(data, default=_convert_to_json_value))


def print_table(rows: Rows, *, as_json: bool = False, empty_message: str = "") -> None:
    """Print one line per row. Long cells are truncated, except in JSON."""
    if as_json:
        print_json(rows)
        return
    if not rows:
        click.echo(empty_message)
        return
    lines = [[name.upper() for name in rows[0]]]
    for row in rows:
        lines.append([_format_cell(name, value, MAX_CELL_WIDTH) for name, value in row.items()])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines))


def print_records(rows: Rows, *, as_json: bool = False) -> None:
    """Print each row in full, with one line per field."""
    if as_json:
        print_json(rows)
        return
    blocks = ["\n".join(f"{name:<18} {_format_cell(name, value)}" for name, value in row.items()) for row in rows]
    click.echo("\n\n".join(blocks))


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar if standard error is a terminal. Yields a callback for the completed and total counts."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal) as progress:
        task = progress.add_task(label, total=None)
        yield lambda completed, total: progress.update(task, completed=completed, total=total)


def _convert_to_json_value(value: object) -> object:
    """Bytes become text if they are UTF-8, and otherwise `{"base64": …}`, so that no data is lost."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": b64encode(value).decode()}
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat().replace("+00:00", "Z")
    return str(value)


def _format_cell(name: str, value: object, max_length: int | None = None) -> str:
    if value is None:
        return "-"
    if name.endswith("_seconds") and isinstance(value, int | float):
        return format_duration(value)
    if isinstance(value, dict | list):
        value = json.dumps(value, default=_convert_to_json_value, ensure_ascii=False)
    text = value if isinstance(value, bytes) else str(_convert_to_json_value(value))
    return escape_unprintable(text, max_length)
