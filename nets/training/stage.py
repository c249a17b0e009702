"""One worker's part of the graph, bound to its parameters and to room for the lanes in flight."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ...core.cpu.jit import Array, Floats2, Ints
from ...core.hashing import derive_key
from ...graph.runtime.communication import GroupTransport
from ...graph.runtime.lowered import LoweredGraph
from ...graph.runtime.program import Program
from ...graph.runtime.workspace import Workspace, allocate
from ..planning.plan import GRADIENT, LOSS, SCORED_ROWS, SCORES, SHARE, Plan, StagePlan
from .data_loader import Rows
from .tags import tag_values


class Bound(NamedTuple):
    program: Program
    arrays: Mapping[str, Array]
    #: The inputs among the arrays.
    inputs: Mapping[str, Array]


class Stage:
    def __init__(
        self, plan: Plan, own: StagePlan, flat: Array, port: GroupTransport, threads: int
    ) -> None:
        self._plan, self._own, self._port, self._threads = plan, own, port, threads
        self.parameters = own.layout.view(flat)
        for parameter in own.layout.parameters:
            if parameter.name not in self.parameters:
                self.parameters[parameter.name] = allocate(parameter.shape, "float32")
            self.parameters[parameter.name][...] = parameter.draw(plan.seed)
        self._share = np.zeros((), np.float32)
        self._workspaces: dict[int, Workspace] = {}
        self._bound: dict[tuple[int, int, int], Bound] = {}
        self._scoring: Bound | None = None

    def find(self, n_rows: int, slot: int, gradients: Array) -> Bound:
        """Return the graph for a lane that has this slot to itself, and writes these gradients."""
        key = n_rows, slot, id(gradients)
        if key not in self._bound:
            targets = {GRADIENT + name: g for name, g in self._own.layout.view(gradients).items()}
            self._bound[key] = self._bind(self._own.training[n_rows], slot, targets)
        return self._bound[key]

    def forward(self, bound: Bound, rows: Rows, chosen: Ints, step: int, lane: int) -> float:
        """Return the sum of the rows' weighted losses, or 0 if another stage has that."""
        for name, array in bound.inputs.items():
            rows.fields[name].take(chosen, 0, array, "clip")
        for name, stream in bound.program.random_keys.items():
            bound.arrays[name][...] = derive_key(self._plan.seed, "random key", step, lane, stream)
        self._port.first_tag = tag_values(lane)
        bound.program.run(is_backward=False)
        return float(bound.arrays.get(LOSS, 0.0))

    def backward(
        self, bound: Bound, lane: int, share: float, on_bucket: Callable[[int], None]
    ) -> None:
        """Write `share` times the gradients, and call `on_bucket` as each bucket is complete."""
        self._share[...] = share
        self._port.first_tag, bound.program.on_notify = tag_values(lane), on_bucket
        bound.program.run(is_backward=True)

    def score(self, rows: Rows) -> Floats2:
        """Return the (outputs, rows) scores. Stages other than the scoring one have no rows."""
        bound = self._scoring = self._scoring or self._bind(self._own.scoring, 0, {})
        has_scores, n_outputs = SCORES in bound.arrays, self._plan.scaling.schema.target.n_outputs
        scores = np.empty((rows.count * has_scores, n_outputs), np.float32)
        for block, start in enumerate(range(0, rows.count, SCORED_ROWS)):
            fill_block(bound.inputs, rows.fields, start)
            self._port.first_tag = tag_values(block)
            bound.program.run(is_backward=False)
            if has_scores:
                scores[start : start + SCORED_ROWS] = bound.arrays[SCORES][: rows.count - start]
        return self._plan.scaling.unscale_scores(scores)

    def _bind(self, part: LoweredGraph, slot: int, targets: Mapping[str, Array]) -> Bound:
        arrays = {**self.parameters, **targets, SHARE: self._share}
        values = part.list_variables() | part.forward.writes | part.backward.writes
        for name in values.keys() - arrays.keys():
            arrays[name] = allocate(values[name].type.sizes, values[name].type.dtype)
        workspace = self._workspaces.setdefault(slot, Workspace())
        program = Program(part, arrays, workspace, self._threads)
        program.transport = self._port
        return Bound(program, arrays, {n: a for n, a in arrays.items() if n in self._plan.inputs})


def fill_block(inputs: Mapping[str, Array], fields: Mapping[str, Array], start: int) -> None:
    """Copy in the rows from `start` on. A short block is padded with its first row."""
    for name, array in inputs.items():
        block = fields[name][start : start + len(array)]
        array[: len(block)], array[len(block) :] = block, block[0]
