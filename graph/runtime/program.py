"""`Program`: a schedule bound to buffers, as a flat list of calls for each pass."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numba.core.errors import NumbaError

from ...accumulators import AccumulatorRegistry
from ...core.cpu.jit import Array
from ...core.cpu.threads import check_cancelled
from ...core.errors import GraphError
from ..ir.evaluation import evaluate, read_only
from ..ir.leaves import LeafOp
from ..ir.node import Operation, Output
from ..ir.types import DTYPES
from ..native.tasks import ParallelFor, TaskList, plan_copy
from .communication import CommunicationOp, Notify, Receive, Send, Transport
from .lowered import LoweredGraph
from .memory import Workspace, check_values_fit, plan_memory
from .schedule import Phase, make_schedule

#: How many earlier loops a loop may overtake, if they touch none of its memory.
_WINDOW = 8


class _Step(NamedTuple):
    """A compiled loop or a Python call, and the node that it computes."""

    action: ParallelFor | Callable[[], object]
    node: Operation | None = None
    #: Whether it must wait for all before it to succeed.
    is_fence: bool = False


class _Loops(NamedTuple):
    """A call of consecutive compiled loops, with the node of each and the program's values."""

    tasks: TaskList
    nodes: Sequence[Operation]
    values: Mapping[Output, Array]

    def __call__(self) -> None:
        self.tasks.run()
        self.check()

    def check(self) -> None:
        """If a loop refused its input, have its node's NumPy kernel raise the reason."""
        if (failed := self.tasks.find_failed()) is not None:
            node = self.nodes[failed]
            evaluate(node, [self.values[value] for value in node.inputs])
            raise AssertionError(f"the task of {node} refused what its kernel takes")


