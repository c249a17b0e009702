"""The order of a compiled graph's nodes, and what is written where. It is plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..ir.node import Operation, Output
from ..ops.elementwise import ElementwiseOp
from ..ops.fused import Fused
from ..ops.shaping import Copy
from .lowered import Lowered


@dataclass
class Phase:
    """The forward or the backward pass: its body, then its updates, then its writes.

    Updates are loops whose results nothing else reads. They come last, so that they can overwrite
    variables: every reader is done by then, and nothing can fail any more.
    """

    body: list[Operation]
    #: The value that ends up in each array, by the array's name.
    writes: dict[str, Output]
    updates: list[Operation] = field(default_factory=list)

    @property
    def nodes(self) -> list[Operation]:
        return self.body + self.updates


@dataclass
class Schedule:
    forward: Phase
    backward: Phase
    is_planned: bool
    #: For each view, the value whose memory it is.
    roots: dict[Output, Output] = field(default_factory=dict)

    def is_fixed(self, value: Output) -> bool:
        """Whether the value has one buffer for good."""
        return self.is_planned and value.type.is_static and value.type.dtype != "str"

    def find_root(self, value: Output) -> Output:
        return self.roots.get(value, value)


def is_loop(node: Operation) -> bool:
    return isinstance(node.op, ElementwiseOp | Fused) and not node.op.stateful


def make_schedule(graph: Lowered) -> Schedule:
    graph = graph.transform(graph.backend.part_passes)
    early, late = graph.list_nodes()
    phases = Phase(early, graph.forward.writes), Phase(late, graph.backward.writes)
    schedule = Schedule(*phases, graph.backend.is_planned)
    _find_views(schedule, early)
    _save_overwritten(schedule)
    variables = {node.name for node in early + late if node.is_variable}
    used = {source.operation for node in early + schedule.backward.body for source in node.inputs}
    for phase in (schedule.forward, schedule.backward):
        _defer_updates(schedule, phase, variables, used)
    return schedule


def _find_views(schedule: Schedule, nodes: Sequence[Operation]) -> None:
    for node in nodes:
        if node.op.is_view and all(map(schedule.is_fixed, (*node.inputs, *node.outputs))):
            schedule.roots[node.outputs[0]] = schedule.find_root(node.inputs[0])


def _copy(phase: Phase, value: Output) -> Output:
    copy = value.operation.derive((value,), op=Copy())
    copy.num_outputs, copy.types = 1, (value.type,)
    phase.body.append(copy)
    return copy.outputs[0]


def _save_overwritten(schedule: Schedule) -> None:
    """Copy the variables that the forward pass overwrites, for whoever needs them after that."""
    forward, backward = schedule.forward, schedule.backward
    early, moved = set(forward.body), dict[Output, Output]()

    def find(value: Output) -> Output:
        root = schedule.find_root(value).operation
        if value not in moved and root.is_variable and root.name in forward.writes:
            if root not in early:
                early.add(root)
                forward.body.append(root)
            moved[value] = _copy(forward, value)
        return moved.get(value, value)

    forward.writes = {name: find(value) for name, value in forward.writes.items()}
    for i, node in enumerate(backward.body):
        if (inputs := tuple(map(find, node.inputs))) != node.inputs:
            backward.body[i] = node.derive(inputs)
            moved.update(zip(node.outputs, backward.body[i].outputs, strict=True))
    backward.writes = {name: find(value) for name, value in backward.writes.items()}
    _find_views(schedule, backward.body)


def _defer_updates(
    schedule: Schedule, phase: Phase, variables: set[str], used: set[Operation]
) -> None:
    makers = {value.operation for name, value in phase.writes.items() if name in variables}
    late = {
        node
        for node in makers - used
        if is_loop(node) and all(map(schedule.is_fixed, (*node.inputs, *node.outputs)))
    }
    phase.updates = [node for node in phase.body if node in late]
    phase.body = [node for node in phase.body if node not in late]
