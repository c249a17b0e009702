"""Cutting a graph into consecutive stages of about equal cost."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import SettingError
from ..autodiff import backpropagate
from ..ir.inference import Types, infer_types
from ..ir.node import Operation, walk_from
from ..ir.scopes import isolated
from ..ir.sources import Source
from ..ir.types import DTYPES, FLOATS, PartialShape
from ..passes.backends import find_backend
from ..runtime.lowered import Lowered, lower
from ..symbol import Symbol, apply
from .placement import regroup, spread

#: The work of sending an element forwards and its gradient back, for each of the two stages.
_TRANSFER_WORK = 4


def balance(
    symbol: Symbol, n_stages: int, shapes: Mapping[str, PartialShape], weights: Sequence[str]
) -> list[int]:
    """Return the stage of each node, depth first. Costs include the gradients of `weights`."""
    nodes = walk_from(symbol.heads)
    ops = [node for node in nodes if not isinstance(node.op, Source)]
    if n_stages > max(len(ops), 1):
        raise SettingError(f"a graph of {len(ops)} op(s) cannot be cut into {n_stages} stages")
    if n_stages == 1:
        return [0] * len(nodes)
    positions = {node: i for i, node in enumerate(ops)}
    alone = spread(nodes, positions, 0)
    costs = _measure_ops(regroup(symbol, [str(alone[n]) for n in nodes]), len(ops), shapes, weights)
    crossing = _count_crossing(ops, alone, infer_types(nodes, shapes))
    starts = _choose_starts(costs, _TRANSFER_WORK * crossing, n_stages)
    return [int(np.searchsorted(starts, alone[node], "right")) for node in nodes]


def estimate_work(nodes: Sequence[Operation]) -> list[int]:
    """Return the work of each lowered node. One whose sizes depend on values counts as none."""
    return [
        node.op.estimate_work([v.type for v in node.inputs], node.types or ())
        if all(value.type.is_static for value in (*node.inputs, *node.outputs))
        else 0
        for node in nodes
    ]


def count_bytes(kind: Types) -> int:
    return sum(t.size * DTYPES[t.dtype].itemsize for t in kind if t.is_static)


def _measure_ops(
    apart: Symbol, n_ops: int, shapes: Mapping[str, PartialShape], weights: Sequence[str]
) -> Array:
    """Each op has a group of its own, which all that it is lowered to inherits."""
    early, late = _lower_both_passes(apart, shapes, weights).list_nodes()
    costs = np.zeros(n_ops)
    for node, work in zip(early + late, estimate_work(early + late), strict=True):
        costs[int(node.group or 0)] += work
    return costs


def _lower_both_passes(
    symbol: Symbol, shapes: Mapping[str, PartialShape], weights: Sequence[str]
) -> Lowered:
    nodes = walk_from(symbol.heads)
    types = infer_types(nodes, shapes)
    heads = [head for head in symbol.heads if types[head.operation][head.index].dtype in FLOATS]
    targets = [node.output(0) for node in nodes if node.is_variable and node.name in weights]
    with isolated():
        seeds = [apply("broadcast_like", 1, head) for head in heads]
        found = [g.as_output for g in backpropagate(heads, seeds, targets, {}) if g is not None]
        every = walk_from([*symbol.heads, *found])
        forward, backward = (
            {str(i): v for i, v in enumerate(own)} for own in (symbol.heads, found)
        )
        types = infer_types(every, shapes)
        return lower(forward, backward, every, len(nodes), types, True, find_backend(None))


def _count_crossing(
    ops: Sequence[Operation], positions: Mapping[Operation, int], types: Mapping[Operation, Types]
) -> Array:
    """Return the elements that would cross a cut before each op, and after the last."""
    last = {source: positions[node] for node in ops for source in node.inputs}
    changes = np.zeros(len(ops) + 2)
    for (node, index), reader in last.items():
        kind = types[node][index]
        changes[[positions[node] + 1]] += kind.size if kind.is_static else 0
        changes[[reader + 1]] -= kind.size if kind.is_static else 0
    return np.cumsum(changes)[:-1]


def _choose_starts(costs: Array, tolls: Array, n_stages: int) -> list[int]:
    """Return where the stages after the first begin, so that the dearest is as cheap as can be."""
    before = np.concatenate([[0], np.cumsum(costs)])
    best, choices = before + tolls, []
    best[0] = np.inf
    for _ in range(1, n_stages):
        following, choice = np.full(len(best), np.inf), np.zeros(len(best), int)
        for stop in range(1, len(best)):
            own = before[stop] - before[:stop] + tolls[:stop] + tolls[stop]
            dearest = np.maximum(best[:stop], own)
            choice[stop] = dearest.argmin()
            following[stop] = dearest[choice[stop]]
        best = following
        choices.append(choice)
    starts = [len(costs)]
    for choice in reversed(choices):
        starts.append(int(choice[starts[-1]]))
    return starts[:0:-1]
