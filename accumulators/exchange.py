"""`Exchange`: the collective operations that training is written in."""

import functools
import itertools
import time
from collections.abc import Iterable, Sequence

import numpy as np

from ..core.cpu.jit import Array, Floats
from ..core.group import Group
from .exact import round_limbs, sum_to_limbs
from .histogram import add_in_place

_TIMED_BYTES = 4 << 20


class Exchange:
    """Sums, gathers and all-to-alls over a `Group`, each under the next stamp.

    All ranks call the same methods in the same order, and each call waits for every rank. No result
    depends on how the rows are spread over the ranks.
    """

    def __init__(self, group: Group, stamp: int) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size
        self._stamps = itertools.count(stamp)

    def next_stamp(self) -> int:
        """Return the next stamp, for a caller that sends and receives on the group itself."""
        return next(self._stamps)

    def reduce_scatter(self, parts: Sequence[Array], *, lend: bool = False) -> Array:
        """Return the sum of every rank's int64 `parts[self.rank]`.

        The sum is written into that part if it is writeable. With `lend`, peers may read the other
        parts in place, so those must not change until the next collective has ended.
        """
        received = self.group.all_to_all(self.next_stamp(), parts, lend=lend)
        sums: Array = np.require(parts[self.rank], np.int64, ["C", "W"])
        for sender, part in enumerate(received):
            if sender != self.rank:
                add_in_place(sums, part, sender)
        return sums

    def reduce_scatter_stream(self, batches: Iterable[Sequence[Array]]) -> Array:
        """`reduce_scatter` each batch of parts, and join the sums along their first axis.

        A batch is on its way while the next is being made, which may reuse its arrays.
        """
        stamp, sums = self.next_stamp(), []
        peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        for tag, parts in enumerate(batches):
            for peer in peers:
                self.group.send(peer, stamp, parts[peer], tag)
            sums.append(parts[self.rank].copy())
        for (tag, own), peer in itertools.product(enumerate(sums), reversed(peers)):
            add_in_place(own, self.group.receive(peer, stamp, tag), peer)
        return np.concatenate(sums)

    def time_links(self) -> tuple[float, float]:
        """Return the seconds that an exchange takes, and those that each byte sent adds to it."""

        def time_exchange(n_bytes: int) -> float:
            parts, began = [np.zeros(n_bytes // self.size, np.uint8)] * self.size, time.monotonic()
            self.all_to_all(parts)
            return time.monotonic() - began

        small, large = (np.median([time_exchange(n) for _ in range(5)]) for n in (0, _TIMED_BYTES))
        sent = _TIMED_BYTES * (1 - 1 / self.size)
        return float(small), float(max(large - small, 0) / max(sent, 1))

    def sum(self, values: Array) -> Array:
        """All-reduce: return the sum of every rank's small int64 array."""
        own = np.array(values, np.int64, order="C")
        return own if self.size == 1 else self.reduce_scatter([own] * self.size)

    def sum_floats(self, columns: Sequence[Floats]) -> Floats:
        """Return the sum of each column over the rows of all ranks: exact, then rounded once."""
        return round_limbs(self.sum(np.stack([sum_to_limbs(column) for column in columns])))

    def max(self, values: Array) -> Array:
        """Return the elementwise maximum of every rank's array. A NaN wins."""
        return values if self.size == 1 else functools.reduce(np.maximum, self.all_gather(values))

    def all_gather(self, values: Array) -> list[Array]:
        """Return every rank's array, in rank order."""
        return self.all_to_all([values] * self.size)

    def all_to_all(self, parts: Sequence[Array]) -> list[Array]:
        """Send `parts[r]` to rank `r`, and return what each rank sent here."""
        return self.group.all_to_all(self.next_stamp(), parts)