class Program:
    """Runs the forward and backward passes of a lowered graph.

    `arrays` has the variables and the written arrays by name. One whose shape is not static is
    replaced in `arrays`, where the others are written in place.
    """

    def __init__(
        self,
        graph: LoweredGraph,
        arrays: MutableMapping[str, Array],
        workspace: Workspace,
        threads: int,
    ) -> None:
        self.random_keys, self.schedule = graph.random_keys, make_schedule(graph)
        self.memory = plan_memory(self.schedule)
        self._arrays, self._threads = arrays, threads
        self.accumulators: AccumulatorRegistry | None = None
        self.transport: Transport | None = None
        self.on_notify: Callable[[int], None] = lambda _: None
        check_values_fit(
            {v.operation: v.type for v in self.memory.offsets}, self.memory.arena_bytes
        )
        self._arena = workspace.reserve(self.memory.arena_bytes)
        #: Writable buffers of the planned values, and read-only views of all values that are alive.
        self._buffers: dict[Output, Array] = {}
        self._values: dict[Output, Array] = {}
        self.forward = self._compile(self.schedule.forward)

    @functools.cached_property
    def backward(self) -> list[Callable[[], object]]:
        return self._compile(self.schedule.backward)

    def run(self, is_backward: bool) -> None:
        """Run the forward pass, or the backward pass of the last forward one."""
        for call in self.backward if is_backward else self.forward:
            check_cancelled()
            call()

    def _compile(self, phase: Phase) -> list[Callable[[], object]]:
        steps = [step for node in phase.body for step in self._plan_node(node)]
        updates = [step for node in phase.updates for step in self._plan_node(node)]
        for i, (action, node, _) in enumerate(updates):
            # The state of a unit that gets no gradient decays until it is subnormal, and stays so.
            if isinstance(action, ParallelFor) and phase is self.schedule.forward:
                action = replace(action, flushes_subnormals=True)
            steps.append(_Step(action, node, is_fence=i == 0))
        notified = {name for n in phase.body if isinstance(n.op, Notify) for name in n.op.names}
        steps += self._plan_writes({n: v for n, v in phase.writes.items() if n not in notified})
        calls: list[Any] = []
        for is_native, run in itertools.groupby(steps, lambda s: isinstance(s.action, ParallelFor)):
            alike = list(run)
            calls += [self._make_task_list(alike)] if is_native else [s.action for s in alike]
        return calls

    def _plan_node(self, node: Operation) -> list[_Step]:
        schedule, outputs = self.schedule, node.outputs
        if isinstance(node.op, LeafOp):
            if not outputs[0].type.is_static:
                return [_Step(functools.partial(self._read_variable, node))]
            array = self._arrays[node.name] if node.is_variable else node.op.kernel()
            self._values[outputs[0]] = read_only(array)
            return []
        if outputs[0] in schedule.view_bases:
            self._values[outputs[0]] = self._values[node.inputs[0]].reshape(outputs[0].type.sizes)
            return []
        for value in filter(schedule.has_buffer, outputs):
            self._buffers[value] = self._locate(value)
            self._values[value] = read_only(self._buffers[value])
        if isinstance(node.op, CommunicationOp):
            names = node.op.names if isinstance(node.op, Notify) else ()
            written = dict(zip(names, node.inputs, strict=False))
            return [*self._plan_writes(written), _Step(functools.partial(self._communicate, node))]
        values = (*node.inputs, *outputs)
        if all(schedule.has_buffer(value) and value.type.size for value in values):
            inputs = [self._values[value] for value in node.inputs]
            try:
                actions = node.op.plan([self._buffers[value] for value in outputs], inputs)
            except (LookupError, NumbaError, SyntaxError, ValueError) as error:
                raise GraphError(
                    f"{node} cannot be compiled; check the `source` of any custom op in it or just "
                    f"before it: {type(error).__name__}: {error}"
                ) from error
            if actions is not None:
                return [_Step(action, node) for action in actions]
        last_uses = self.memory.last_uses.get(node, ())
        freed = [value for value in last_uses if not schedule.has_buffer(value)]
        return [_Step(functools.partial(self._run_kernel, node, freed))]

    def _locate(self, value: Output) -> Array:
        t = value.type
        if value in self.memory.targets:
            return self._arrays[self.memory.targets[value]].reshape(t.sizes)
        return np.ndarray(t.sizes, DTYPES[t.dtype], self._arena, self.memory.offsets[value])

    def _plan_writes(self, writes: Mapping[str, Output]) -> Iterator[_Step]:
        for name, value in writes.items():
            if not self.schedule.has_buffer(value):
                yield _Step(functools.partial(self._write, name, value))
            elif self.memory.targets.get(self.schedule.find_base(value)) != name:
                yield _Step(plan_copy(self._arrays[name], self._values[value]))

    def _communicate(self, node: Operation) -> None:
        op = node.op
        if isinstance(op, Notify):
            self.on_notify(op.number)
            return
        assert self.transport is not None
        assert isinstance(op, Send | Receive)
        if isinstance(op, Send):
            self.transport.send(op.part, op.number, self._values[node.inputs[0]])
        else:
            self._store(Output(node, 0), self.transport.receive(op.part, op.number))

    def _store(self, value: Output, result: Array) -> None:
        if value in self._buffers:
            np.copyto(self._buffers[value], result)
        else:
            self._values[value] = result

    def _read_variable(self, node: Operation) -> None:
        self._values[node.outputs[0]] = read_only(self._arrays[node.name])

    def _run_kernel(self, node: Operation, freed: Sequence[Output]) -> None:
        inputs = [self._values[value] for value in node.inputs]
        results = evaluate(node, inputs, self.accumulators, converted=True)
        for value, result in zip(node.outputs, results, strict=True):
            self._store(value, result)
        for value in freed:
            del self._values[value]

    def _write(self, name: str, value: Output) -> None:
        if value.type.is_static:
            np.copyto(self._arrays[name], self._values[value])
        else:
            self._arrays[name] = self._values[value]

    def _make_task_list(self, steps: Sequence[_Step]) -> _Loops:
        """Make consecutive loops one call, in which each waits only for those that it must."""
        loops = [step.action for step in steps if isinstance(step.action, ParallelFor)]
        nodes = [step.node for step in steps if step.node is not None]
        reads = [self._list_spans(n.inputs[: n.op.count_read(n.num_inputs)]) for n in nodes]
        writes = [self._list_spans(node.outputs) for node in nodes]
        waits, fence = [], 0
        for i, step in enumerate(steps):
            fence = i if step.is_fence else fence
            wait = i
            while wait > max(fence, i - _WINDOW) and not (
                _overlap(writes[wait - 1], reads[i] + writes[i])
                or _overlap(reads[wait - 1], writes[i])
            ):
                wait -= 1
            waits.append(wait)
        first_update = next((i for i, step in enumerate(steps) if step.is_fence), len(steps))
        return _Loops(TaskList(loops, waits, self._threads, first_update), nodes, self._values)

    def _list_spans(self, values: Sequence[Output]) -> list[tuple[int, int]]:
        return [np.lib.array_utils.byte_bounds(self._values[value]) for value in values]


def merge_passes(
    passes: Sequence[Sequence[Callable[[], object]]], threads: int
) -> list[Callable[[], object]]:
    """Return calls that run passes of programs which share no memory, a thread to each.

    The programs have one thread. Their Python calls take turns on the caller's.
    """
    calls: list[Callable[[], object]] = []
    for turn in itertools.zip_longest(*passes):
        calls += [call for call in turn if call and not isinstance(call, _Loops)]
        if loops := [call for call in turn if isinstance(call, _Loops)]:
            tasks = [call.tasks.as_one_task() for call in loops]
            calls.append(TaskList(tasks, [0] * len(tasks), threads, len(tasks)).run)
            calls += [call.check for call in loops]
    return calls


def _overlap(first: Sequence[tuple[int, int]], second: Sequence[tuple[int, int]]) -> bool:
    return any(a < d and c < b for a, b in first for c, d in second)
