"""Detection of memory leaks in the processes of a chaos run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

MAX_RSS_MEGABYTES = 256  # The documented limit, for a process and its workers.
MAX_GROWTH_MEGABYTES = 25


@dataclass(frozen=True, kw_only=True)
class MemoryUsage:
    """The peak resident set size of one process tree in each half of the run."""

    first_half_megabytes: float
    second_half_megabytes: float

    @classmethod
    def from_samples(cls, rss_samples: Sequence[float]) -> Self:
        # The middle sample belongs to both halves, so that neither is empty.
        middle_index = len(rss_samples) // 2
        return cls(
            first_half_megabytes=max(rss_samples[: middle_index + 1]),
            second_half_megabytes=max(rss_samples[middle_index:]),
        )

    @property
    def exceeds_limits(self) -> bool:
        growth_megabytes = self.second_half_megabytes - self.first_half_megabytes
        peak_megabytes = max(self.first_half_megabytes, self.second_half_megabytes)
        return growth_megabytes > MAX_GROWTH_MEGABYTES or peak_megabytes > MAX_RSS_MEGABYTES
