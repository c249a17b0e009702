"""Pairwise sums of floats, in one fixed order however the terms are grouped or arrive.

The terms are numbered. The tree over them pairs 0 with 1 and 2 with 3, then those pairs, and so on:

    ((0 + 1) + (2 + 3)) + 4

Whoever holds a run of terms can add up the whole subtrees in it, and send those.
"""

import numpy as np

from ..core.cpu.jit import Array
from ..core.errors import DataError, StampError


def list_subtrees(terms: range, n_terms: int) -> list[range]:
    """Return the fewest whole subtrees that make up a run of terms."""
    subtrees, start = [], terms.start
    while start < terms.stop:
        size = start & -start or 1 << n_terms.bit_length()
        while min(start + size, n_terms) > terms.stop:
            size //= 2
        subtrees.append(range(start, min(start + size, n_terms)))
        start += size
    return subtrees


class PairwiseSum:
    """Sums numbered arrays pairwise, and rejects a term that was added before.

    It copies no array, and overwrites those that are writeable, the earlier first.
    """

    def __init__(self, n_terms: int) -> None:
        self._n_terms = n_terms
        #: The largest subtrees that are complete, by their terms.
        self.sums: dict[range, Array] = {}

    def add(self, terms: range, values: Array) -> bool:
        """Add the sum of a whole subtree, and return whether it was accepted."""
        if list_subtrees(terms, self._n_terms) != [terms]:
            raise DataError(f"{terms} is not a subtree of {self._n_terms} terms")
        if any(terms.start < run.stop and run.start < terms.stop for run in self.sums):
            return False
        while (sibling := self._find_sibling(terms)) in self.sums:
            pair = self.sums[sibling], values
            first, second = pair if sibling.start < terms.start else pair[::-1]
            if first.shape != second.shape:
                raise DataError(f"cannot sum the shapes {first.shape} and {second.shape}")
            out = next((array for array in (first, second) if array.flags.writeable), None)
            values = np.add(first, second, out=out)
            del self.sums[sibling]
            terms = range(min(terms.start, sibling.start), max(terms.stop, sibling.stop))
        self.sums[terms] = values
        return True

    def flush(self) -> Array:
        """Return the sum. Raises `StampError` if a term is absent."""
        if range(self._n_terms) not in self.sums:
            present = {term for terms in self.sums for term in terms}
            absent = sorted(set(range(self._n_terms)) - present)
            raise StampError(f"cannot flush: senders {absent} have not added")
        return self.sums.pop(range(self._n_terms))

    def _find_sibling(self, terms: range) -> range:
        """Return the subtree to which this one is added next."""
        start, stop = terms.start, terms.stop
        if stop < self._n_terms and not start & len(terms):
            return range(stop, min(stop + len(terms), self._n_terms))
        return range(start - (start & -start), start)
