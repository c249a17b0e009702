"""Deciding which part each node belongs to. A placed graph has part numbers for its groups."""

from collections.abc import Mapping, Sequence

from ...core.errors import GraphError, list_choices
from ..ir.node import Operation, walk_from
from ..ir.scopes import update_attrs
from ..ir.sources import Source
from ..symbol import Symbol


def list_groups(symbol: Symbol) -> list[str]:
    """Return the placement groups, in the order in which their first ops run."""
    nodes = sorted(walk_from(symbol.heads), key=lambda node: isinstance(node.op, Source))
    return list(dict.fromkeys(node.group for node in nodes if node.group is not None))


def place(symbol: Symbol, parts: Mapping[str, int]) -> Symbol:
    """Return a placed copy, given the part of each group."""
    nodes = walk_from(symbol.heads)
    known = {}
    for node in nodes:
        if node.group is not None:
            if node.group not in parts:
                raise GraphError(
                    f"{node} is in the group {node.group!r}, which group2ctx lacks; "
                    f"{list_choices(node.group, map(str, parts))}"
                )
            known[node] = parts[node.group]
    found = spread(nodes, known, min(parts.values()))
    _gather_accumulators(nodes, found)
    return regroup(symbol, [str(found[node]) for node in nodes])


def regroup(symbol: Symbol, groups: Sequence[str]) -> Symbol:
    """Return a copy whose nodes, depth first, are in these groups."""
    copy = symbol.copy()
    for node, group in zip(walk_from(copy.heads), groups, strict=True):
        node.attrs = update_attrs(node.attrs, {"ctx_group": group})
    return copy


def spread(
    nodes: Sequence[Operation], known: Mapping[Operation, int], default: int
) -> dict[Operation, int]:
    """A node that is not placed follows its first placed input, or else its first consumer."""
    parts = dict(known)
    for node in nodes:
        placed = (parts[source] for source, _ in node.inputs if source in parts)
        if node not in parts and (part := next(placed, None)) is not None:
            parts[node] = part
    wanted: dict[Operation, int] = {}
    for node in reversed(nodes):
        part = parts.setdefault(node, wanted.get(node, default))
        wanted.update((source, part) for source, _ in node.inputs)
    return parts


def _gather_accumulators(nodes: Sequence[Operation], parts: dict[Operation, int]) -> None:
    """An accumulator is in one place: that of its first op other than an add. Rows travel to it."""
    users = [node for node in nodes if node.op.uses_accumulators]
    homes: dict[str, int] = {}
    for node in sorted(users, key=lambda node: node.op.name == "accumulator_add"):
        names = node.op.list_accumulators()
        found = {homes[name] for name in names if name in homes} or {parts[node]}
        if len(found) > 1:
            raise GraphError(f"{node} uses accumulators of several places; use an op for each")
        parts[node] = found.pop()
        homes |= dict.fromkeys(names, parts[node])
