"""`StatsAccumulator`: exact sums by (partition, feature, dimension), under a stamp, and by name."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Self

from numpy.typing import ArrayLike

from ..core.checks import check_integer
from ..core.errors import DataError, SettingError, list_choices
from ..core.stamps import check_stamp
from .stamp_state import StampState, encode_sender
from .stats import Rows, Shape, Shapes, Stats, check_rows, check_shapes
from .summary import SlotSums, sum_rows


class Accumulator(ABC):
    """The base class of the local and the sharded accumulator of gradients and hessians.

    All methods are thread-safe, and a call that raises or is rejected changes nothing. Sums are
    exact until they are read, so they do not depend on the order or the grouping of the adds.
    """

    def __init__(self, gradient_shape: Sequence[int], hessian_shape: Sequence[int]) -> None:
        self._shapes: Shapes = check_shapes(gradient_shape, hessian_shape)

    @property
    def gradient_shape(self) -> Shape:
        return self._shapes[0]

    @property
    def hessian_shape(self) -> Shape:
        return self._shapes[1]

    def add(
        self,
        stamp: int,
        partition_ids: ArrayLike,
        feature_ids: ArrayLike,
        gradients: ArrayLike,
        hessians: ArrayLike,
        sender: Hashable | None = None,
    ) -> bool:
        """Sum rows into their slots, and return whether they were accepted.

        `partition_ids` is `[n]`, `feature_ids` is `[n, 2]` (feature, dimension), and the values
        are `[n, *shape]` and finite. An add is dropped if its stamp is not the accumulator's, or
        if `sender` has already been counted under this stamp. So an add with a sender can be
        retried safely.
        """
        rows = check_rows(partition_ids, feature_ids, gradients, hessians, self._shapes)
        return self._add_sums(check_stamp(stamp), sum_rows(rows), encode_sender(sender))

    def add_async(
        self,
        stamp: int,
        partition_ids: ArrayLike,
        feature_ids: ArrayLike,
        gradients: ArrayLike,
        hessians: ArrayLike,
        sender: Hashable | None = None,
    ) -> Future[bool]:
        """Check the rows and begin an `add`. On a cluster, the adds that wait travel together.

        The arrays may be changed once it returns.
        """
        rows = check_rows(partition_ids, feature_ids, gradients, hessians, self._shapes)
        return self._begin_add(check_stamp(stamp), rows, encode_sender(sender))

    def wait(self) -> None:  # noqa: B027
        """Wait for the adds that were begun on this object, and raise if one failed."""

    def close(self) -> None:  # noqa: B027
        """Free the slots that a cluster holds. A local accumulator needs no closing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin_add(self, stamp: int, rows: Rows, sender: str | None) -> Future[bool]:
        outcome = Future[bool]()
        outcome.set_result(self._add_sums(stamp, sum_rows(rows), sender))
        return outcome

    def deserialize(self, stats: Stats) -> None:
        """Replace the stamp, the count and the slots by those of `stats`. Duplicates are summed."""
        sums = SlotSums.from_stats(stats, self._shapes)
        num_updates = check_integer("num_updates", stats.num_updates, 0)
        self._restore(StampState(stats.stamp, num_updates, stats.senders), sums)

    @property
    @abstractmethod
    def stamp(self) -> int:
        """The stamp that adds must carry now."""

    @abstractmethod
    def flush(self, stamp: int, next_stamp: int) -> Stats:
        """Return the count and the slots, empty both, and adopt `next_stamp`.

        Raises `StampError` if `stamp` is not the accumulator's, or equals `next_stamp`.
        """

    @abstractmethod
    def serialize(self) -> Stats:
        """Return the whole state, and leave it as it is."""

    @abstractmethod
    def _add_sums(self, stamp: int, sums: SlotSums, sender: str | None) -> bool:
        """Merge the sums of one add, if its stamp and its sender are accepted."""

    @abstractmethod
    def _restore(self, state: StampState, sums: SlotSums) -> None:
        """Replace the whole state."""


