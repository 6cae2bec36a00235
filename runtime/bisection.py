"""Isolates the failing item of a batch by bisection."""

from collections.abc import Sequence


class BatchBisector[T]:
    """A queue of batches in which a failed batch is replaced by its two halves. The order of items is preserved."""

    def __init__(self, items: Sequence[T]) -> None:
        self._batch_stack = [list(items)] if items else []  # The current batch is last.

    def __bool__(self) -> bool:
        return bool(self._batch_stack)

    @property
    def current_batch(self) -> list[T]:
        return self._batch_stack[-1]

    def pop_batch(self) -> list[T]:
        return self._batch_stack.pop()

    def split_batch(self) -> bool:
        """Bisect the current batch. Return False, and change nothing, if it has only one item."""
        batch = self.current_batch
        if len(batch) == 1:
            return False
        middle = len(batch) // 2
        self._batch_stack[-1:] = [batch[middle:], batch[:middle]]
        return True

    def list_remaining_items(self) -> list[T]:
        return [item for batch in reversed(self._batch_stack) for item in batch]
