"""`HistogramAccumulator`: sums of dense int64 arrays, under a stamp."""

import threading
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ..core.checks import check_integer
from ..core.cpu.jit import Array, Ints, Out, kernel
from ..core.errors import DataError, StampError
from .stamp_state import StampState, encode_sender


@dataclass(frozen=True, eq=False)
class Histogram:
    """The contents of a `HistogramAccumulator`. `values` is None if nothing was added."""

    stamp: int
    num_updates: int
    values: Array | None
    senders: tuple[str, ...] = ()


class HistogramAccumulator:
    """Sums int64 arrays under the stamp rules of `StatsAccumulator`. Thread-safe.

    A round's first add decides its shape. A call that raises or is rejected changes nothing.
    """

    def __init__(self, stamp: int) -> None:
        self._lock = threading.Lock()
        self._state = StampState(stamp)
        self._values: Array | None = None

    @property
    def stamp(self) -> int:
        return self._state.stamp

    def add(
        self, stamp: int, values: ArrayLike, sender: Hashable | None = None, *, donate: bool = False
    ) -> bool:
        """Add `values`, and return whether they were accepted. An overflow raises.

        With `donate`, the caller gives up its array: the sums may be kept in it, without a copy.
        """
        array, name = _as_int64(values), encode_sender(sender)
        with self._lock:
            if not self._state.accepts(stamp, name):
                return False
            if self._values is None:
                self._values = array if donate and array.flags.writeable else array.copy()
            else:
                add_in_place(self._values, array, sender)
            self._state.record(name)
        return True

    def flush(self, stamp: int, next_stamp: int, expected: Iterable[Hashable] = ()) -> Histogram:
        """Return the count and the sums, empty both, and adopt `next_stamp`.

        Raises `StampError` for wrong stamps, or if one of the `expected` senders has not added.
        """
        with self._lock:
            state = self._state
            next_state = state.next_round(stamp, next_stamp)
            if absent := [s for s in expected if encode_sender(s) not in state.senders]:
                raise StampError(f"cannot flush stamp {stamp}: senders {absent} have not added")
            values, self._values, self._state = self._values, None, next_state
        return Histogram(state.stamp, state.num_updates, values)

    def serialize(self) -> Histogram:
        """Return a copy of the whole state."""
        with self._lock:
            state = self._state
            values = None if self._values is None else self._values.copy()
            return Histogram(state.stamp, state.num_updates, values, tuple(sorted(state.senders)))

    def deserialize(self, histogram: Histogram) -> None:
        """Replace the whole state by a copy of `histogram`."""
        num_updates = check_integer("num_updates", histogram.num_updates, 0)
        state = StampState(histogram.stamp, num_updates, histogram.senders)
        values = None if histogram.values is None else _as_int64(histogram.values).copy()
        with self._lock:
            self._state, self._values = state, values


def add_in_place(sums: Array, values: Array, sender: Hashable | None) -> None:
    """Add one contiguous int64 array to another, or raise and leave the sums as they were."""
    if values.shape != sums.shape:
        raise DataError(f"sender {sender!r} added shape {values.shape} to sums of {sums.shape}")
    if not _add_or_undo(values.reshape(-1), sums.reshape(-1)):
        raise DataError(f"the add of sender {sender!r} would overflow an int64 sum")


def _as_int64(values: ArrayLike) -> Array:
    array = np.asarray(values)
    if array.dtype != np.int64 and not np.can_cast(array.dtype, np.int64):
        raise DataError(f"a histogram holds integers that fit an int64, not {array.dtype}")
    return np.asarray(array, np.int64, order="C")


@kernel
def _add_or_undo(values: Ints, sums: Out[Ints]) -> bool:
    """Add `values` to `sums`. If any sum overflows, put them all back and return False."""
    overflows = 0
    for i in range(len(sums)):
        before, value = sums[i], values[i]
        after = np.int64(np.uint64(before) + np.uint64(value))
        overflows |= (before ^ after) & (value ^ after)
        sums[i] = after
    if overflows < 0:
        for i in range(len(sums)):
            sums[i] = np.int64(np.uint64(sums[i]) - np.uint64(values[i]))
    return overflows >= 0