class StatsAccumulator(Accumulator):
    """An accumulator in this process. A slot holds two scalars, or tensors of the given shapes."""

    def __init__(
        self, stamp: int, gradient_shape: Sequence[int] = (), hessian_shape: Sequence[int] = ()
    ) -> None:
        super().__init__(gradient_shape, hessian_shape)
        self._lock = threading.Lock()
        self._state = StampState(stamp)
        self._sums = SlotSums(self._shapes)

    @property
    def stamp(self) -> int:
        return self._state.stamp

    def flush(self, stamp: int, next_stamp: int) -> Stats:
        with self._lock:
            next_state = self._state.next_round(stamp, next_stamp)
            stats = self._sums.to_stats(self._state.stamp, self._state.num_updates)
            self._state, self._sums = next_state, SlotSums(self._shapes)
        return stats

    def serialize(self) -> Stats:
        with self._lock:
            stats = self._sums.to_stats(self._state.stamp, self._state.num_updates, exact=True)
            return replace(stats, senders=tuple(sorted(self._state.senders)))

    def _add_sums(self, stamp: int, sums: SlotSums, sender: str | None) -> bool:
        with self._lock:
            if not self._state.accepts(stamp, sender):
                return False
            self._sums.merge(sums)
            self._state.record(sender)
        return True

    def _restore(self, state: StampState, sums: SlotSums) -> None:
        with self._lock:
            self._state, self._sums = state, sums


def add_many(
    accumulators: Sequence[Accumulator],
    stamp: int,
    partition_ids: Sequence[ArrayLike],
    feature_ids: Sequence[ArrayLike],
    gradients: Sequence[ArrayLike],
    hessians: Sequence[ArrayLike],
    sender: Hashable | None = None,
) -> list[bool]:
    """Add entry `i` of each list to `accumulators[i]`, and return which adds were accepted.

    Every entry is checked before any is added. Each accumulator then judges the stamp and the
    sender for itself, so one that rejects its add does not affect the others.
    """
    lists = partition_ids, feature_ids, gradients, hessians
    if any(len(entries) != len(accumulators) for entries in lists):
        raise SettingError(
            f"add_many has {len(accumulators)} accumulators, so it needs as many partition_ids, "
            f"feature_ids, gradients and hessians; it has {[len(entries) for entries in lists]}"
        )
    stamp, name = check_stamp(stamp), encode_sender(sender)
    all_sums = []
    for i, accumulator in enumerate(accumulators):
        arrays = partition_ids[i], feature_ids[i], gradients[i], hessians[i]
        try:
            all_sums.append(sum_rows(check_rows(*arrays, accumulator._shapes)))
        except DataError as error:
            raise DataError(f"accumulator {i}: {error}") from None
    pairs = zip(accumulators, all_sums, strict=True)
    return [accumulator._add_sums(stamp, sums, name) for accumulator, sums in pairs]


class AccumulatorRegistry:
    """Named accumulators, for callers that cannot agree on who creates one. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._accumulators: dict[str, StatsAccumulator] = {}

    def create(
        self,
        name: str,
        stamp: int,
        gradient_shape: Sequence[int] = (),
        hessian_shape: Sequence[int] = (),
    ) -> StatsAccumulator:
        """Return the accumulator of this name. One that exists keeps its stamp, shapes and sums."""
        accumulator = StatsAccumulator(stamp, gradient_shape, hessian_shape)
        with self._lock:
            return self._accumulators.setdefault(name, accumulator)

    def is_initialized(self, name: str) -> bool:
        with self._lock:
            return name in self._accumulators

    def __getitem__(self, name: str) -> StatsAccumulator:
        with self._lock:
            if name not in self._accumulators:
                hint = list_choices(name, self._accumulators)
                raise SettingError(f"no accumulator named {name!r} has been created; {hint}")
            return self._accumulators[name]
