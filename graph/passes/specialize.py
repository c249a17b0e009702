"""Making a graph explicit for one set of shapes and one mode. Every backend starts from this."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ...core.errors import GraphError
from ..ir.evaluation import convert_number
from ..ir.inference import Types, blame
from ..ir.node import Operation, Output
from ..ir.op import Op
from ..ir.sources import Blank, Constant, RandomKey, Variable
from ..ir.states import StateTracker
from ..ir.types import TensorType
from ..ops.logic import cast
from ..symbol import Symbol, apply
from .rewrite import Rewriter, Rule, resubmit

#: Names that no user can give, since theirs are printable.
HIDDEN = "\0"
#: The attribute that marks a node of the backward pass.
BACKWARD = f"{HIDDEN}backward"
_Made: TypeAlias = dict[tuple[object, ...], Output]


@dataclass(frozen=True)
class Specialized:
    """Typed nodes, with no control edge, weak number, implicit cast or update in place."""

    values: Mapping[Operation, Sequence[Output]]
    #: An output of each stateful node, in the order in which they must run.
    effects: list[Output]
    #: The value that each updated variable has after the pass, by name.
    states: dict[str, Output]
    #: The variables that stand for random keys, and their streams.
    keys: dict[str, int]

    def find(self, value: Output) -> Output:
        return self.values[value.operation][value.index]


def specialize(
    nodes: Sequence[Operation], n_forward: int, types: Mapping[Operation, Types], is_train: bool
) -> Specialized:
    """The first `n_forward` nodes are the forward pass."""
    graph, tracker = Specialized({}, [], {}, {}), StateTracker(is_train)
    values: dict[Operation, Sequence[Output]] = graph.values  # type: ignore[assignment]
    rewriter = Rewriter([settle_inputs()], typed=True)
    pinned = [node.op.stream for node in nodes if isinstance(node.op, RandomKey)]
    streams = itertools.count(max((s for s in pinned if s is not None), default=-1) + 1)
    for position, node in enumerate(nodes):
        inputs = tuple(map(graph.find, tracker.resolve_inputs(node)))
        copy = node.derive(inputs, op=node.op.in_mode(is_train))
        copy.types = types[node]
        if position >= n_forward:
            copy.attrs = {**node.attrs, BACKWARD: ""}
        if isinstance(node.op, RandomKey):
            copy.op, copy.name = Variable((), "int64"), f"{HIDDEN}key{len(graph.keys)}"
            graph.keys[copy.name] = next(streams) if node.op.stream is None else node.op.stream
        values[node] = rewriter.rewrite(copy) if inputs else copy.outputs
        if node.op.stateful:
            graph.effects.append(values[node][0])
    graph.states.update({state.name: graph.find(new) for state, new in tracker.latest.items()})
    return graph


def settle_inputs() -> Rule:
    """Return the rule that casts operands, and cuts off inputs whose values are not read."""
    return functools.partial(_settle_inputs, {})


def _settle_inputs(made: _Made, node: Operation) -> Sequence[Output] | None:
    if node.types is None or not node.inputs:
        return None
    inputs = list(node.inputs)
    for i, dtype in _find_changes(node.op, tuple([source.type for source in inputs])):
        kind, op = inputs[i].type, inputs[i].operation.op
        if dtype is None:
            if not isinstance(op, Blank):
                key: tuple[object, ...] = (kind,)
                made[key] = inputs[i] = (
                    made.get(key) or apply(Blank(kind.sizes, kind.dtype)).heads[0]
                )
        elif kind.weak:
            key = op, dtype
            made[key] = inputs[i] = made.get(key) or _fix_number(node, op, dtype)
        else:
            inputs[i] = cast(Symbol(inputs[i]), dtype).heads[0]
    return None if tuple(inputs) == node.inputs else resubmit(node.derive(tuple(inputs)))


@functools.lru_cache(maxsize=4096)
def _find_changes(op: Op, types: tuple[TensorType, ...]) -> list[tuple[int, str | None]]:
    """Return the inputs that need another dtype, and with None, those that need no value."""
    n_read, changes = op.count_read(len(types)), list[tuple[int, str | None]]()
    for i, (kind, dtype) in enumerate(zip(types, op.operand_dtypes(*types), strict=True)):
        if i < n_read and (kind.weak or kind.dtype != dtype):
            changes.append((i, dtype))
        elif i >= n_read and kind.is_static:
            changes.append((i, None))
    return changes


def _fix_number(node: Operation, number: Op, dtype: str) -> Output:
    assert isinstance(number, Constant)
    try:
        return apply(Constant(convert_number(number.value, dtype))).heads[0]
    except GraphError as error:
        raise blame(node, [source.type for source in node.inputs], error) from None
