"""An accumulator whose slots are spread over several owners, and whose adds stay atomic.

    sender                       owners                coordinator
      |-- begin(stamp, sender) --------------------------->|  a ticket, or a rejection
      |-- stage(ticket, part) --->|                        |  held aside, not yet summed
      |-- register(ticket) ------------------------------->|  the moment that the add counts
      |-- settle(ticket) -------->|                        |  only to free memory early
                                  |<-- collect(tickets) ---|  in a flush: exactly those registered

A sender that dies before it registers leaves parts that the next flush discards. One that dies
afterwards leaves parts that the flush applies. A ticket names an epoch, which every flush and
restore ends, because stamps may be used again and epochs are not.

These are plain classes, which reach each other through an `ActorGroup`.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import numpy as np

from ..core.errors import ClusterError
from ..core.remote import ActorGroup
from ..core.tensors import Parcel
from .accumulator import Accumulator
from .gate import Gate
from .slots import assign_owners
from .stats import Shapes, Stats
from .summary import Summary, slot_order

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class Ticket(NamedTuple):
    """Identifies one add."""

    epoch: int
    serial: int


@dataclass
class _OwnedSums:
    epoch: int
    summary: Summary
    staged: dict[Ticket, Summary] = field(default_factory=dict)

    def settle(self, ticket: Ticket, counts: bool) -> None:
        part = self.staged.pop(ticket, None)
        if part is not None and counts:
            self.summary.merge(part)


class Owner:
    """One worker's slots of every sharded accumulator, by name. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sums: dict[str, _OwnedSums] = {}

    def ping(self) -> None:
        """Answer, to show that it is alive."""

    def restore(self, name: str, shapes: Shapes, epoch: int, part: Parcel) -> None:
        summary = _unpack(part, shapes)
        with self._lock:
            self._sums[name] = _OwnedSums(epoch, summary)

    def stage(self, name: str, shapes: Shapes, ticket: Ticket, part: Parcel) -> None:
        summary = _unpack(part, shapes)
        with self._lock:
            sums = self._sums[name]
            if ticket.epoch == sums.epoch:  # Otherwise the ticket can no longer be registered.
                sums.staged[ticket] = summary

    def settle(self, name: str, ticket: Ticket, counts: bool) -> None:
        with self._lock:
            self._sums[name].settle(ticket, counts)

    def collect(self, name: str, registered: list[Ticket], next_epoch: int | None) -> Parcel:
        """Return the sums of the registered adds. With `next_epoch`, start again from nothing."""
        with self._lock:
            sums = self._sums[name]
            for ticket in registered:
                sums.settle(ticket, counts=True)
            if next_epoch is not None:
                self._sums[name] = _OwnedSums(next_epoch, Summary(sums.summary.shapes))
            return Parcel(sums.summary.to_stats(0, 0, exact=next_epoch is None).to_arrow())


@dataclass
class _Round:
    epoch: int
    gate: Gate
    issued: int = 0
    registered: list[Ticket] = field(default_factory=list)


