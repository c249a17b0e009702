"""Deciding which part each node belongs to: by its group, or by balancing the cost of stages.

In a placed graph, the groups are part numbers.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError, SettingError, list_choices
from ..ir.graph import Graph
from ..ir.inference import Types, infer_types
from ..ir.leaves import LeafOp
from ..ir.node import Operation, add_node, walk_from
from ..ir.scopes import isolated, update_attrs
from ..ir.shapes import PartialShape
from ..ir.types import FLOATS
from ..passes.autodiff import backpropagate
from ..passes.backends import find_backend
from ..runtime.lowered import lower

_Graph = TypeVar("_Graph", bound=Graph)
#: The work of sending an element forwards and its gradient back, for each of the two stages.
_TRANSFER_WORK = 4


def list_groups(graph: Graph) -> list[str]:
    """Return the placement groups, in the order in which their first ops run."""
    nodes = sorted(walk_from(graph.heads), key=lambda node: isinstance(node.op, LeafOp))
    return list(dict.fromkeys(node.group for node in nodes if node.group is not None))


def place_groups(graph: _Graph, parts: Mapping[str, int]) -> _Graph:
    """Return a placed copy, given the part of each group."""
    nodes = walk_from(graph.heads)
    assigned = {}
    for node in nodes:
        if node.group is not None:
            if node.group not in parts:
                raise GraphError(
                    f"{node} is in the group {node.group!r}, which group2ctx lacks; "
                    f"{list_choices(node.group, map(str, parts))}"
                )
            assigned[node] = parts[node.group]
    node_parts = propagate_parts(nodes, assigned, min(parts.values()))
    _colocate_accumulators(nodes, node_parts)
    return regroup(graph, [str(node_parts[node]) for node in nodes])


def regroup(graph: _Graph, groups: Sequence[str]) -> _Graph:
    """Return a copy whose nodes, depth first, are in these groups."""
    copy = graph.copy()
    for node, group in zip(walk_from(copy.heads), groups, strict=True):
        node.attrs = update_attrs(node.attrs, {"ctx_group": group})
    return copy


def propagate_parts(
    nodes: Sequence[Operation], assigned: Mapping[Operation, int], default: int
) -> dict[Operation, int]:
    """Return every node's part, given some.

    A node that is not assigned follows its first assigned input, or else its first consumer.
    """
    parts = dict(assigned)
    for node in nodes:
        placed = (parts[source] for source, _ in node.inputs if source in parts)
        if node not in parts and (part := next(placed, None)) is not None:
            parts[node] = part
    consumer_parts: dict[Operation, int] = {}
    for node in reversed(nodes):
        part = parts.setdefault(node, consumer_parts.get(node, default))
        consumer_parts.update((source, part) for source, _ in node.inputs)
    return parts


def _colocate_accumulators(nodes: Sequence[Operation], parts: dict[Operation, int]) -> None:
    """Move all the ops of an accumulator to the part of its first op other than an add."""
    users = [node for node in nodes if node.op.uses_accumulators]
    owners: dict[str, int] = {}
    for node in sorted(users, key=lambda node: node.op.name == "accumulator_add"):
        names = node.op.list_accumulators()
        candidates = {owners[name] for name in names if name in owners} or {parts[node]}
        if len(candidates) > 1:
            raise GraphError(f"{node} uses accumulators of several places; use an op for each")
        parts[node] = candidates.pop()
        owners |= dict.fromkeys(names, parts[node])


def balance_stages(
    graph: Graph, n_stages: int, shapes: Mapping[str, PartialShape], weights: Sequence[str]
) -> list[int]:
    """Return the stage of each node, depth first. Costs include the gradients of `weights`."""
    nodes = walk_from(graph.heads)
    ops = [node for node in nodes if not isinstance(node.op, LeafOp)]
    if n_stages > max(len(ops), 1):
        raise SettingError(f"a graph of {len(ops)} op(s) cannot be cut into {n_stages} stages")
    if n_stages == 1:
        return [0] * len(nodes)
    positions = {node: i for i, node in enumerate(ops)}
    op_numbers = propagate_parts(nodes, positions, 0)
    numbered = regroup(graph, [str(op_numbers[node]) for node in nodes])
    costs = _measure_ops(numbered, len(ops), shapes, weights)
    crossing = _count_crossing(ops, op_numbers, infer_types(nodes, shapes))
    starts = _choose_starts(costs, _TRANSFER_WORK * crossing, n_stages)
    return [int(np.searchsorted(starts, op_numbers[node], "right")) for node in nodes]


def estimate_work(nodes: Sequence[Operation]) -> list[int]:
    """Return the work of each lowered node. One whose sizes depend on values counts as none."""
    return [
        node.op.estimate_work([v.type for v in node.inputs], node.types or ())
        if all(value.type.is_static for value in (*node.inputs, *node.outputs))
        else 0
        for node in nodes
    ]


def count_bytes(types: Types) -> int:
    """Return the total size of those of the values whose shapes are static."""
    return sum(t.nbytes for t in types if t.is_static)


def _measure_ops(
    graph: Graph, n_ops: int, shapes: Mapping[str, PartialShape], weights: Sequence[str]
) -> Array:
    """Return each op's work. Its group is its number, which all that it is lowered to inherits."""
    nodes = walk_from(graph.heads)
    types = infer_types(nodes, shapes)
    heads = [head for head in graph.heads if types[head.operation][head.index].dtype in FLOATS]
    targets = [node.output(0) for node in nodes if node.is_variable and node.name in weights]
    with isolated():
        ones = [add_node("broadcast_like", 1, head)[0] for head in heads]
        gradients = [g for g in backpropagate(heads, ones, targets) if g is not None]
    forward = {str(i): head for i, head in enumerate(graph.heads)}
    backward = {str(i): gradient for i, gradient in enumerate(gradients)}
    types = infer_types(walk_from([*graph.heads, *gradients]), shapes)
    lowered = lower(forward, backward, types, is_train=True, backend=find_backend(None))
    nodes = [node for one_pass in lowered.list_nodes() for node in one_pass]
    return np.bincount([int(node.group or 0) for node in nodes], estimate_work(nodes), n_ops)


def _count_crossing(
    ops: Sequence[Operation], positions: Mapping[Operation, int], types: Mapping[Operation, Types]
) -> Array:
    """Return the elements that would cross a cut before each op, and after the last."""
    last = {source: positions[node] for node in ops for source in node.inputs}
    changes = np.zeros(len(ops) + 2)
    for (node, index), reader in last.items():
        if (value_type := types[node][index]).is_static:
            changes[positions[node] + 1] += value_type.size
            changes[reader + 1] -= value_type.size
    return np.cumsum(changes)[:-1]


def _choose_starts(costs: Array, transfer_costs: Array, n_stages: int) -> list[int]:
    """Return where the stages after the first begin, so that the slowest is as fast as can be."""
    cumulative = np.concatenate([[0], np.cumsum(costs)])
    best, choices = cumulative + transfer_costs, []
    best[0] = np.inf
    for _ in range(1, n_stages):
        following, choice = np.full(len(best), np.inf), np.zeros(len(best), int)
        for stop in range(1, len(best)):
            work = cumulative[stop] - cumulative[:stop]
            stage_costs = work + transfer_costs[:stop] + transfer_costs[stop]
            slowest = np.maximum(best[:stop], stage_costs)
            choice[stop] = slowest.argmin()
            following[stop] = slowest[choice[stop]]
        best = following
        choices.append(choice)
    starts = [len(costs)]
    for choice in reversed(choices):
        starts.append(int(choice[starts[-1]]))
    return starts[:0:-1]
