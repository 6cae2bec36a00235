"""The options with which every `dlq` command selects dead letters."""

import functools
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

import click

from consumer.dlq.store import DeadLetter, iterate_dead_letter_pages
from consumer.messages import ErrorCode
from runtime.errors import CommandError
from runtime.kafka.settings import KafkaSettings
from runtime.settings import load_settings
from scripts.cli.arguments import open_database
from scripts.cli.durations import parse_duration
from scripts.cli.output import json_option, show_progress
from sessions.guids import normalize_guid
from sql.database import Database

type CommandFunction = Callable[..., None]


class DeadLetterSelector:
    """Selects the dead letters that are named, or all if none is, and that also pass the filters."""

    def __init__(
        self,
        *,
        positions: tuple[str, ...],
        message_ids: tuple[str, ...],
        codes: tuple[str, ...],
        since: datetime | None,
    ) -> None:
        self._positions = set(positions)
        self._message_ids = {normalize_guid(message_id) or message_id for message_id in message_ids}
        self._codes = codes
        self._since = since
        self._unmatched = self._positions | self._message_ids
        self.has_identifiers = bool(self._unmatched)
        self.has_filters = bool(codes or since)

    def iterate_pages(self, database: Database) -> Iterator[list[DeadLetter]]:
        with show_progress("Dead letters") as on_progress:
            for page in iterate_dead_letter_pages(database, load_settings(KafkaSettings), on_progress):
                selected = [dead_letter for dead_letter in page if self._is_selected(dead_letter)]
                for dead_letter in selected:
                    self._unmatched -= {dead_letter.position, dead_letter.message.id}
                yield selected

    def raise_if_unmatched(self) -> None:
        if self._unmatched:
            identifiers = ", ".join(sorted(self._unmatched))
            raise CommandError(f"no dead letter matches {identifiers}: see `user-activity dlq list`")

    def _is_selected(self, dead_letter: DeadLetter) -> bool:
        if self._codes and dead_letter.error.code not in self._codes:
            return False
        if self._since and dead_letter.failed_at < self._since:
            return False
        if not self.has_identifiers:
            return True
        return dead_letter.position in self._positions or dead_letter.message.id in self._message_ids


def add_selector_options(*, all_by_default: bool = False) -> Callable[[CommandFunction], CommandFunction]:
    """Decorate a command, which then receives a `DeadLetterSelector`, a `Database` and `as_json`."""

    def decorate_command(function: CommandFunction) -> CommandFunction:
        @click.argument("positions", nargs=-1, metavar="[PARTITION:OFFSET]...", callback=_validate_positions)
        @click.option("--message-id", "message_ids", multiple=True, metavar="ID", help="Select by MessageId.")
        @click.option(
            "--code",
            "codes",
            multiple=True,
            type=click.Choice([code.value for code in ErrorCode]),
            help="Select by error code.",
        )
        @click.option(
            "--since", callback=_parse_since, metavar="TIME", help="Select by failure time: 90m, 2h, 1d, or ISO 8601."
        )
        @click.option("--all", "select_all", is_flag=True, help="Select every dead letter.")
        @json_option
        @functools.wraps(function)
        def run_command(
            positions: tuple[str, ...],
            message_ids: tuple[str, ...],
            codes: tuple[str, ...],
            since: datetime | None,
            select_all: bool,
            **options: Any,
        ) -> None:
            selector = DeadLetterSelector(positions=positions, message_ids=message_ids, codes=codes, since=since)
            is_ambiguous = select_all and selector.has_identifiers
            is_missing = not (select_all or selector.has_identifiers or selector.has_filters or all_by_default)
            if is_ambiguous or is_missing:
                raise click.UsageError("select by PARTITION:OFFSET, --message-id, --code, --since or --all")
            with open_database("dlq") as database:
                function(selector, database, **options)
            selector.raise_if_unmatched()

        return run_command

    return decorate_command


def _validate_positions(
    _context: click.Context, _parameter: click.Parameter, positions: tuple[str, ...]
) -> tuple[str, ...]:
    for position in positions:
        if not re.fullmatch(r"\d+:\d+", position):
            raise click.UsageError(f"{position!r} is not PARTITION:OFFSET")
    return positions


def _parse_since(_context: click.Context, _parameter: click.Parameter, text: str | None) -> datetime | None:
    """Accept an age or a time. A time without an offset is UTC, as in the logs."""
    if text is None:
        return None
    try:
        if (age := parse_duration(text)) is not None:
            return datetime.now(UTC) - age
        timestamp = datetime.fromisoformat(text)
    except ValueError, OverflowError:
        raise click.BadParameter("write an age such as 90m, 2h or 1d, or a time such as 2027-01-04T10:15:00Z") from None
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
