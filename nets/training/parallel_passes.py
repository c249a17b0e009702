"""Running a step's micro-batches at the same time, each on one thread.

The ops of a small network are too short to share out well: threads wait for each other after each,
and its values move between their caches. A thread that has a whole micro-batch needs neither.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ...core.cpu.jit import Array, Ints
from ...core.tensors import allocate
from ...graph.native.loops import Formula, plan_loop
from ...graph.native.tasks import TaskList
from ...graph.runtime.memory import Workspace, count_arena_bytes
from ...graph.runtime.program import merge_passes
from ..planning.plan import Plan
from .data_loader import ReplicaRows
from .stage import BoundGraph, Stage

#: Each micro-batch needs values and gradients of its own. These limit their number and total size.
_MOST_MICRO_BATCHES, _MOST_BYTES = 16, 64 << 20


def suits_parallel_passes(plan: Plan, threads: int) -> bool:
    """Whether one worker has the whole step, and its micro-batches are small and divide evenly."""
    count = plan.grid.n_micro_batches
    if plan.grid.size > 1 or threads == 1 or count % threads or count > _MOST_MICRO_BATCHES:
        return False
    stage = plan.stages[0]
    arena_bytes = count_arena_bytes(stage.training[max(stage.training)])
    return count * (arena_bytes + 4 * stage.layout.size) <= _MOST_BYTES


class _Batch(NamedTuple):
    """The compiled graphs of the micro-batches that have rows, and the calls that run them all."""

    graphs: Mapping[int, BoundGraph]
    forward: Sequence[Callable[[], object]]
    backward: Sequence[Callable[[], object]]


class ParallelPasses:
    """Runs all of a step's passes, and sums their gradients into `total` as `PairwiseSum` would."""

    def __init__(self, stage: Stage, count: int, total: Array, threads: int) -> None:
        self._stage, self._threads = stage, threads
        self._gradients = [total, *(allocate(total.shape, "float32") for _ in range(count - 1))]
        self._workspaces = [Workspace() for _ in range(count)]
        self._graphs: dict[tuple[int, int], BoundGraph] = {}
        #: By the sizes of the micro-batches; and those of the step in progress.
        self._batches: dict[tuple[int, ...], _Batch] = {}
        self._sizes: tuple[int, ...] = ()
        formulas = _list_pairwise_sums(count)
        loop = plan_loop(formulas, [count + len(formulas) - 1], [total], self._gradients)
        self._sum = TaskList([loop], [0], threads, 1)

    def forward(
        self, step: int, rows: ReplicaRows, picks: Mapping[int, Ints]
    ) -> Mapping[int, BoundGraph]:
        """Run the forward passes. Return the graph of each micro-batch that has rows."""
        self._sizes = tuple(map(len, picks.values()))
        if self._sizes not in self._batches:
            self._batches[self._sizes] = self._compile()
        batch = self._batches[self._sizes]
        for micro_batch, bound in batch.graphs.items():
            bound.load(rows, picks[micro_batch])
            self._stage.set_random_keys(bound, micro_batch, step)
        for call in batch.forward:
            call()
        return batch.graphs

    def backward(self, loss_scale: float) -> None:
        """Run the backward passes, and sum their gradients and their shares of the new states."""
        for call in self._batches[self._sizes].backward:
            call()
        states = [bucket for bucket in self._stage.plan.layout.buckets if bucket.is_state]
        for gradients, size in zip(self._gradients, self._sizes, strict=True):
            if not size:
                gradients.fill(0)
            for bucket in states:
                gradients[bucket.start : bucket.stop] *= size * loss_scale
        self._sum.run()

    def _compile(self) -> _Batch:
        graphs = {}
        for i, size in enumerate(self._sizes):
            if size and (i, size) not in self._graphs:
                own = self._workspaces[i], self._gradients[i]
                self._graphs[i, size] = self._stage.bind(size, *own, threads=1)
            if size:
                graphs[i] = self._graphs[i, size]
        programs = [bound.program for bound in graphs.values()]
        forward = merge_passes([program.forward for program in programs], self._threads)
        backward = merge_passes([program.backward for program in programs], self._threads)
        return _Batch(graphs, forward, backward)


def _list_pairwise_sums(count: int) -> list[Formula]:
    """Return the formulas that add `count` inputs in pairs, then those sums in pairs, and so on."""
    formulas, level = list[Formula](), list(range(count))
    while len(level) > 1:
        first = count + len(formulas)
        pairs = zip(level[::2], level[1::2], strict=False)
        formulas += [Formula("{0} + {1}", pair, "float32") for pair in pairs]
        level = [*range(first, count + len(formulas)), *level[len(level) // 2 * 2 :]]
    return formulas
