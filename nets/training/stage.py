"""One worker's part of the graph, bound to its parameters and buffers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ...core.cpu.jit import Array, Floats, Ints
from ...core.group import Group
from ...core.hashing import derive_key
from ...graph.runtime.communication import GroupTransport
from ...graph.runtime.lowered import LoweredGraph
from ...graph.runtime.memory import Workspace, allocate
from ...graph.runtime.program import Program
from ..model.network import fill_block
from ..planning.pipeline import count_in_flight
from ..planning.plan import GRADIENT, LOSS, LOSS_SCALE, SCORES, Plan
from .data_loader import ReplicaRows
from .tags import tag_values

_Arrays = Mapping[str, Array]


class BoundGraph(NamedTuple):
    """A compiled graph, with the arrays that it reads and writes."""

    program: Program
    arrays: _Arrays
    #: The inputs among the arrays.
    inputs: _Arrays

    def load(self, rows: ReplicaRows, indices: Ints) -> None:
        """Copy these rows into the inputs."""
        for name, array in self.inputs.items():
            rows.fields[name].take(indices, 0, array, "clip")


class Stage:
    """Holds one pipeline stage's parameters, and runs its forward and backward passes."""

    def __init__(self, plan: Plan, group: Group, threads: int) -> None:
        index = group.rank % plan.grid.n_stages
        self.plan, self._scaling, self._seed = plan.stages[index], plan.scaling, plan.settings.seed
        self._input_names, self._threads = plan.stage_inputs[index].keys(), threads
        self.transport = GroupTransport(group, first_rank=group.rank - index)
        layout, has_peers = self.plan.layout, plan.grid.n_replicas > 1
        size = layout.size
        #: All the dense parameters, in memory that other replicas can read.
        self.flat = group.allocate(size, "float32") if has_peers else allocate((size,), "float32")
        self.parameters = layout.view(self.flat)
        for parameter in layout.parameters:
            if parameter.name not in self.parameters:
                self.parameters[parameter.name] = allocate(parameter.shape, "float32")
            self.parameters[parameter.name][...] = parameter.draw(self._seed)
        #: What the backward pass multiplies the gradients by.
        self.loss_scale = np.zeros((), np.float32)
        self._workspaces = [Workspace() for _ in range(count_in_flight(plan.schedules[group.rank]))]
        #: The training graph for each size of micro-batch.
        self.graphs, self._scored_rows = dict(self.plan.training), plan.scored_rows
        self._programs: dict[tuple[int, int, int], BoundGraph] = {}
        self._scoring: BoundGraph | None = None
        self._scores_loss = plan.scores_loss

    def load(self, micro_batch: int, rows: ReplicaRows, indices: Ints, grads: Array) -> BoundGraph:
        """Return a program that has these rows as its inputs, and will write into `grads`."""
        workspace = self._workspaces[micro_batch % len(self._workspaces)]
        if (key := (len(indices), id(workspace), id(grads))) not in self._programs:
            self._programs[key] = self.bind(len(indices), workspace, grads, self._threads)
        self._programs[key].load(rows, indices)
        return self._programs[key]

    def bind(self, n_rows: int, workspace: Workspace, grads: Array, threads: int) -> BoundGraph:
        """Compile the training graph for a micro-batch of this size, to write into `grads`."""
        targets = {GRADIENT + name: g for name, g in self.plan.layout.view(grads).items()}
        return self._bind(self.graphs[n_rows], workspace, targets, threads)

    def set_random_keys(self, bound: BoundGraph, micro_batch: int, step: int) -> None:
        for name, stream in bound.program.random_keys.items():
            key = derive_key(self._seed, "random key", step, micro_batch, stream)
            bound.arrays[name][...] = key

    def forward(self, bound: BoundGraph, micro_batch: int, step: int) -> float:
        """Run a forward pass. Return the rows' weighted loss, or 0 if another stage has that."""
        self.set_random_keys(bound, micro_batch, step)
        self.transport.first_tag = tag_values(micro_batch)
        bound.program.run(is_backward=False)
        return float(bound.arrays.get(LOSS, 0.0))

    def backward(self, bound: BoundGraph, micro_batch: int, notify: Callable[[int], None]) -> None:
        """Write the gradients, and call `notify` with the index of each bucket as it is done."""
        self.transport.first_tag, bound.program.on_notify = tag_values(micro_batch), notify
        bound.program.run(is_backward=True)

    def score(self, rows: ReplicaRows, stamp: int) -> tuple[Array, Floats]:
        """Return the network's (outputs, rows) scores, stacked on those of any members.

        Also return the rows' losses, if the plan scores those. Only one stage has any rows.
        """
        if self._scoring is None:
            self._scoring = self._bind(self.plan.scoring, self._workspaces[0], {}, self._threads)
        bound, self.transport.stamp = self._scoring, stamp
        has_scores, n_outputs = SCORES in bound.arrays, self._scaling.schema.target.n_outputs
        width = bound.arrays[SCORES].shape[1] if has_scores else n_outputs + self._scores_loss
        scores = np.empty((rows.count * has_scores, width), np.float32)
        for block, start in enumerate(range(0, rows.count, size := self._scored_rows)):
            fill_block(bound.inputs, rows.fields, start)
            self.transport.first_tag = tag_values(block)
            bound.program.run(is_backward=False)
            if has_scores:
                scores[start : start + size] = bound.arrays[SCORES][: rows.count - start]
        width -= self._scores_loss
        members = map(
            self._scaling.unscale_scores, np.hsplit(scores[:, :width], width // n_outputs)
        )
        return np.array([*members]), scores[:, width:].astype(np.float64).ravel()

    def _bind(
        self, part: LoweredGraph, workspace: Workspace, targets: _Arrays, threads: int
    ) -> BoundGraph:
        arrays = {**self.parameters, **targets, LOSS_SCALE: self.loss_scale}
        values = part.list_variables() | part.forward.writes | part.backward.writes
        for name in values.keys() - arrays.keys():
            arrays[name] = allocate(values[name].type.sizes, values[name].type.dtype)
        program = Program(part, arrays, workspace, threads)
        program.transport = self.transport
        return BoundGraph(program, arrays, {n: arrays[n] for n in self._input_names & arrays})
