"""The optimizer, compiled for flat runs of weights, and the norm by which gradients are clipped."""

from collections.abc import Callable, Sequence

import numpy as np

from ... import graph
from ...accumulators.exact import sum_to_limbs
from ...core.cpu.intrinsics import pointer
from ...core.cpu.jit import Array, Floats, Floats32, Ints, Out, kernel
from ...graph.ir.scopes import isolated
from ..parameter_groups import ParameterOptions
from ..planning.plan import Plan
from ..portable_math import power

#: Updates the weights and the optimizer's states to which it is bound.
Update = Callable[[], object]
#: PyTorch's, which keeps a norm of 0 from being divided by.
_CLIP_EPSILON = 1e-6


class OptimizerStep:
    """The optimizer's update as a graph, which can be bound to any flat run of weights."""

    def __init__(self, plan: Plan, threads: int) -> None:
        self._plan, self._threads = plan, threads
        optimizer = plan.settings.optimizer
        self.n_states = optimizer.n_states
        self._scalars: dict[str, Array] = {beta: np.zeros(()) for beta in optimizer.betas}
        self._scalars["scale"] = np.ones((), np.float32)
        self._schedule, self._rate = optimizer.rate, 0.0
        #: For each set of options that is in use, the update and its learning rate.
        self._updates: dict[ParameterOptions, tuple[graph.Symbol, Array]] = {}

    def _build(self, weight_decay: float | None) -> graph.Symbol:
        optimizer = self._plan.settings.optimizer
        with isolated():
            w, g, rate, scale = map(graph.variable, ("w", "g", "rate", "scale"))
            more = [graph.variable(f"state{i}") for i in range(self.n_states)]
            more += [graph.variable(beta, (), "float64") for beta in optimizer.betas]
            params, g = dict(vars(optimizer)), g * scale
            params |= {} if weight_decay is None else {"weight_decay": weight_decay}
            del params["learning_rate"]
            if not optimizer.op_decays and (weight_decay := params.pop("weight_decay")):
                g = g + weight_decay * w
            # Only SGD without momentum has no state, and it has a simpler op.
            op, params = (optimizer.op, params) if self.n_states else ("sgd_update", {})
            with graph.control_dependencies(graph.create(op, w, g, rate, *more, **params)):
                return graph.identity(False)

    def begin_step(self, step: int) -> None:
        """Set the learning rate and the powers of the betas, for a step counted from 0."""
        plan, optimizer = self._plan, self._plan.settings.optimizer
        rate = self._schedule.at(step, plan.batching.steps_per_epoch, plan.horizon)
        self._rate = rate
        for options, (_, own_rate) in self._updates.items():
            own_rate[...] = rate * options.rate_factor
        for beta in optimizer.betas:
            self._scalars[beta][...] = power(getattr(optimizer, beta), step + 1)

    def clip(self, norm: float, max_norm: float) -> None:
        """Have the next updates scale gradients of this norm down to `max_norm`."""
        self._scalars["scale"][...] = min(1.0, max_norm / (norm + _CLIP_EPSILON))

    def bind(
        self, weights: Array, gradients: Array, states: Sequence[Array], options: ParameterOptions
    ) -> Update:
        """Return a call that updates these flat arrays in place."""
        written = {"w": weights} | {f"state{i}": state for i, state in enumerate(states)}
        if options not in self._updates:
            rate: Array = np.array(self._rate * options.rate_factor, np.float32)
            self._updates[options] = self._build(options.weight_decay), rate
        symbol, rate = self._updates[options]
        read = {"g": gradients, "rate": rate, **self._scalars}
        return symbol.bind(read, None, "null", written, threads=self._threads).forward


def sum_squares(values: Array, width: int) -> Ints:
    """Return the sum of squares as limbs. It is exact but within each run of `width` elements."""
    sums = np.empty(len(values) // width)
    _sum_squares(values, width, sums)
    return sum_to_limbs(sums)


@kernel
def _sum_squares(values: Floats32, width: int, sums: Out[Floats]) -> None:
    for run in range(len(sums)):
        x, a, b, c, d = pointer(values, run * width), 0.0, 0.0, 0.0, 0.0
        for i in range(0, width - 3, 4):  # Four sums, so that their additions overlap.
            a, b = a + np.float64(x[i]) ** 2, b + np.float64(x[i + 1]) ** 2
            c, d = c + np.float64(x[i + 2]) ** 2, d + np.float64(x[i + 3]) ** 2
        for i in range(width // 4 * 4, width):
            a += np.float64(x[i]) ** 2
        sums[run] = (a + b) + (c + d)
