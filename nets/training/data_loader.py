"""Moving the rows of every shard, as a network's inputs, to the workers that will use them."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ...accumulators.exchange import Exchange
from ...core.cpu.jit import Array, Floats2, Ints
from ...core.hashing import derive_key
from ...graph.ir.types import TensorType
from ...tables.shards.shard import Shard
from ..model.scaling import LABEL, WEIGHT
from ..planning.grid import share
from ..planning.plan import Plan
from .shuffling import permute

#: The labels and the weights as they were, for the metrics.
TRUTH, MASS = "truth", "mass"
_PLACE = "place"
_MESSAGE_BYTES = 8 << 20


@dataclass(frozen=True)
class Rows:
    """A replica's rows of one table. A stage has only the fields that it needs."""

    count: int
    fields: Mapping[str, Array]
    #: The categories of this rank's shard that training did not see.
    unseen: Counter[str]


def deal_into_lanes(plan: Plan, shard: Shard, exchange: Exchange, held: Rows | None) -> Rows:
    """A replica's lanes lie one after the other."""
    batching, grid = plan.batching, plan.grid
    n_rows, n_lanes = batching.n_rows, batching.n_lanes
    starts = np.cumsum([0, *(batching.count_before(lane, n_rows) for lane in range(n_lanes))])
    key = derive_key(plan.seed, "lanes")

    def find_places(ids: range) -> Ints:
        turns, lanes = np.divmod(permute(key, n_rows, ids), n_lanes)
        places: Ints = starts[lanes] + turns
        return places

    firsts = [starts[grid.find_lanes(replica).start] for replica in range(grid.n_replicas)]
    return _deal(plan, shard, exchange, held, find_places, lambda _: np.array([*firsts, n_rows]))


def deal_in_order(plan: Plan, shard: Shard, exchange: Exchange, held: Rows | None) -> Rows:
    def find_bounds(n_rows: int) -> Ints:
        count = plan.grid.n_replicas
        return np.array([0, *(share(n_rows, replica, count).stop for replica in range(count))])

    return _deal(
        plan, shard, exchange, held, lambda ids: np.arange(ids.start, ids.stop), find_bounds
    )


def _list_fields(plan: Plan, stage: int, is_weighted: bool) -> dict[str, TensorType]:
    fields = {name: plan.inputs[name] for name in sorted(plan.reads[stage])}
    if stage == plan.scoring_stage:
        fields[TRUTH] = TensorType((len(plan.scaling.schema.target.labels),), "float64")
        if is_weighted:
            fields[MASS] = TensorType((), "float64")
    return fields


def _deal(
    plan: Plan,
    shard: Shard,
    exchange: Exchange,
    held: Rows | None,
    find_places: Callable[[range], Ints],
    find_bounds: Callable[[int], Ints],
) -> Rows:
    """Each row has a place, and replica `r` gets the places from `bounds[r]` to `bounds[r + 1]`.

    A rank that still has its rows, `held`, only reads its shard for those that have not.
    """
    grid, rank = plan.grid, exchange.rank
    sizes, is_needy = np.transpose(exchange.gather(np.array([shard.n_rows, held is None])))
    if held is not None and not is_needy.any():
        return held
    first_id, bounds = int(sizes[:rank].sum()), find_bounds(int(sizes.sum()))
    targets = shard.read_targets(plan.scaling.schema.target)
    labels, weights = targets.labels, targets.weights
    wanted = [
        _list_fields(plan, other % grid.n_stages, weights is not None)
        if other < grid.size and is_needy[other]
        else {}
        for other in range(exchange.size)
    ]
    count = int(np.diff(bounds)[rank // grid.n_stages]) if rank < grid.size else 0
    own = {name: np.zeros((count, *t.sizes), t.dtype) for name, t in wanted[rank].items()}
    outboxes: list[list[dict[str, Array]]] = [[] for _ in wanted]
    lock = threading.Lock()

    def keep(block: Mapping[str, Array]) -> None:
        for name, array in own.items():
            array[block[_PLACE]] = block[name]

    def sort_out(start: int, values: Floats2) -> None:
        rows = slice(start, start + values.shape[1])
        fields = plan.scaling.encode(values)
        scaled = plan.scaling.scale_labels(labels[:, rows])
        fields |= {TRUTH: labels[:, rows].T, LABEL: scaled.T if len(scaled) > 1 else scaled[0]}
        mass = np.ones(values.shape[1]) if weights is None else weights[rows]
        fields |= {MASS: mass, WEIGHT: mass / (plan.mean_weight or 1.0)}
        places = find_places(range(first_id + rows.start, first_id + rows.stop))
        replicas = np.searchsorted(bounds, places, "right") - 1
        for other in np.flatnonzero(is_needy[: grid.size]).tolist():
            replica = other // grid.n_stages
            chosen = slice(None) if grid.n_replicas == 1 else np.flatnonzero(replicas == replica)
            with np.errstate(over="ignore"):
                block = {n: fields[n][chosen].astype(t.dtype) for n, t in wanted[other].items()}
            block[_PLACE] = places[chosen] - bounds[replica]
            if other == rank:
                keep(block)
            else:
                with lock:
                    outboxes[other].append(block)

    unseen = shard.stream(plan.scaling.schema.features, sort_out, finite=True)
    names = [_PLACE, *sorted({name for fields in wanted for name in fields})]
    while exchange.max(np.array([any(outboxes)]))[0]:
        parcels = list(map(_take_message, outboxes))
        nothing = np.empty(0)
        arrived = [
            exchange.all_to_all([parcel.get(n, nothing) for parcel in parcels]) for n in names
        ]
        for arrays in zip(*arrived, strict=True):
            if len(arrays[0]):
                keep(dict(zip(names, arrays, strict=True)))
    return held or Rows(count, own, unseen)


def _take_message(outbox: list[dict[str, Array]]) -> dict[str, Array]:
    blocks: list[dict[str, Array]] = []
    size = 0
    while outbox and size < _MESSAGE_BYTES:
        blocks.append(outbox.pop())
        size += sum(array.nbytes for array in blocks[-1].values())
    return {
        name: np.concatenate([b[name] for b in blocks]) for name in (blocks[0] if blocks else ())
    }
