"""A graph as the passes leave it: typed values, and what each pass does with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from ..ir.inference import Types
from ..ir.node import Operation, Output, walk, walk_from
from ..passes.backends import Backend, Transform, run_transforms
from ..passes.specialize import specialize
from ..symbol import Symbol


class Pass(NamedTuple):
    #: An output of each node that must run, in order.
    effects: list[Output]
    #: The value that ends up in each array, by the array's name.
    writes: dict[str, Output]

    @property
    def heads(self) -> list[Output]:
        return [*self.effects, *self.writes.values()]


@dataclass(frozen=True)
class Lowered:
    """It can be sent to a worker, and takes the classes of its ops along."""

    forward: Pass
    backward: Pass
    #: The variables that stand for random keys, and their streams.
    keys: dict[str, int]
    backend: Backend

    def list_nodes(self) -> tuple[list[Operation], list[Operation]]:
        """Return the nodes of the forward pass, and the others, each in running order."""
        early = walk_from(self.forward.heads)
        return early, walk((head.operation for head in self.backward.heads), skip=set(early))

    def list_variables(self) -> dict[str, Output]:
        early, late = self.list_nodes()
        return {node.name: node.outputs[0] for node in early + late if node.is_variable}

    def transform(self, transforms: Sequence[Transform]) -> Self:
        heads = self.forward.heads + self.backward.heads
        return self._on(run_transforms(Symbol(heads), transforms).heads) if heads else self

    def _on(self, heads: Sequence[Any]) -> Self:
        rest = iter(heads)
        forward, backward = (
            Pass([next(rest) for _ in own.effects], {name: next(rest) for name in own.writes})
            for own in (self.forward, self.backward)
        )
        return replace(self, forward=forward, backward=backward)

    def __reduce__(self) -> tuple[Any, ...]:
        """Nodes go as a flat list, since pickle would recurse along a chain."""
        heads = self.forward.heads + self.backward.heads
        numbers = {node: i for i, node in enumerate(walk_from(heads))}
        records = [
            (
                n.op,
                n.name,
                n.location,
                n.attrs,
                n.types,
                n.num_outputs,
                [(numbers[s], i) for s, i in n.inputs],
            )
            for n in numbers
        ]
        flat = self._on([(numbers[node], index) for node, index in heads])
        return _restore, (records, flat.forward, flat.backward, self.keys, self.backend)


def _restore(records: Sequence[tuple[Any, ...]], *fields: Any) -> Lowered:
    nodes: list[Operation] = []
    for op, name, location, attrs, types, num_outputs, inputs in records:
        sources = tuple(Output(nodes[number], index) for number, index in inputs)
        nodes.append(Operation.assemble(op, sources, types, name, location, attrs))
        nodes[-1].num_outputs = num_outputs
    flat = Lowered(*fields)
    heads: list[Any] = flat.forward.heads + flat.backward.heads
    return flat._on([Output(nodes[number], index) for number, index in heads])


def lower(
    forward: Mapping[str, Output],
    backward: Mapping[str, Output],
    nodes: Sequence[Operation],
    n_forward: int,
    types: Mapping[Operation, Types],
    is_train: bool,
    backend: Backend,
) -> Lowered:
    """Simplify the writes of the two passes. `nodes` are all that they depend on, in order."""
    graph = specialize(nodes, n_forward, types, is_train)
    first = {name: graph.find(value) for name, value in forward.items()} | graph.states
    second = {name: graph.find(value) for name, value in backward.items()}
    passes = Pass(graph.effects, _order_by_depth(first)), Pass([], _order_by_depth(second))
    return Lowered(*passes, graph.keys, backend).transform(backend.whole_passes)


def _order_by_depth(writes: Mapping[str, Output]) -> dict[str, Output]:
    """A weight's gradient is then computed as soon as it can be, which frees what it reads."""
    depths: dict[Operation, int] = {}
    for node in walk_from(writes.values()) if len(writes) > 1 else ():
        depths[node] = 1 + max([depths[source] for source, _ in node.inputs], default=0)
    return dict(sorted(writes.items(), key=lambda write: depths.get(write[1].operation, 0)))
