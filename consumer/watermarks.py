"""Recent samples of the sign-in topic's high watermarks, from which `applied_through` is derived."""

from collections import deque
from typing import NamedTuple

MAX_SAMPLES = 2000


class WatermarkSample(NamedTuple):
    requested_at: float  # Monotonic. Every record that the broker held at this time is below its watermark.
    topic_id: str | None
    high_watermarks: dict[int, int]  # By partition.


class WatermarkHistory:
    """One thread adds samples while others read them."""

    def __init__(self) -> None:
        self._samples: deque[WatermarkSample] = deque(maxlen=MAX_SAMPLES)  # The newest is first.

    def add_sample(self, sample: WatermarkSample) -> None:
        self._samples.appendleft(sample)

    def get_latest_watermarks(self) -> dict[int, int]:
        return self._samples[0].high_watermarks if self._samples else {}

    def find_latest_reached(self, topic_id: str | None, partition: int, offset: int) -> float | None:
        """Return the time of the latest sample whose records all precede `offset`, or None if there is none."""
        for sample in self._samples.copy():
            if sample.topic_id == topic_id and sample.high_watermarks.get(partition, offset + 1) <= offset:
                return sample.requested_at
        return None
