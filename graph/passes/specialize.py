"""Specialising a graph to one set of shapes and one mode. Every backend starts from this."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ...core.errors import GraphError
from ..ir.evaluation import convert_number
from ..ir.inference import Types, annotate_error
from ..ir.leaves import Constant, Placeholder, RandomKey, Variable
from ..ir.node import Operation, Output, add_node
from ..ir.op import BaseOp, make_op
from ..ir.types import TensorType
from .rewrite import resubmit, rewrite_node

#: The prefix of names that no user can give, since theirs are printable.
HIDDEN = "\0"
#: The attribute that marks a node of the backward pass.
BACKWARD = f"{HIDDEN}backward"
_LeafCache: TypeAlias = dict[tuple[object, ...], Output]


class StateTracker:
    """Follows the updates of variables through one pass, to say which value each node sees.

    A node reads a variable as it was when the pass began, so no order of nodes can change a
    gradient. There are two exceptions. An op that updates it goes on from the update before, and a
    node with an update among its control inputs reads what that update made.
    """

    def __init__(self, is_train: bool) -> None:
        self._is_train = is_train
        #: Each updated variable's newest value. It is an extra output of the node that made it.
        self.latest: dict[Operation, Output] = {}
        self._positions: dict[Operation, int] = {}

    def resolve_inputs(self, node: Operation) -> tuple[Output, ...]:
        """Return what the node reads, and note what it writes. Call it once per node, in order."""
        if not node.op.states and not node.control_inputs:
            return node.inputs
        updated: dict[Operation, Output] = {}
        for earlier in sorted(node.control_inputs, key=lambda n: self._positions.get(n, -1)):
            updated |= self._list_updates(earlier)
        inputs = tuple(
            (self.latest if name in node.op.states else updated).get(source.operation, source)
            for name, source in zip(node.input_names, node.inputs, strict=True)
        )
        self._positions[node] = len(self._positions)
        self.latest |= self._list_updates(node)
        return inputs

    def _list_updates(self, node: Operation) -> dict[Operation, Output]:
        if not node.op.in_mode(self._is_train).updates_states():
            return {}
        return {s: Output(node, i) for i, s in enumerate(node.list_states(), node.num_outputs)}


@dataclass(frozen=True)
class Specialized:
    """A typed graph with no control edge, weak number, implicit cast or update in place."""

    #: The values that stand for the outputs of each original node.
    values: dict[Operation, Sequence[Output]]
    #: An output of each stateful node, in the order in which they must run.
    effects: list[Output]
    #: The value that each updated variable has after the pass, by name.
    states: dict[str, Output]
    #: The variables that stand for random keys, and their streams.
    random_keys: dict[str, int]

    def find(self, value: Output) -> Output:
        return self.values[value.operation][value.index]


def specialize(
    nodes: Sequence[Operation], n_forward: int, types: Mapping[Operation, Types], is_train: bool
) -> Specialized:
    """Return a specialised copy of `nodes`, of which the first `n_forward` are the forward pass."""
    graph, tracker = Specialized({}, [], {}, {}), StateTracker(is_train)
    rules = [functools.partial(coerce_inputs, {})]
    chosen_streams = [node.op.stream for node in nodes if isinstance(node.op, RandomKey)]
    streams = itertools.count(max((s for s in chosen_streams if s is not None), default=-1) + 1)
    for position, node in enumerate(nodes):
        inputs = tuple(map(graph.find, tracker.resolve_inputs(node)))
        copy = node.copy_with(inputs, op=node.op.in_mode(is_train))
        copy.types = types[node]
        if position >= n_forward:
            copy.attrs = {**node.attrs, BACKWARD: ""}
        if isinstance(node.op, RandomKey):
            copy.op, copy.name = Variable((), "int64"), f"{HIDDEN}key{len(graph.random_keys)}"
            stream = next(streams) if node.op.stream is None else node.op.stream
            graph.random_keys[copy.name] = stream
        graph.values[node] = rewrite_node(copy, rules, is_typed=True) if inputs else copy.outputs
        if node.op.stateful:
            graph.effects.append(graph.values[node][0])
    graph.states.update({state.name: graph.find(new) for state, new in tracker.latest.items()})
    return graph


def coerce_inputs(cache: _LeafCache, node: Operation) -> Sequence[Output] | None:
    """The rule that casts operands, and cuts off inputs whose values are not read."""
    if node.types is None or not node.inputs:
        return None
    inputs = list(node.inputs)
    for i, dtype in _find_changes(node.op, tuple([source.type for source in inputs])):
        t, op = inputs[i].type, inputs[i].operation.op
        if dtype is None:
            if not isinstance(op, Placeholder):
                key: tuple[object, ...] = (t,)
                placeholder = cache.get(key) or add_node(Placeholder(t.sizes, t.dtype))[0]
                cache[key] = inputs[i] = placeholder
        elif t.weak:
            key = op, dtype
            cache[key] = inputs[i] = cache.get(key) or _cast_number(node, op, dtype)
        else:
            inputs[i] = add_node(make_op("cast", {"to": dtype}), inputs[i])[0]
    return None if tuple(inputs) == node.inputs else resubmit(node.copy_with(tuple(inputs)))


@functools.lru_cache(maxsize=4096)
def _find_changes(op: BaseOp, types: tuple[TensorType, ...]) -> list[tuple[int, str | None]]:
    """Return the inputs that need another dtype, and with None, those that need no value."""
    n_read, changes = op.count_read(len(types)), list[tuple[int, str | None]]()
    for i, (value_type, dtype) in enumerate(zip(types, op.operand_dtypes(*types), strict=True)):
        if i < n_read and (value_type.weak or value_type.dtype != dtype):
            changes.append((i, dtype))
        elif i >= n_read and value_type.is_static:
            changes.append((i, None))
    return changes


def _cast_number(node: Operation, number: BaseOp, dtype: str) -> Output:
    assert isinstance(number, Constant)
    try:
        return add_node(Constant(convert_number(number.value, dtype)))[0]
    except GraphError as error:
        raise annotate_error(node, [source.type for source in node.inputs], error) from None
