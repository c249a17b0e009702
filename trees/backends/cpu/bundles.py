"""Features with few bins share a byte of a strip, so that one addition serves them all.

A *bundle* is a number whose digits are its features' bins. With sizes of 6, 5 and 2:

    byte = 10 * a + 2 * b + c

Its histogram counts the combinations, and summing over the other digits gives each feature's own.
"""

import math

import numpy as np

from ....core.cpu.intrinsics import Pointer, pointer
from ....core.cpu.jit import Bytes2, Ints, Ints2, inline
from ...binning.bins import N_BINS

#: The columns that follow the four of a feature's span. Its bin is `LOWEST` more than its digit,
#: which counts `PLACE` in the byte numbered `BYTE`. `PLACE` is 0 if it has that byte to itself.
FEATURE, BYTE, PLACE, LOWEST = range(4, 8)
#: Every node pays for each combination, so a bundle has at most one for this many rows.
_ROWS_PER_COMBINATION = 128


def list_unbundled(features: Ints, spans: Ints2) -> Ints2:
    """Return the spans with the four more columns, where a feature's byte is its number."""
    listed = np.zeros((len(spans), LOWEST + 1), np.int64)
    listed[:, :FEATURE], listed[:, FEATURE], listed[:, BYTE] = spans, features, features
    return listed


class Bundler:
    """Chooses the bundles of one rank's (features, rows) columns. Ranks need not agree."""

    def __init__(self, columns: Bytes2) -> None:
        self._columns, self._most = columns, min(N_BINS, columns.shape[1] // _ROWS_PER_COMBINATION)
        #: By feature, once it is known: 1 if no row is in the bin for missing values, and else 0.
        self._lowest: dict[int, int] = {}

    def arrange(self, features: Ints, spans: Ints2) -> Ints2:
        """Return the spans with the four more columns, by byte, and the highest digit first."""
        order = np.argsort(spans[:, 3], kind="stable")
        arranged = list_unbundled(features[order], spans[order])
        arranged[:, BYTE] = np.arange(len(spans))
        few = arranged[: np.count_nonzero(spans[:, 3] <= self._most // 2)]
        if len(few) > 1:
            few[:, BYTE:] = self._choose_digits(few[:, FEATURE].tolist(), few[:, 3].tolist())
            arranged[len(few) :, BYTE] -= len(few) - 1 - few[-1, BYTE]
        return arranged

    def _choose_digits(self, features: list[int], n_bins: list[int]) -> list[tuple[int, int, int]]:
        """Fill one byte after another. Return each feature's `BYTE`, `PLACE` and `LOWEST`."""
        bundles: list[list[tuple[int, int]]] = []
        combinations = N_BINS + 1
        for feature, count in zip(features, n_bins, strict=True):
            if feature not in self._lowest:
                self._lowest[feature] = int(self._columns[feature].min() > 0)
            size = count - self._lowest[feature]
            if combinations * size > self._most:
                bundles.append([])
                combinations = 1
            combinations *= size
            bundles[-1].append((size, self._lowest[feature]))
        digits = []
        for byte, members in enumerate(bundles):
            place = math.prod(size for size, _ in members)
            for size, lowest in members:
                place //= size
                digits.append((byte, place, lowest) if len(members) > 1 else (byte, 0, 0))
        return digits


@inline
def take_digit(sums: Pointer, span: Ints, bins: Pointer) -> None:
    """Move the sums of a bundle's highest digit to `bins`. Leave those of its lower digits."""
    place, lowest = span[PLACE], span[LOWEST]
    for digit in range(span[3] - lowest):
        run, total = pointer(sums, digit * place), 0
        for i in range(place):
            total += run[i]
        bins[lowest + digit] = total
        for i in range(place if digit else 0):
            sums[i], run[i] = sums[i] + run[i], 0