class Coordinator:
    """Decides which adds count, and runs flushes, so that a caller's death cannot halve one.

    It takes one call at a time. An add's data never passes through it.
    """

    def __init__(self, owners: ActorGroup[Owner]) -> None:
        self._owners = owners
        self._lock = threading.Lock()
        self._epochs = 0
        self._rounds: dict[str, _Round] = {}

    def ping(self) -> None:
        """Answer, to show that it is alive."""

    def stamp(self, name: str) -> int:
        with self._lock:
            return self._round(name).gate.stamp

    def begin(self, name: str, stamp: int, sender: str | None) -> Ticket | None:
        with self._lock:
            current = self._round(name)
            if not current.gate.admits(stamp, sender):
                return None
            current.issued += 1
            return Ticket(current.epoch, current.issued)

    def register(self, name: str, ticket: Ticket, stamp: int, sender: str | None) -> bool:
        with self._lock:
            current = self._round(name)
            if ticket.epoch != current.epoch or not current.gate.admits(stamp, sender):
                return False
            current.gate.count(sender)
            current.registered.append(ticket)
            return True

    def flush(self, name: str, stamp: int, next_stamp: int) -> tuple[Gate, list[Parcel]]:
        with self._lock:
            current = self._round(name)
            following = current.gate.following(stamp, next_stamp)
            epoch = self._end_epoch(name)
            parts = self._collect(name, current, epoch)
            self._rounds[name] = _Round(epoch, following)
            return current.gate, parts

    def serialize(self, name: str) -> tuple[Gate, list[Parcel]]:
        with self._lock:
            current = self._round(name)
            gate = current.gate
            return Gate(gate.stamp, gate.num_updates, gate.senders), self._collect(name, current)

    def restore(self, name: str, shapes: Shapes, gate: Gate, parts: list[Parcel]) -> None:
        with self._lock:
            epoch = self._end_epoch(name)
            arguments = {owner: (name, shapes, epoch, part) for owner, part in enumerate(parts)}
            self._owners.call(Owner.restore, arguments)
            self._rounds[name] = _Round(epoch, gate)

    def _end_epoch(self, name: str) -> int:
        """Take the round away until the owners have all moved on, and return the next epoch."""
        self._rounds.pop(name, None)
        self._epochs += 1
        return self._epochs

    def _collect(self, name: str, current: _Round, next_epoch: int | None = None) -> list[Parcel]:
        return self._owners.call_all(Owner.collect, name, current.registered, next_epoch)

    def _round(self, name: str) -> _Round:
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
        super().__init__(*shapes)
        self._name = name
        self._coordinator, self._owners = coordinator, owners
        self._find_actors = find_actors

    def __getstate__(self) -> dict[str, Any]:
        """Only the cluster's own process can replace actors that were lost."""
        return vars(self) | {"_find_actors": None}

    @property
    def stamp(self) -> int:
        return self._ask(Coordinator.stamp)

    def flush(self, stamp: int, next_stamp: int) -> Stats:
        return _join(*self._ask(Coordinator.flush, stamp, next_stamp))

    def serialize(self) -> Stats:
        gate, parts = self._ask(Coordinator.serialize)
        return replace(_join(gate, parts), senders=tuple(sorted(gate.senders)))

    def _add_summary(self, stamp: int, summary: Summary, sender: str | None) -> bool:
        parts = {owner: part for owner, part in enumerate(self._split(summary)) if len(part.table)}
        ticket = self._ask(Coordinator.begin, stamp, sender)
        if ticket is None:
            return False
        staging = {owner: (self._name, self._shapes, ticket, part) for owner, part in parts.items()}
        self._owners.call(Owner.stage, staging)
        counts = self._ask(Coordinator.register, ticket, stamp, sender)
        self._owners.post(Owner.settle, dict.fromkeys(parts, (self._name, ticket, counts)))
        return counts

    def _restore(self, gate: Gate, summary: Summary) -> None:
        if self._find_actors is not None:
            self._coordinator, self._owners = self._find_actors()
        self._ask(Coordinator.restore, self._shapes, gate, self._split(summary))

    def _ask(
        self, method: Callable[[Coordinator, str, *_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        return self._coordinator.call_all(method, self._name, *arguments)[0]

    def _split(self, summary: Summary) -> list[Parcel]:
        stats, n_owners = summary.to_stats(0, 0, exact=True), len(self._owners)
        owners = assign_owners(stats.partition_ids, stats.feature_ids, n_owners)
        return [Parcel(stats.select(owners == owner).to_arrow()) for owner in range(n_owners)]


def _unpack(part: Parcel, shapes: Shapes) -> Summary:
    return Summary.from_stats(Stats.from_arrow(part.table), shapes)


def _join(gate: Gate, parcels: list[Parcel]) -> Stats:
    """Put the owners' slots, which are distinct, back into one order."""
    parts = [Stats.from_arrow(parcel.table) for parcel in parcels]
    names = "partition_ids", "feature_ids", "gradients", "hessians"
    columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    remainders = None
    if shapes := [part.remainders.shape[1:] for part in parts if part.remainders is not None]:
        remainders = np.zeros((len(columns["partition_ids"]), *max(shapes)))
        starts = np.cumsum([0] + [len(part.partition_ids) for part in parts])
        for start, part in zip(starts, parts, strict=False):
            if part.remainders is not None:
                n_slots, n_terms, _ = part.remainders.shape
                remainders[start : start + n_slots, :n_terms] = part.remainders
    stats = Stats(gate.stamp, gate.num_updates, **columns, remainders=remainders)  # type: ignore[arg-type]
    return stats.select(slot_order(stats))
