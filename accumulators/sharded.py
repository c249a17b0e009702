"""An accumulator whose slots are spread over several owners, and whose adds stay atomic.

    sender                       owners                coordinator
      |-- stage(id, part) ------->|                        |  set aside under a version
      |-- register(id, versions, senders) ---------------->|  the moment that it counts
      |-- resolve(id) ----------->|                        |  only to free memory early
                                  |<-- settle(ids) --------|  in a flush: exactly those registered
                                  |<-- collect() ----------|

This is a two-phase commit. A sender that dies before it registers leaves parts that the next flush
discards. One that dies afterwards leaves parts that the flush applies. Every flush and restore
increases the version, because a stamp may be used again.

What is staged is the sum of a batch of adds. It counts only if all of them are accepted. Otherwise
the sender stages those that would be, as a new batch.

These are plain classes, which reach each other through an `ActorGroup`.
"""

import contextlib
import copy
import itertools
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, TypeVarTuple

import numpy as np

from ..core.errors import ClusterError
from ..core.remote import ActorGroup
from ..core.tensors import Parcel
from .accumulator import Accumulator
from .add_queue import Add, AddQueue, sum_adds
from .stamp_state import StampState
from .stats import ROW_ARRAYS, Rows, Shapes, Stats
from .summary import SlotSums, sort_slots

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

_StampedSender = tuple[int, str | None]

_CLOSED = "this accumulator has been closed"


@dataclass
class _Shard:
    """One owner's slots of one accumulator, and the parts of adds that may yet count."""

    version: int
    sums: SlotSums
    staged: dict[str, Parcel] = field(default_factory=dict)

    def resolve(self, batch_id: str, is_accepted: bool) -> None:
        part = self.staged.pop(batch_id, None)
        if part is not None and is_accepted:
            self.sums.merge_part(part)


class Owner:
    """One worker's slots of every sharded accumulator, by name. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._shards: dict[str, _Shard] = {}

    def ping(self) -> None:
        """Answer, to show that it is alive."""

    def restore(self, name: str, shapes: Shapes, version: int, part: Parcel) -> None:
        shard = _Shard(version, SlotSums(shapes))
        shard.sums.merge_part(part)
        with self._lock:
            self._shards[name] = shard

    def stage(self, name: str, batch_id: str, part: Parcel) -> int | None:
        """Set a part aside, and return the version in which it can count, if there is one."""
        with self._lock:
            if (shard := self._shards.get(name)) is None:
                return None
            shard.staged[batch_id] = part
            return shard.version

    def resolve(self, name: str, batch_id: str, is_accepted: bool) -> None:
        with self._lock:
            if name in self._shards:
                self._shards[name].resolve(batch_id, is_accepted)

    def release(self, name: str) -> None:
        with self._lock:
            self._shards.pop(name, None)

    def settle(self, name: str, registered: list[str]) -> None:
        """Count the registered adds, and raise if a sum could not be read."""
        with self._lock:
            for batch_id in registered:
                self._shards[name].resolve(batch_id, is_accepted=True)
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
    registered: list[str] = field(default_factory=list)


class Coordinator:
    """Decides which adds count, and runs flushes, so that a caller's death interrupts none.

    It takes one call at a time. An add's data never passes through it.
    """

    def __init__(self, owners: ActorGroup[Owner]) -> None:
        self._owners = owners
        self._lock = threading.Lock()
        self._last_version = 0
        self._rounds: dict[str, _OpenRound | None] = {}

    def ping(self) -> None:
        """Answer, to show that it is alive."""

    def stamp(self, name: str) -> int:
        with self._lock:
            return self._find_round(name).state.stamp

    def register(
        self,
        name: str,
        batch_id: str,
        versions: set[int | None],
        adds: list[_StampedSender],
    ) -> list[bool]:
        """Return whether each stamp and sender is accepted. The batch counts only if all are."""
        with self._lock:
            current, verdicts, earlier = self._find_round(name), [], set[str | None]()
            for stamp, sender in adds:
                is_open = versions <= {current.version} and current.state.accepts(stamp, sender)
                verdicts.append(is_open and sender not in earlier)
                if is_open and sender is not None:
                    earlier.add(sender)
            if all(verdicts):
                current.registered.append(batch_id)
                for _, sender in adds:
                    current.state.record(sender)
            return verdicts

    def release(self, name: str) -> None:
        with self._lock:
            self._rounds.pop(name, None)
            self._owners.post(Owner.release, dict.fromkeys(range(len(self._owners)), (name,)))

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
        self._rounds[name] = None
        self._last_version += 1
        return self._last_version

    def _find_round(self, name: str) -> _OpenRound:
        if name not in self._rounds:
            raise ClusterError(_CLOSED)
        if (current := self._rounds[name]) is None:
            raise ClusterError(
                "this accumulator lost its sums when an owner failed during a flush or a "
                "deserialize; it never returns a partial sum"
            )
        return current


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
        self._find_actors, self._is_closed = find_actors, False
        self._queue = AddQueue(self._send)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no adds that wait. Nor can it replace actors that were lost."""
        return type(self), (self._name, self._shapes, self._coordinator, self._owners)

    @property
    def stamp(self) -> int:
        return self._call_coordinator(Coordinator.stamp)

    def flush(self, stamp: int, next_stamp: int) -> Stats:
        self.wait()
        return _join(*self._call_coordinator(Coordinator.flush, stamp, next_stamp))

    def serialize(self) -> Stats:
        self.wait()
        state, parts = self._call_coordinator(Coordinator.serialize)
        return replace(_join(state, parts), senders=tuple(sorted(state.senders)))

    def wait(self) -> None:
        self._queue.wait()

    def close(self) -> None:
        with contextlib.suppress(ClusterError):  # Its sums are given up in any case.
            self.wait()
        with contextlib.suppress(ClusterError):
            self._call_coordinator(Coordinator.release)
        self._is_closed = True

    def _begin_add(self, stamp: int, rows: Rows, sender: str | None) -> Future[bool]:
        self._check_open()
        return self._queue.put(stamp, rows, sender)

    def _add_sums(self, stamp: int, sums: SlotSums, sender: str | None) -> bool:
        self.wait()
        return self._send([Add(stamp, sender, sums)])[0]

    def _send(self, adds: list[Add]) -> list[bool]:
        """Have some adds counted, and return which were."""
        name, batch_id = self._name, secrets.token_hex(16)
        parts = enumerate(sum_adds(adds, self._shapes).split(len(self._owners)))
        staging = {owner: (name, batch_id, part) for owner, part in parts if len(part.table)}
        versions = set(self._owners.call(Owner.stage, staging))
        senders = [(add.stamp, add.sender) for add in adds]
        verdicts = self._call_coordinator(Coordinator.register, batch_id, versions, senders)
        self._owners.post(Owner.resolve, dict.fromkeys(staging, (name, batch_id, all(verdicts))))
        if all(verdicts) or not any(verdicts):
            return verdicts
        again = iter(self._send(list(itertools.compress(adds, verdicts))))
        return [verdict and next(again) for verdict in verdicts]

    def _restore(self, state: StampState, sums: SlotSums) -> None:
        self._check_open()
        with contextlib.suppress(ClusterError):  # This replaces whatever those adds did.
            self.wait()
        if self._find_actors is not None:
            self._coordinator, self._owners = self._find_actors()
        parts = sums.split(len(self._owners))
        self._call_coordinator(Coordinator.restore, self._shapes, state, parts)

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClusterError(_CLOSED)

    def _call_coordinator(
        self, method: Callable[[Coordinator, str, *_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        return self._coordinator.call_all(method, self._name, *arguments)[0]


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
