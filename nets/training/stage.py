"""One worker's part of the graph, bound to its parameters and buffers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ...core.cpu.jit import Array, Floats2, Ints
from ...core.hashing import derive_key
from ...graph.runtime.communication import GroupTransport
from ...graph.runtime.lowered import LoweredGraph
from ...graph.runtime.program import Program
from ...graph.runtime.workspace import Workspace, allocate
from ..model.network import SCORED_ROWS, fill_block
from ..planning.plan import GRADIENT, LOSS, LOSS_SCALE, SCORES, Plan, StagePlan
from .data_loader import ReplicaRows
from .tags import tag_values


class BoundProgram(NamedTuple):
    """A compiled graph, with the arrays that it reads and writes."""

    program: Program
    arrays: Mapping[str, Array]
    #: The inputs among the arrays.
    inputs: Mapping[str, Array]


class Stage:
    """Runs one pipeline stage's passes. Each micro-batch in flight has a workspace to itself."""

    def __init__(
        self,
        plan: Plan,
        stage_plan: StagePlan,
        flat: Array,
        transport: GroupTransport,
        threads: int,
    ) -> None:
        self._plan, self._stage_plan, self._transport, self._threads = (
            plan,
            stage_plan,
            transport,
            threads,
        )
        self.parameters = stage_plan.layout.view(flat)
        for parameter in stage_plan.layout.parameters:
            if parameter.name not in self.parameters:
                self.parameters[parameter.name] = allocate(parameter.shape, "float32")
            self.parameters[parameter.name][...] = parameter.draw(plan.settings.seed)
        self._loss_scale = np.zeros((), np.float32)
        self._workspaces: dict[int, Workspace] = {}
        self._bound: dict[tuple[int, int, int], BoundProgram] = {}
        self._scoring: BoundProgram | None = None

    def find_program(self, n_rows: int, workspace_index: int, gradients: Array) -> BoundProgram:
        """Return the program for this many rows, which writes into this buffer of gradients."""
        key = n_rows, workspace_index, id(gradients)
        if key not in self._bound:
            targets = {
                GRADIENT + name: g for name, g in self._stage_plan.layout.view(gradients).items()
            }
            self._bound[key] = self._bind(
                self._stage_plan.training[n_rows], workspace_index, targets
            )
        return self._bound[key]

    def forward(
        self, bound: BoundProgram, rows: ReplicaRows, indices: Ints, step: int, micro_batch: int
    ) -> float:
        """Run a forward pass. Return the rows' weighted loss, or 0 if another stage has that."""
        for name, array in bound.inputs.items():
            rows.fields[name].take(indices, 0, array, "clip")
        for name, stream in bound.program.random_keys.items():
            bound.arrays[name][...] = derive_key(
                self._plan.settings.seed, "random key", step, micro_batch, stream
            )
        self._transport.first_tag = tag_values(micro_batch)
        bound.program.run(is_backward=False)
        return float(bound.arrays.get(LOSS, 0.0))

    def backward(
        self,
        bound: BoundProgram,
        micro_batch: int,
        loss_scale: float,
        on_bucket: Callable[[int], None],
    ) -> None:
        """Write the scaled gradients, and call `on_bucket` as each bucket is complete."""
        self._loss_scale[...] = loss_scale
        self._transport.first_tag, bound.program.on_notify = tag_values(micro_batch), on_bucket
        bound.program.run(is_backward=True)

    def score(self, rows: ReplicaRows) -> Floats2:
        """Return the (outputs, rows) scores. Stages other than the scoring one have no rows."""
        bound = self._scoring = self._scoring or self._bind(self._stage_plan.scoring, 0, {})
        has_scores, n_outputs = SCORES in bound.arrays, self._plan.scaling.schema.target.n_outputs
        scores = np.empty((rows.count * has_scores, n_outputs), np.float32)
        for block, start in enumerate(range(0, rows.count, SCORED_ROWS)):
            fill_block(bound.inputs, rows.fields, start)
            self._transport.first_tag = tag_values(block)
            bound.program.run(is_backward=False)
            if has_scores:
                scores[start : start + SCORED_ROWS] = bound.arrays[SCORES][: rows.count - start]
        return self._plan.scaling.unscale_scores(scores)

    def _bind(
        self, part: LoweredGraph, workspace_index: int, targets: Mapping[str, Array]
    ) -> BoundProgram:
        arrays = {**self.parameters, **targets, LOSS_SCALE: self._loss_scale}
        values = part.list_variables() | part.forward.writes | part.backward.writes
        for name in values.keys() - arrays.keys():
            arrays[name] = allocate(values[name].type.sizes, values[name].type.dtype)
        workspace = self._workspaces.setdefault(workspace_index, Workspace())
        program = Program(part, arrays, workspace, self._threads)
        program.transport = self._transport
        return BoundProgram(
            program, arrays, {n: a for n, a in arrays.items() if n in self._plan.inputs}
        )
