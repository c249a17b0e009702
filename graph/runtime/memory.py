"""The memory plan: a home for every value, shared by those that are never alive together."""

import bisect
import itertools
import math
from dataclasses import dataclass

from ...core.tensors import ALIGNMENT
from ..ir.node import Operation, Output
from ..ir.sources import Source
from ..ir.types import DTYPES
from .schedule import Phase, Schedule, is_loop


@dataclass(frozen=True)
class MemoryPlan:
    #: Values that are computed straight into an array that they are written to, by its name.
    targets: dict[Output, str]
    #: Where the other fixed values lie in the arena.
    offsets: dict[Output, int]
    arena_bytes: int
    #: The values that no one needs once a node has run.
    expiring: dict[Operation, list[Output]]


def plan_memory(schedule: Schedule) -> MemoryPlan:
    phases = schedule.forward, schedule.backward
    variables = {node.name for phase in phases for node in phase.body if node.is_variable}
    targets: dict[Output, str] = {}
    for phase in phases:
        _choose_targets(schedule, phase, variables, targets)
    expiring = _find_expiry(schedule)

    pool, blocks = _Pool(), dict[Output, int]()
    for node in itertools.chain(*(phase.nodes for phase in phases)):
        dying = [value for value in expiring.get(node, ()) if value in blocks]
        for value in () if isinstance(node.op, Source) else node.outputs:
            if schedule.is_fixed(value) and value not in targets and value not in schedule.roots:
                reusable = [old for old in dying if _can_overwrite(schedule, node, old, value)]
                if reusable:  # A loop that writes where it reads touches half the memory.
                    dying.remove(reusable[0])
                    blocks[value] = blocks[reusable[0]]
                else:
                    blocks[value] = pool.take(value.type.size * DTYPES[value.type.dtype].itemsize)
        unused = [v for v in expiring.get(node, ()) if v.operation is node and v in blocks]
        for value in dying + unused:
            pool.give_back(blocks[value])
    starts = [0, *itertools.accumulate(pool.sizes)]
    return MemoryPlan(targets, {v: starts[b] for v, b in blocks.items()}, starts[-1], expiring)


def _choose_targets(
    schedule: Schedule, phase: Phase, variables: set[str], targets: dict[Output, str]
) -> None:
    own = set(phase.nodes)
    last_readers = {}
    for node in phase.updates:
        for source, _ in map(schedule.find_root, node.inputs):
            if source.is_variable:
                last_readers[source.name] = node
    order = {node: i for i, node in enumerate(phase.updates)}
    for name, value in phase.writes.items():
        root = schedule.find_root(value)
        node = root.operation
        if root in targets or node not in own or isinstance(node.op, Source):
            continue
        if not schedule.is_fixed(root):
            continue
        if name in variables:
            reader = last_readers.get(name, node)
            if node not in order or order[reader] > order[node]:
                continue
            held = {schedule.find_root(source) for source in node.inputs}
            held = {old for old in held if old.operation.is_variable and old.operation.name == name}
            if not all(_can_overwrite(schedule, node, old, root) for old in held):
                continue
        targets[root] = name


def _can_overwrite(schedule: Schedule, node: Operation, old: Output, new: Output) -> bool:
    """A loop can, if it reads each element of `old` only at the place where it writes it."""
    reads = [source for source in node.inputs if schedule.find_root(source) == old]
    return is_loop(node) and len(reads) == 1 and reads[0].type == new.type


def _find_expiry(schedule: Schedule) -> dict[Operation, list[Output]]:
    """What the backward pass reads of the forward one never expires, so it can be run again."""
    last: dict[Output, Operation] = {}
    for phase in (schedule.forward, schedule.backward):
        own: dict[Output, Operation] = {}
        for node in phase.nodes:
            for root in map(schedule.find_root, node.inputs):
                if root in own:
                    own[root] = node
                else:
                    last.pop(root, None)
            if not isinstance(node.op, Source):
                own.update(dict.fromkeys(node.outputs, node))
        last |= own
        for value in phase.writes.values():
            last.pop(schedule.find_root(value), None)
    expiring: dict[Operation, list[Output]] = {}
    for value, node in last.items():
        expiring.setdefault(node, []).append(value)
    return expiring


class _Pool:
    """Blocks get their final sizes, and so their places, only when all values have been seen."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._free: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> int:
        """Return the smallest free block that fits, or else grow the largest, or else add one."""
        nbytes = math.ceil(nbytes / ALIGNMENT) * ALIGNMENT
        if not self._free:
            self.sizes.append(nbytes)
            return len(self.sizes) - 1
        place = min(bisect.bisect_left(self._free, (nbytes, 0)), len(self._free) - 1)
        size, block = self._free.pop(place)
        self.sizes[block] = max(size, nbytes)
        return block

    def give_back(self, block: int) -> None:
        bisect.insort(self._free, (self.sizes[block], block))
