"""Fusing chains of elementwise nodes into "fused" nodes, each of which runs as one loop.

Going backwards, a node joins the group of the consumer that runs first. A group runs where its last
member stood, so every other consumer comes later, and no cycle can arise.
"""

import collections
from collections.abc import Sequence

from ..ir.leaves import Constant
from ..ir.node import Operation, Output, walk, walk_from
from ..ir.op import make_op
from .rewrite import find_pinned, relink
from .specialize import BACKWARD

#: Longer loops compile slowly, and run out of registers.
_MAX_MEMBERS = 32


def fuse(heads: Sequence[Output]) -> list[Output]:
    """Return the graph with its elementwise chains fused.

    Without types, sizes may differ, so a node joins a group only if nothing outside reads it.
    """
    nodes = walk_from(heads)
    is_typed = all(node.types is not None for node in nodes)
    pinned, head_nodes = find_pinned(nodes, is_typed), {head.operation for head in heads}
    positions = {node: i for i, node in enumerate(nodes)}
    # A group is known by its last member. Every node is in one, most of them alone.
    consumers: dict[Operation, set[Operation]] = collections.defaultdict(set)
    groups: dict[Operation, list[Operation]] = {}
    escaping = set()
    for node in reversed(nodes):
        root = node
        if node not in pinned and _is_fusable(node):
            first = min(consumers[node], key=positions.__getitem__, default=None)
            escapes = node in head_nodes or len(consumers[node]) > 1
            if first in groups and _can_join(node, groups[first]) and (is_typed or not escapes):
                root = first
            groups.setdefault(root, []).append(node)
            if escapes or root is node:
                escaping.add(node)
        for source in node.inputs:
            consumers[source.operation].add(root)

    inner = {node for members in groups.values() for node in members[1:]}
    replacements: dict[Operation, Sequence[Output]] = {}
    for node in nodes:
        if len(groups.get(node, ())) > 1:
            _fuse_group(node, set(groups[node]), escaping, replacements)
        elif node not in inner:
            replacements[node] = relink(node, replacements).outputs
    return [replacements[node][index] for node, index in heads]


def _is_fusable(node: Operation) -> bool:
    if not node.op.is_elementwise or node.op.states or node.op.in_mode(True) is not node.op:
        return False
    if node.types is None:
        return node.op.can_fuse(None)
    is_static = all(value.type.is_static for value in (*node.inputs, *node.outputs))
    return is_static and node.op.can_fuse([source.type.dtype for source in node.inputs])


def _can_join(node: Operation, members: Sequence[Operation]) -> bool:
    root = members[0]
    return (
        len(members) < _MAX_MEMBERS
        and (node.group, BACKWARD in node.attrs) == (root.group, BACKWARD in root.attrs)
        and (node.types is None or node.outputs[0].type.shape == root.outputs[0].type.shape)
    )


def _fuse_group(
    root: Operation,
    members: set[Operation],
    escaping: set[Operation],
    replacements: dict[Operation, Sequence[Output]],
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
    steps = [(node.op, [numbers[source] for source in node.inputs]) for node, _ in inside]
    results = [value for value in inside if value.operation in escaping]
    params = {"arity": len(inputs), "steps": steps, "results": [numbers[v] for v in results]}
    op = make_op("fused", params)
    fused = root.copy_with(tuple(replacements[node][index] for node, index in inputs), op=op)
    fused.num_outputs = len(results)
    fused.types = root.types and tuple(value.type for value in results)
    for value, output in zip(results, fused.outputs, strict=True):
        replacements[value.operation] = [output]
