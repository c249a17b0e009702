"""Loading: encoding and shuffling each shard's rows, and sending them to those who use them."""

import functools
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...accumulators.exchange import Exchange
from ...core.cpu.jit import Array, Floats2, Ints, Out, kernel
from ...core.cpu.spill import current_limit
from ...core.hashing import derive_key, hash64
from ...graph.ir.types import TensorType
from ...tables.schema.schema import Target
from ...tables.shards.shard import Shard
from ...tables.shards.targets import Targets
from ..model.scaling import HELD_OUT, LABEL, OFFSET, WEIGHT
from ..planning.plan import Plan
from .row_pages import PAGES_IN_LIMIT, RowPages

#: The labels, the weights and the offsets before scaling, for the metrics.
_RAW_LABELS, _RAW_WEIGHTS, _RAW_OFFSETS = "raw labels", "raw weights", "raw offsets"
#: Whether a row is held out, and scored after each epoch.
_WATCHED = "watched"
#: Where each row of a message goes, among its replica's.
_POSITION = "position"
_MESSAGE_BYTES = 8 << 20
#: Of the Feistel network that shuffles.
_ROUNDS = 6


@dataclass(frozen=True)
class ReplicaRows:
    """A replica's rows of one table. A stage has only the fields that it needs."""

    count: int
    fields: Mapping[str, Array]
    #: The categories of this rank's shard that training did not see.
    unseen: Counter[str]

    def read_targets(self, target: Target) -> Targets:
        """Return the rows' targets. Only the stage that has the scores has any rows here."""
        labels = self.fields.get(_RAW_LABELS, np.empty((0, len(target.labels))))
        offsets = self.fields[_RAW_OFFSETS].T.copy() if _RAW_OFFSETS in self.fields else None
        return Targets(labels.T.copy(), self.fields.get(_RAW_WEIGHTS), offsets)

    def select_watched(self) -> Self:
        rows = np.flatnonzero(self.fields.get(_WATCHED, ()))
        return replace(self, count=len(rows), fields={n: a[rows] for n, a in self.fields.items()})


