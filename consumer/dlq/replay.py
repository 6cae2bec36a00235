"""Applies dead letters with the same transaction as the consumer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from consumer.dlq.store import DeadLetter, DeadLetterState, set_dead_letter_state
from consumer.transaction import apply_batch, get_sort_key
from runtime.bisection import BatchBisector
from runtime.errors import format_error
from sessions.models import Outcome, StaleGuard
from sql.database import Database
from sql.errors import ConcurrentUpdateError, is_retriable

LOCK_TIMEOUT_SECONDS = 10


class ReplayResult(NamedTuple):
    dead_letter: DeadLetter
    outcome: Outcome
    error: str = ""  # Set if `outcome` is `failed`.


def replay_dead_letters(
    database: Database, dead_letters: Sequence[DeadLetter], guard: StaleGuard, *, dry_run: bool
) -> Iterator[ReplayResult]:
    """Yield one result per dead letter. One that fails again writes nothing."""
    replayable = []
    for dead_letter in dead_letters:
        if dead_letter.state is DeadLetterState.APPLIED:  # The state outlives the idempotency key.
            yield ReplayResult(dead_letter=dead_letter, outcome=Outcome.SKIPPED_DUPLICATE)
        elif dead_letter.message.error:
            yield ReplayResult(dead_letter=dead_letter, outcome=Outcome.FAILED, error=dead_letter.message.error.reason)
        else:
            replayable.append(dead_letter)

    batches = BatchBisector(sorted(replayable, key=lambda dead_letter: get_sort_key(dead_letter.message)))
    while batches:
        try:
            outcomes = _replay_batch(database, batches.current_batch, guard, dry_run=dry_run)
        except ConcurrentUpdateError:
            continue
        except Exception as error:
            if is_retriable(error):
                raise
            if not batches.split_batch():
                (dead_letter,) = batches.pop_batch()
                yield ReplayResult(dead_letter=dead_letter, outcome=Outcome.FAILED, error=format_error(error))
        else:
            for dead_letter, outcome in zip(batches.pop_batch(), outcomes, strict=True):
                yield ReplayResult(dead_letter=dead_letter, outcome=outcome)


def _replay_batch(database: Database, batch: list[DeadLetter], guard: StaleGuard, *, dry_run: bool) -> list[Outcome]:
    with database.begin_transaction(lock_timeout_seconds=LOCK_TIMEOUT_SECONDS, commit=not dry_run) as connection:
        result = apply_batch(connection, [dead_letter.message for dead_letter in batch], guard)
        set_dead_letter_state(connection, batch, DeadLetterState.APPLIED)
    return result.outcomes
