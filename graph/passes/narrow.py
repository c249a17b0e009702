"""Skipping the positions of a sequence that nothing reads, as when only the first token counts.

It changes what dropout draws, so it is applied before a graph is differentiated, and only once.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ..ir.inference import Types
from ..ir.node import Operation, Output, add_node, walk_from
from ..ir.op import make_op
from .rewrite import relink

#: A slice's (axis, start, stop, step), with the axis counted from the end.
_Cut: TypeAlias = tuple[Any, ...]


def narrow(
    heads: Sequence[Output], needed: Sequence[Output], types: Mapping[Operation, Types]
) -> list[Output]:
    """Move slices of one position up through the ops of which nothing else is `needed`."""
    demands: dict[Operation, set[_Cut | None]] = collections.defaultdict(set)
    for head in needed:
        demands[head.operation].add(None)
    #: The nodes that are moved through or are such a slice, with the inputs that are cut.
    cuts: dict[Operation, tuple[_Cut, list[int]]] = {}
    for node in reversed(walk_from(needed)):
        own, (demand, *others) = _read_slice(node, types), demands[node]
        if own:
            cuts[node] = own, [0]
        elif demand and not others and (inputs := _list_cut_inputs(node, demand[0], types)):
            cuts[node] = demand, inputs
        cut, inputs = cuts.get(node, (None, []))
        for i, source in enumerate(node.inputs):
            demands[source.operation].add(cut if i in inputs else None)

    whole: dict[Operation, Sequence[Output]] = {}
    parts: dict[Operation, Output] = {}
    for node in walk_from(heads):
        whole[node] = (copy := relink(node, whole)).outputs
        if node not in cuts:
            continue
        (cut, inputs), sources = cuts[node], list(copy.inputs)
        for i in inputs:
            part = parts.get(node.inputs[i].operation)
            sources[i] = part or add_node(make_op("slice", {"ranges": [cut]}), sources[i])[0]
        if node.op.name == "slice":
            whole[node] = sources
        else:
            is_copy = node.op.name == "reshape"
            parts[node] = sources[0] if is_copy else copy.copy_with(tuple(sources)).output(0)
    return [whole[node][index] for node, index in heads]


def _find_shape(value: Output, types: Mapping[Operation, Types]) -> Any:
    return types[value.operation][value.index].shape or ()


def _read_slice(node: Operation, types: Mapping[Operation, Types]) -> _Cut | None:
    """Return the cut of a slice that takes one position of an inner axis."""
    ranges: Any = node.op.params()["ranges"] if node.op.name == "slice" else ()
    if len(ranges) != 1:
        return None
    shape = _find_shape(node.output(0), types)
    axis = ranges[0][0] % len(shape)
    is_inner = 0 < axis < len(shape) - 1 and shape[axis] == 1
    return (axis - len(shape), *ranges[0][1:]) if is_inner else None


def _list_cut_inputs(node: Operation, axis: int, types: Mapping[Operation, Types]) -> list[int]:
    """Return the inputs that have the axis, if the op treats each position along it alone."""
    name, params = node.op.name, node.op.params()
    if node.num_outputs > 1 or not node.inputs:
        return []
    shape, shapes = _find_shape(node.output(0), types), [_find_shape(x, types) for x in node.inputs]
    if node.op.is_elementwise and name != "broadcast_to":
        return [i for i, s in enumerate(shapes) if len(s) >= -axis and s[axis] == shape[axis]]
    is_by_position = name in ("identity", "dropout", "dense", "layer_norm", "stop_gradient")
    is_by_position &= params.keys().isdisjoint({"flatten", "axis"})
    return [0] if is_by_position or (name == "reshape" and shapes[0] == shape) else []
