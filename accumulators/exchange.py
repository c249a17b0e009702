"""Rounds of aggregation among the ranks of a job."""

from collections.abc import Sequence

import numpy as np

from ..core.cpu.jit import Array, Floats
from ..core.group import Group
from .exact import round_limbs, sum_to_limbs
from .histogram import HistogramAccumulator


class Exchange:
    """A group, and this rank's accumulator, whose stamp numbers the rounds.

    Each method is one round, which all ranks enter in the same order. It waits for every rank's
    contribution. No result depends on how the rows are spread over the ranks.
    """

    def __init__(self, group: Group, stamp: int) -> None:
        self.rank, self.size = group.rank, group.size
        self.group = group
        self._accumulator = HistogramAccumulator(stamp)

    def take_stamp(self) -> int:
        """Give this round's stamp to a caller that uses the group itself."""
        stamp = self._accumulator.stamp
        self._accumulator.flush(stamp, stamp + 1)
        return stamp

    def sum_to_owners(self, parts: Sequence[Array], *, lend: bool = False) -> Array:
        """Send int64 `parts[r]` to the accumulator of rank `r`, and return this rank's flush.

        The sums are kept in `parts[rank]` if that is writeable. With `lend`, the other parts must
        stay as they are until the next round has ended.
        """
        stamp = self._accumulator.stamp
        received = self.group.all_to_all(stamp, parts, lend=lend)
        self._accumulator.add(stamp, parts[self.rank], self.rank, donate=True)
        for sender, part in enumerate(received):
            if sender != self.rank:
                self._accumulator.add(stamp, part, sender)
        sums = self._accumulator.flush(stamp, stamp + 1, expected=range(self.size)).values
        assert sums is not None
        return sums

    def sum(self, values: Array) -> Array:
        """Return the sum of every rank's small int64 array."""
        return self.sum_to_owners([np.array(values, np.int64)] * self.size)

    def sum_floats(self, columns: Sequence[Floats]) -> Floats:
        """Return the sum of each column over the rows of all ranks: exact, then rounded once."""
        return round_limbs(self.sum(np.stack([sum_to_limbs(column) for column in columns])))

    def max(self, values: Array) -> Array:
        """Return the elementwise maximum of every rank's array. A NaN wins."""
        maxima: Array = np.maximum.reduce(self.gather(values))
        return maxima

    def gather(self, values: Array) -> list[Array]:
        """Return every rank's array, in rank order."""
        return self.all_to_all([values] * self.size)

    def all_to_all(self, parts: Sequence[Array]) -> list[Array]:
        """Send `parts[r]` to rank `r`, and return what each rank sent here."""
        return self.group.all_to_all(self.take_stamp(), parts)
