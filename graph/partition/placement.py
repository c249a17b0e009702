"""Deciding which part each node belongs to. In a placed graph, the groups are part numbers."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from ...core.errors import GraphError, list_choices
from ..ir.graph import Graph
from ..ir.leaves import LeafOp
from ..ir.node import Operation, walk_from
from ..ir.scopes import update_attrs

_Graph = TypeVar("_Graph", bound=Graph)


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
