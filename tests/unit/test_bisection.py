"""Isolating the failing items of a batch."""

from hypothesis import given
from hypothesis import strategies as st

from runtime.bisection import BatchBisector


def test_bisector_without_items_has_no_batch():
    assert not BatchBisector([])


def test_split_makes_first_half_current_and_keeps_order():
    bisector = BatchBisector([1, 2, 3, 4, 5])
    assert bisector.split_batch()
    assert bisector.list_remaining_items() == [1, 2, 3, 4, 5]
    assert bisector.pop_batch() == [1, 2]
    assert bisector.current_batch == [3, 4, 5]


def test_split_changes_nothing_when_batch_has_one_item():
    bisector = BatchBisector([1])
    assert not bisector.split_batch()
    assert bisector.current_batch == [1]


@given(item_count=st.integers(0, 64), failing_items=st.sets(st.integers(0, 63), max_size=4))
def test_bisection_isolates_failing_items_and_processes_rest_in_order(item_count, failing_items):
    items = range(item_count)
    bisector = BatchBisector(items)
    succeeded_items = []
    isolated_items = []
    while bisector:
        if failing_items.isdisjoint(bisector.current_batch):
            succeeded_items += bisector.pop_batch()
        elif not bisector.split_batch():
            isolated_items += bisector.pop_batch()
    assert succeeded_items == [item for item in items if item not in failing_items]
    assert isolated_items == [item for item in items if item in failing_items]
