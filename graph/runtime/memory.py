"""Memory: the arena, and where each value lies. Values never alive together share a block."""

import bisect
import collections
import itertools
import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...core import tensors
from ...core.cpu.jit import Array
from ...core.cpu.memory import check_memory
from ...core.errors import GraphError
from ...core.tensors import ALIGNMENT
from ..ir.leaves import LeafOp
from ..ir.node import Operation, Output
from ..ir.types import DTYPES, TensorType
from .lowered import LoweredGraph
from .schedule import Phase, Schedule, is_loop, make_schedule


def allocate(shape: tuple[int, ...], dtype: str) -> Array:
    """Return zeros of any of a graph's dtypes. Numbers start on a cache line."""
    return np.zeros(shape, DTYPES[dtype]) if dtype == "str" else tensors.allocate(shape, dtype)


def check_values_fit(types: Mapping[Operation, TensorType], n_bytes: int | None = None) -> None:
    """Refuse values that cannot fit, naming the largest. By default they need their total size."""
    if types := {node: t for node, t in types.items() if t.is_static}:
        largest = max(types, key=lambda node: types[node].nbytes)
        n_bytes = sum(t.nbytes for t in types.values()) if n_bytes is None else n_bytes
        remedy = f"the largest is {largest}, which is {types[largest]}"
        check_memory(n_bytes, "the graph's values", remedy, error=GraphError)


class Workspace:
    """The arena that holds intermediate values. Programs that share it must take turns."""

    def __init__(self) -> None:
        #: Held while any program runs here.
        self.lock = threading.Lock()
        #: The program whose forward values the arena holds.
        self.owner: object = None
        #: The forward passes so far, by `is_train`. Random keys follow from it.
        self.n_passes: collections.Counter[bool] = collections.Counter()
        self._arena = allocate((0,), "uint8")

    def reserve(self, nbytes: int) -> Array:
        """Return the arena. If it must grow, those who have the old one keep using that."""
        if len(self._arena) < nbytes:
            self._arena = allocate((nbytes,), "uint8")
        return self._arena


@dataclass(frozen=True)
class MemoryPlan:
    """The location of every value that has a buffer: a bound array, or an offset in one arena."""

    #: Values that are computed straight into an array that they are written to, by its name.
    targets: dict[Output, str]
    #: Where the other values lie in the arena.
    offsets: dict[Output, int]
    arena_bytes: int
    #: The values that no one needs once a node has run.
    last_uses: dict[Operation, list[Output]]


def plan_memory(schedule: Schedule) -> MemoryPlan:
    """Assign memory to the values, going through the nodes in the order in which they run."""
    phases = schedule.forward, schedule.backward
    variables = {node.name for phase in phases for node in phase.body if node.is_variable}
    targets: dict[Output, str] = {}
    for phase in phases:
        _choose_targets(schedule, phase, variables, targets)
    last_uses = _find_last_uses(schedule)

    allocator, blocks = _BlockAllocator(), dict[Output, int]()
    for node in itertools.chain(*(phase.nodes for phase in phases)):
        dying = [value for value in last_uses.get(node, ()) if value in blocks]
        for value in () if isinstance(node.op, LeafOp) else node.outputs:
            is_placed = value in targets or value in schedule.view_bases
            if schedule.has_buffer(value) and not is_placed:
                reusable = [old for old in dying if _can_overwrite(schedule, node, old, value)]
                if reusable:  # A loop that writes where it reads touches half the memory.
                    dying.remove(reusable[0])
                    blocks[value] = blocks[reusable[0]]
                else:
                    blocks[value] = allocator.take(value.type.nbytes)
        unused = [v for v in last_uses.get(node, ()) if v.operation is node and v in blocks]
        for value in dying + unused:
            allocator.free(blocks[value])
    starts = [0, *itertools.accumulate(allocator.sizes)]
    return MemoryPlan(targets, {v: starts[b] for v, b in blocks.items()}, starts[-1], last_uses)


def count_arena_bytes(graph: LoweredGraph) -> int:
    """Return the memory that a graph's intermediate values take."""
    return plan_memory(make_schedule(graph)).arena_bytes


def _choose_targets(
    schedule: Schedule, phase: Phase, variables: set[str], targets: dict[Output, str]
) -> None:
    """Add to `targets` the written values that need no copy."""
    phase_nodes = set(phase.nodes)
    last_readers = {}
    for node in phase.updates:
        for source, _ in map(schedule.find_base, node.inputs):
            if source.is_variable:
                last_readers[source.name] = node
    order = {node: i for i, node in enumerate(phase.updates)}
    for name, value in phase.writes.items():
        base = schedule.find_base(value)
        node = base.operation
        is_computed = node in phase_nodes and not isinstance(node.op, LeafOp)
        if base in targets or not is_computed or not schedule.has_buffer(base):
            continue
        if name in variables:
            reader = last_readers.get(name, node)
            if node not in order or order[reader] > order[node]:
                continue
            bases = map(schedule.find_base, node.inputs)
            old_values = [v for v in bases if v.operation.is_variable and v.operation.name == name]
            if not all(_can_overwrite(schedule, node, old, base) for old in old_values):
                continue
        targets[base] = name


def _can_overwrite(schedule: Schedule, node: Operation, old: Output, new: Output) -> bool:
    """Return whether `new` may take the memory of `old`: a loop reads it just where it writes."""
    reads = [source for source in node.inputs if schedule.find_base(source) == old]
    return is_loop(node) and len(reads) == 1 and reads[0].type == new.type


def _find_last_uses(schedule: Schedule) -> dict[Operation, list[Output]]:
    """Return, for each node, the values that it is the last to use.

    What the backward pass reads of the forward one never expires, so it can be run again.
    """
    last: dict[Output, Operation] = {}
    for phase in (schedule.forward, schedule.backward):
        last_in_phase: dict[Output, Operation] = {}
        for node in phase.nodes:
            for base in map(schedule.find_base, node.inputs):
                if base in last_in_phase:
                    last_in_phase[base] = node
                else:
                    last.pop(base, None)
            if not isinstance(node.op, LeafOp):
                last_in_phase.update(dict.fromkeys(node.outputs, node))
        last |= last_in_phase
        for value in phase.writes.values():
            last.pop(schedule.find_base(value), None)
    last_uses: dict[Operation, list[Output]] = {}
    for value, node in last.items():
        last_uses.setdefault(node, []).append(value)
    return last_uses


class _BlockAllocator:
    """Hands out numbered blocks. Their sizes can grow, so offsets are computed at the end."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._unused: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> int:
        """Return the smallest free block that fits, or else grow the largest, or else add one."""
        nbytes = math.ceil(nbytes / ALIGNMENT) * ALIGNMENT
        if not self._unused:
            self.sizes.append(nbytes)
            return len(self.sizes) - 1
        position = min(bisect.bisect_left(self._unused, (nbytes, 0)), len(self._unused) - 1)
        size, block = self._unused.pop(position)
        self.sizes[block] = max(size, nbytes)
        return block

    def free(self, block: int) -> None:
        bisect.insort(self._unused, (self.sizes[block], block))
