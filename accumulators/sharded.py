"""An accumulator whose slots are spread over several owners, and whose adds stay atomic.

    sender                       owners                coordinator
      |-- begin(stamp, sender) --------------------------->|  an id for the add, or a rejection
      |-- stage(id, part) ------->|                        |  set aside, not yet summed
      |-- register(id) ----------------------------------->|  the moment that the add counts
      |-- resolve(id) ----------->|                        |  only to free memory early
                                  |<-- settle(ids) --------|  in a flush: exactly those registered
                                  |<-- collect() ----------|

This is a two-phase commit. A sender that dies before it registers leaves parts that the next flush
discards. One that dies afterwards leaves parts that the flush applies. An id includes a version,
which every flush and restore increases, because a stamp may be used again.

These are plain classes, which reach each other through an `ActorGroup`.
"""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import numpy as np

from ..core.errors import ClusterError
from ..core.remote import ActorGroup
from ..core.tensors import Parcel
from .accumulator import Accumulator
from .slots import assign_owners
from .stamp_state import StampState
from .stats import ROW_ARRAYS, Shapes, Stats
from .summary import SlotSums, sort_slots

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class AddId(NamedTuple):
    version: int
    serial: int


@dataclass
class _Shard:
    """One owner's slots of one accumulator, and the parts of adds that may yet count."""

    version: int
    sums: SlotSums
    staged: dict[AddId, SlotSums] = field(default_factory=dict)

    def resolve(self, add_id: AddId, is_accepted: bool) -> None:
        part = self.staged.pop(add_id, None)
        if part is not None and is_accepted:
            self.sums.merge(part)


class Owner:
    """One worker's slots of every sharded accumulator, by name. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._shards: dict[str, _Shard] = {}

    def ping(self) -> None:
        """Answer, to show that it is alive."""

    def restore(self, name: str, shapes: Shapes, version: int, part: Parcel) -> None:
        sums = SlotSums.from_stats(Stats.from_arrow(part.table), shapes)
        with self._lock:
            self._shards[name] = _Shard(version, sums)

    def stage(self, name: str, shapes: Shapes, add_id: AddId, part: Parcel) -> None:
        sums = SlotSums.from_stats(Stats.from_arrow(part.table), shapes)
        with self._lock:
            shard = self._shards[name]
            if add_id.version == shard.version:  # Otherwise the add can no longer be registered.
                shard.staged[add_id] = sums

    def resolve(self, name: str, add_id: AddId, is_accepted: bool) -> None:
        with self._lock:
            self._shards[name].resolve(add_id, is_accepted)

    def settle(self, name: str, registered: list[AddId]) -> None:
        """Count the registered adds, and raise if a sum could not be read."""
        with self._lock:
            for add_id in registered:
                self._shards[name].resolve(add_id, is_accepted=True)
            self._shards[name].sums.check_range()

    def collect(self, name: str, next_version: int | None) -> Parcel:
        """Return the settled sums. With `next_version`, also empty the shard."""
        with self._lock:
            shard = self._shards[name]
            if next_version is not None:
                self._shards[name] = _Shard(next_version, SlotSums(shard.sums.shapes))
            return Parcel(shard.sums.to_stats(0, 0, exact=next_version is None).to_arrow())


@dataclass
class _OpenRound:
    """The coordinator's record of one accumulator since its last flush."""

    version: int
    state: StampState
    n_begun: int = 0
    registered: list[AddId] = field(default_factory=list)


class Coordinator:
    """Decides which adds count, and runs flushes, so that a caller's death interrupts none.

    It takes one call at a time. An add's data never passes through it.
    """

    def __init__(self, owners: ActorGroup[Owner]) -> None:
        self._owners = owners
        self._lock = threading.Lock()
        self._last_version = 0
        self._rounds: dict[str, _OpenRound] = {}

    def ping(self) -> None:
        """Answer, to show that it is alive."""

    def stamp(self, name: str) -> int:
        with self._lock:
            return self._find_round(name).state.stamp

    def begin(self, name: str, stamp: int, sender: str | None) -> AddId | None:
        with self._lock:
            current = self._find_round(name)
            if not current.state.accepts(stamp, sender):
                return None
            current.n_begun += 1
            return AddId(current.version, current.n_begun)

    def register(self, name: str, add_id: AddId, stamp: int, sender: str | None) -> bool:
        with self._lock:
            current = self._find_round(name)
            if add_id.version != current.version or not current.state.accepts(stamp, sender):
                return False
            current.state.record(sender)
            current.registered.append(add_id)
            return True

    def flush(self, name: str, stamp: int, next_stamp: int) -> tuple[StampState, list[Parcel]]:
        with self._lock:
            current = self._find_round(name)
            next_state = current.state.next_round(stamp, next_stamp)
            self._owners.call_all(Owner.settle, name, current.registered)
            version = self._end_version(name)
            parts = self._owners.call_all(Owner.collect, name, version)
            self._rounds[name] = _OpenRound(version, next_state)
            return current.state, parts

    def serialize(self, name: str) -> tuple[StampState, list[Parcel]]:
        with self._lock:
            current = self._find_round(name)
            self._owners.call_all(Owner.settle, name, current.registered)
            parts = self._owners.call_all(Owner.collect, name, None)
            return copy.deepcopy(current.state), parts

    def restore(self, name: str, shapes: Shapes, state: StampState, parts: list[Parcel]) -> None:
        with self._lock:
            version = self._end_version(name)
            arguments = {owner: (name, shapes, version, part) for owner, part in enumerate(parts)}
            self._owners.call(Owner.restore, arguments)
            self._rounds[name] = _OpenRound(version, state)

    def _end_version(self, name: str) -> int:
        """Close the round until every owner has moved on, and return the next version."""
        self._rounds.pop(name, None)
        self._last_version += 1
        return self._last_version

    def _find_round(self, name: str) -> _OpenRound:
        if name not in self._rounds:
            raise ClusterError(
                "this accumulator lost its sums when an owner failed during a flush or a "
                "deserialize; it never returns a partial sum"
            )
        return self._rounds[name]