def _find_bounds(plan: Plan, n_rows: int, shuffle: bool) -> list[int]:
    """Return the position of each replica's first row, and then `n_rows`."""
    grid = plan.grid
    if not shuffle:  # A loss may compare a block's rows, so blocks are the same on any workers.
        size, n = plan.scored_rows, grid.n_replicas
        return [min(n_rows, -(-n_rows * i // (n * size)) * size) for i in range(n + 1)]
    starts = plan.batching.list_subset_starts()
    return [starts[grid.find_micro_batches(i).start] for i in range(grid.n_replicas + 1)]


def _shuffle_positions(plan: Plan, ids: range) -> Ints:
    """Return where these rows of the table go, if the micro-batches' subsets lie end to end."""
    # The word "lanes" seeds the hash, so another would give other models.
    batching, key = plan.batching, derive_key(plan.settings.seed, "lanes")
    offsets, subsets = np.divmod(permute(key, batching.n_rows, ids), batching.n_micro_batches)
    positions: Ints = np.take(batching.list_subset_starts(), subsets) + offsets
    return positions


def _list_fields(plan: Plan, stage: int, is_weighted: bool) -> dict[str, TensorType]:
    """Return the type of one row of each array that a stage needs."""
    fields = dict(plan.stage_inputs[stage])
    if plan.holdout:
        fields[_WATCHED] = TensorType((), "bool")
    if stage == plan.scoring_stage:
        schema = plan.scaling.schema
        if plan.holdout:
            fields[HELD_OUT] = TensorType((plan.holdout.n_members,), "bool")
        fields[_RAW_LABELS] = TensorType((len(schema.target.labels),), "float64")
        if is_weighted:
            fields[_RAW_WEIGHTS] = TensorType((), "float64")
        if schema.offsets:
            fields[_RAW_OFFSETS] = TensorType((len(schema.offsets),), "float64")
    return fields


def distribute_rows(
    plan: Plan, shard: Shard, exchange: Exchange, cached: ReplicaRows | None, *, shuffle: bool
) -> ReplicaRows:
    """Send each row of this rank's shard to the replica that uses it, and return this rank's rows.

    With `shuffle`, a replica gets the subsets of its micro-batches, and otherwise a run of the
    table. A rank that still has its rows, `cached`, only reads its shard for those that have not.
    """
    grid, rank = plan.grid, exchange.rank
    sizes, needs_rows = np.transpose(exchange.all_gather(np.array([shard.n_rows, cached is None])))
    if cached is not None and not needs_rows.any():
        return cached
    first_id, bounds = int(sizes[:rank].sum()), _find_bounds(plan, int(sizes.sum()), shuffle)
    targets = shard.read_targets(plan.scaling.schema.target)
    labels, weights = targets.labels, targets.weights
    wanted = [
        _list_fields(plan, other % grid.n_stages, weights is not None)
        if other < grid.size and needs_rows[other]
        else {}
        for other in range(exchange.size)
    ]
    count = int(np.diff(bounds)[rank // grid.n_stages]) if rank < grid.size else 0
    local = {name: np.zeros((count, *t.sizes), t.dtype) for name, t in wanted[rank].items()}
    outboxes: list[list[dict[str, Array]]] = [[] for _ in wanted]
    lock, pages = threading.Lock(), RowPages.open(local)

    def store(block: Mapping[str, Array]) -> None:
        with lock:
            slots = pages.deal(block[_POSITION]) if pages else block[_POSITION]
        for name, array in local.items():
            array[slots] = block[name]

    def route(first: int, start: int, values: Floats2) -> None:
        rows = slice(first + start, first + start + values.shape[1])
        fields = plan.scaling.encode(values)
        scaled = plan.scaling.scale_labels(labels[:, rows])
        fields |= {
            _RAW_LABELS: labels[:, rows].T,
            LABEL: scaled.T if len(scaled) > 1 else scaled[0],
        }
        row_weights = np.ones(values.shape[1]) if weights is None else weights[rows]
        fields |= {_RAW_WEIGHTS: row_weights, WEIGHT: row_weights / (plan.mean_weight or 1.0)}
        ids = range(first_id + rows.start, first_id + rows.stop)
        if targets.offsets is not None:
            offsets = targets.offsets[:, rows].T
            fields |= {_RAW_OFFSETS: offsets, OFFSET: offsets / plan.scaling.label_scales}
        if plan.holdout:
            n_rows = int(sizes.sum())
            places = permute(derive_key(plan.settings.seed, "held out"), n_rows, ids)
            fields[HELD_OUT], fields[_WATCHED] = plan.holdout.mark(places, n_rows)
        positions = _shuffle_positions(plan, ids) if shuffle else np.arange(ids.start, ids.stop)
        replicas = np.searchsorted(bounds, positions, "right") - 1
        for other in np.flatnonzero(needs_rows[: grid.size]).tolist():
            replica = other // grid.n_stages
            chosen = slice(None) if grid.n_replicas == 1 else np.flatnonzero(replicas == replica)
            with np.errstate(over="ignore"):
                block = {
                    n: np.asarray(fields[n][chosen], t.dtype) for n, t in wanted[other].items()
                }
            block[_POSITION] = positions[chosen] - bounds[replica]
            if other == rank:
                store(block)
            else:
                with lock:
                    outboxes[other].append(block)

    features, unseen = plan.scaling.schema.features, Counter[str]()
    checks = not shuffle or bool(plan.scaling.raw)  # `measure_moments` has checked the others.
    names = [_POSITION, *sorted({name for fields in wanted for name in fields})]
    step = most_rows = max(1, int(sizes.max()))
    if (limit := current_limit()) and exchange.size > 1:  # The outboxes must fit in memory.
        step = max(1, limit.n_bytes // PAGES_IN_LIMIT // (8 * sum(f.size for f in features) + 32))
    for first in range(0, most_rows, step):
        part = None if step >= most_rows else np.zeros(shard.n_rows, bool)
        if part is not None:
            part[first : first + step] = True
        unseen += shard.stream(features, functools.partial(route, first), part, finite=checks)
        while exchange.max(np.array([any(outboxes)]))[0]:
            sent = list(map(_take_message, outboxes))
            arrived = [exchange.all_to_all([m.get(n, np.empty(0)) for m in sent]) for n in names]
            for arrays in zip(*arrived, strict=True):
                if len(arrays[0]):
                    store(dict(zip(names, arrays, strict=True)))
    if pages:
        pages.move_from_slots(local.values())
    return cached or ReplicaRows(count, local, unseen)


def _take_message(outbox: list[dict[str, Array]]) -> dict[str, Array]:
    """Remove about `_MESSAGE_BYTES` of blocks from an outbox, and return them joined."""
    blocks: list[dict[str, Array]] = []
    size = 0
    while outbox and size < _MESSAGE_BYTES:
        blocks.append(outbox.pop())
        size += sum(array.nbytes for array in blocks[-1].values())
    return {name: np.concatenate([b[name] for b in blocks]) for name in blocks[0]} if blocks else {}


def permute(key: int, size: int, numbers: range) -> Ints:
    """Return where a seeded permutation of `range(size)` sends these numbers."""
    out = np.empty(len(numbers), np.int64)
    half_bits = max(1, (size - 1).bit_length() + 1 >> 1)
    table = np.empty(_ROUNDS << half_bits if len(out) > 1 << half_bits else 0, np.int64)
    _permute(key, size, half_bits, numbers.start, table, out)
    return out


@kernel
def _permute(
    key: int, size: int, half_bits: int, start: int, table: Out[Ints], out: Out[Ints]
) -> None:
    """A Feistel network permutes a power of 4. It is applied again until it lands in range.

    The hashes are looked up in `table`, unless that is empty: for a few numbers it would not pay.
    """
    mask = (1 << half_bits) - 1
    for i in range(len(table)):
        table[i] = hash64(key, i)
    for i in range(len(out)):
        number = start + i
        while True:
            left, right = number >> half_bits, number & mask
            for turn in range(_ROUNDS):
                at = right * _ROUNDS + turn
                noise = table[at] if len(table) else np.int64(hash64(key, at))
                left, right = right, left ^ (int(noise) & mask)
            number = left << half_bits | right
            if number < size:
                break
        out[i] = number
