"""Gathering elementwise nodes into `Fused` ones.

Going backwards, a node joins the group of the consumer that runs first. A group runs where its last
member stood, so every other consumer comes later, and no cycle can arise.
"""

import collections
from collections.abc import Sequence

from ..ir.node import Operation, Output, walk, walk_from
from ..ir.op import Op
from ..ir.sources import Constant
from ..ops.elementwise import ElementwiseOp
from ..ops.fused import Fused
from ..symbol import Symbol
from .rewrite import find_pinned, relink
from .specialize import BACKWARD

#: Longer loops compile slowly, and run out of registers.
_MAX_MEMBERS = 32


def fuse(symbol: Symbol) -> Symbol:
    """Without types, sizes may differ, so only values that a group keeps to itself can join it."""
    nodes = walk_from(symbol.heads)
    is_typed = all(node.types is not None for node in nodes)
    pinned, heads = find_pinned(nodes, is_typed), {head.operation for head in symbol.heads}
    positions = {node: i for i, node in enumerate(nodes)}
    # A group is known by its last member. Every node is in one, most of them alone.
    users: dict[Operation, set[Operation]] = collections.defaultdict(set)
    groups: dict[Operation, list[Operation]] = {}
    shared = set()
    for node in reversed(nodes):
        root = node
        if node not in pinned and _is_fusable(node):
            first = min(users[node], key=positions.__getitem__, default=None)
            is_shared = node in heads or len(users[node]) > 1
            if first in groups and _can_join(node, groups[first]) and (is_typed or not is_shared):
                root = first
            groups.setdefault(root, []).append(node)
            if is_shared or root is node:
                shared.add(node)
        for source in node.inputs:
            users[source.operation].add(root)

    inner = {node for members in groups.values() for node in members[1:]}
    moved: dict[Operation, Sequence[Output]] = {}
    for node in nodes:
        if len(groups.get(node, ())) > 1:
            _build(node, set(groups[node]), shared, moved)
        elif node not in inner:
            moved[node] = relink(node, moved).outputs
    return Symbol([moved[node][index] for node, index in symbol.heads], symbol.backend)


def _is_fusable(node: Operation) -> bool:
    if not isinstance(node.op, ElementwiseOp) or node.op.states:
        return False
    if node.op.in_mode(True) is not node.op:
        return False
    if node.types is None:
        return True
    types = [source.type for source in node.inputs]
    is_static = all(kind.is_static for kind in (*types, *node.types))
    return is_static and node.op.find_formula((), [kind.dtype for kind in types]) is not None


def _can_join(node: Operation, members: Sequence[Operation]) -> bool:
    root = members[0]
    return (
        len(members) < _MAX_MEMBERS
        and (node.group, BACKWARD in node.attrs) == (root.group, BACKWARD in root.attrs)
        and (node.types is None or node.outputs[0].type.shape == root.outputs[0].type.shape)
    )


def _build(
    root: Operation,
    members: set[Operation],
    shared: set[Operation],
    moved: dict[Operation, Sequence[Output]],
) -> None:
    """Inputs keep their depth-first order, so the graph's arguments and effects keep theirs."""

    def is_step(value: Output) -> bool:
        op = value.operation.op
        return value.operation in members or (isinstance(op, Constant) and op.weak)

    def edges(value: Output) -> Sequence[Output]:
        return value.operation.inputs if value.operation in members else ()

    values: list[Output] = walk(root.outputs, edges=edges)  # type: ignore[arg-type,assignment]
    inputs, inside = [v for v in values if not is_step(v)], list(filter(is_step, values))
    numbers = {value: i for i, value in enumerate(inputs + inside)}
    steps: list[tuple[Op, tuple[int, ...]]] = [
        (node.op, tuple(numbers[source] for source in node.inputs)) for node, _ in inside
    ]
    results = [value for value in inside if value.operation in shared]
    op = Fused(len(inputs), tuple(steps), tuple(numbers[value] for value in results))
    fused = root.derive(tuple(moved[node][index] for node, index in inputs), op=op)
    fused.num_outputs = len(results)
    fused.types = root.types and tuple(value.type for value in results)
    for value, output in zip(results, fused.outputs, strict=True):
        moved[value.operation] = [output]