class ShardedAccumulator(Accumulator):
    """A handle to an accumulator on a cluster's workers. Get one from `Cluster.accumulator`.

    It can be passed to Ray tasks and actors, whose adds go straight to the slots' owners. An add
    lands whole or not at all, even if it races a flush or its sender dies.
    """

    def __init__(
        self,
        name: str,
        shapes: Shapes,
        coordinator: ActorGroup[Coordinator],
        owners: ActorGroup[Owner],
        find_actors: Callable[[], tuple[ActorGroup[Coordinator], ActorGroup[Owner]]] | None = None,
    ) -> None:
        super().__init__(gradient_shape=shapes[0], hessian_shape=shapes[1])
        self._name = name
        self._coordinator, self._owners = coordinator, owners
        self._find_actors = find_actors

    def __getstate__(self) -> dict[str, Any]:
        """Only the cluster's own process can replace actors that were lost."""
        return vars(self) | {"_find_actors": None}

    @property
    def stamp(self) -> int:
        return self._call_coordinator(Coordinator.stamp)

    def flush(self, stamp: int, next_stamp: int) -> Stats:
        return _join(*self._call_coordinator(Coordinator.flush, stamp, next_stamp))

    def serialize(self) -> Stats:
        state, parts = self._call_coordinator(Coordinator.serialize)
        return replace(_join(state, parts), senders=tuple(sorted(state.senders)))

    def _add_sums(self, stamp: int, sums: SlotSums, sender: str | None) -> bool:
        parts = {owner: part for owner, part in enumerate(self._split(sums)) if len(part.table)}
        add_id = self._call_coordinator(Coordinator.begin, stamp, sender)
        if add_id is None:
            return False
        staging = {owner: (self._name, self._shapes, add_id, part) for owner, part in parts.items()}
        self._owners.call(Owner.stage, staging)
        is_accepted = self._call_coordinator(Coordinator.register, add_id, stamp, sender)
        self._owners.post(Owner.resolve, dict.fromkeys(parts, (self._name, add_id, is_accepted)))
        return is_accepted

    def _restore(self, state: StampState, sums: SlotSums) -> None:
        if self._find_actors is not None:
            self._coordinator, self._owners = self._find_actors()
        self._call_coordinator(Coordinator.restore, self._shapes, state, self._split(sums))

    def _call_coordinator(
        self, method: Callable[[Coordinator, str, *_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        return self._coordinator.call_all(method, self._name, *arguments)[0]

    def _split(self, sums: SlotSums) -> list[Parcel]:
        stats, n_owners = sums.to_stats(0, 0, exact=True), len(self._owners)
        owners = assign_owners(stats.partition_ids, stats.feature_ids, n_owners)
        return [Parcel(stats.select(owners == owner).to_arrow()) for owner in range(n_owners)]


def _join(state: StampState, parcels: list[Parcel]) -> Stats:
    """Concatenate the owners' slots, which are distinct, and sort them."""
    parts = [Stats.from_arrow(parcel.table) for parcel in parcels]
    arrays: dict[str, Any] = {n: np.concatenate([getattr(p, n) for p in parts]) for n in ROW_ARRAYS}
    stats = Stats(state.stamp, state.num_updates, **arrays)
    # Owners need different numbers of terms for their remainders, so the rest are zeros.
    if shapes := [part.remainders.shape[1:] for part in parts if part.remainders is not None]:
        remainders, start = np.zeros((len(stats.partition_ids), *max(shapes))), 0
        for part in parts:
            stop = start + len(part.partition_ids)
            if part.remainders is not None:
                remainders[start:stop, : part.remainders.shape[1]] = part.remainders
            start = stop
        stats = replace(stats, remainders=remainders)
    return sort_slots(stats)
