"""Optimizer updates. Each updates a variable and its own state, and returns the new weight."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError
from ..ir.op import register_op
from ..ir.shapes import NamedShapes, Shape, Shapes, check_rank, merge_shapes
from ..ir.types import TensorType
from ..native.tasks import Plan
from ..symbol import Operand, Symbol, apply
from .arithmetic import maximum
from .base import Op, SameShapeOp
from .elementwise import share_shape
from .indexing import Gather, ScatterAdd, check_indices
from .logic import cast
from .unary import sqrt


class _Symbols:
    """The functions that an update needs beyond the operators, under NumPy's names."""

    sqrt, maximum, astype = staticmethod(sqrt), staticmethod(maximum), staticmethod(cast)


class _Update(SameShapeOp):
    """The base of optimizer ops, each of which writes its equations once, in `step`.

    `step(np, ...)` is the kernel, and `step(_Symbols, ...)` builds the same as a graph.
    """

    differentiable = False
    #: Scalar inputs that stay in float64, since `1 - beta ** t` cancels.
    powers: ClassVar[tuple[str, ...]] = ()
    step: ClassVar[Callable[..., list[Any]]]

    def check(self) -> None:
        for name, value in vars(self).items():
            if name in ("beta1", "beta2", "rho", "momentum") and not 0 <= value < 1:
                raise GraphError(f"{name} must be at least 0 and below 1, not {value}")
            if value < 0:
                raise GraphError(f"{name} must be 0 or more, not {value}")

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        named = dict(zip(self.inputs, inputs, strict=True))
        alike = ("gradient", *self.states)
        return dict.fromkeys(self.inputs, ()) | share_shape(alike, [named[name] for name in alike])

    def operand_dtypes(self, *types: TensorType) -> tuple[str, ...]:
        named = {name: t.dtype for name, t in zip(self.inputs, types, strict=True)}
        is_wide = named["weight"] in ("float32", "float64")  # In float16, epsilon would be 0.
        if not is_wide or any(named[s] != named["weight"] for s in self.states):
            raise GraphError("the weight and its state must be all float32, or all float64")
        return tuple("float64" if name in self.powers else named["weight"] for name in self.inputs)

    def default_input(self, name: str) -> Op | None:
        beta = name.removesuffix("_power")
        return NextPower(getattr(self, beta)) if name in self.powers else None

    def initial_value(self, name: str, shape: tuple[int, ...]) -> float | None:
        return 0.0 if name in self.states[1:] else None

    def kernel(self, *arrays: Array) -> list[Array]:
        states = self.step(np, *arrays)
        return [states[0], *states]

    def expand(self, *inputs: Symbol) -> list[Symbol]:
        states = self.step(_Symbols, *inputs)
        return [states[0], *states]


@register_op("sgd_update")
class SgdUpdate(_Update):
    weight_decay: float = 0.0
    inputs = ("weight", "gradient", "learning_rate")
    states = ("weight",)

    def step(self, _: Any, w: Any, g: Any, rate: Any) -> list[Any]:
        return [w - rate * (g + self.weight_decay * w if self.weight_decay else g)]

    def expand(self, *inputs: Symbol) -> list[Symbol]:
        """An embedding's gradient is 0 but for the rows of the batch, so only those are touched."""
        weight, gradient, rate = inputs
        if self.weight_decay or gradient.operation.op != ScatterAdd(0, wrap=False):
            return super().expand(*inputs)
        ids = Symbol(gradient.operation.input(1))
        (rows,) = self.step(_Symbols, _take_rows(weight, ids), _take_rows(gradient, ids), rate)
        return [apply(PutRows(), weight, rows, ids)] * 2


def _take_rows(x: Symbol, ids: Symbol) -> Symbol:
    """The gradient of a lookup of these ids gives its rows without ever being made whole."""
    if x.operation.op == ScatterAdd(0, wrap=False) and x.operation.input(1) == ids.as_output:
        return apply(SumById(), Symbol(x.operation.input(0)), ids)
    return apply(Gather(0, wrap=False), x, ids)


@register_op("sf.sum_by_id")
class SumById(SameShapeOp):
    """For each of `rows`, the sum of all those that have its id."""

    inputs = ("rows", "ids")
    differentiable = False

    def shape(self, x: Shape, *others: Shape) -> Shape:
        merge_shapes(x[: len(others[0])], others[0])
        return x

    def kernel(self, rows: Array, ids: Array) -> Any:
        distinct, places = np.unique(ids, return_inverse=True)
        sums = np.zeros((len(distinct), *rows.shape[ids.ndim :]), rows.dtype)
        np.add.at(sums, places.reshape(ids.shape), rows)
        return sums[places.reshape(ids.shape)]


@register_op("sf.put_rows")
class PutRows(SameShapeOp):
    """`x` with `rows` at `ids`. In the memory of `x`, it costs by the ids."""

    inputs = ("x", "rows", "ids")
    differentiable = False

    def shape(self, x: Shape, *others: Shape) -> Shape:
        return ScatterAdd().shape(others[0], others[1], x)

    def kernel(self, *arrays: Array) -> Array:
        self._put(out := np.empty_like(arrays[0]), *arrays)
        return out

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        return [lambda: self._put(outputs[0], *inputs)]

    def _put(self, out: Array, x: Array, rows: Array, ids: Array) -> None:
        positions = check_indices(ids, len(x), wrap=False)
        if not np.may_share_memory(out, x):
            positions, rows = positions.copy(), rows.copy()  # It may have their memory instead.
            np.copyto(out, x)
        out[positions] = rows


@register_op("momentum_update")
class MomentumUpdate(_Update):
    momentum: float = 0.9
    nesterov: bool = False
    weight_decay: float = 0.0
    inputs = ("weight", "gradient", "learning_rate", "velocity")
    states = ("weight", "velocity")

    def step(self, _: Any, w: Any, g: Any, rate: Any, velocity: Any) -> list[Any]:
        g = g + self.weight_decay * w if self.weight_decay else g
        velocity = self.momentum * velocity + g
        return [w - rate * (g + self.momentum * velocity if self.nesterov else velocity), velocity]


@register_op("adam_update")
class AdamUpdate(_Update):
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    powers = ("beta1_power", "beta2_power")
    inputs = ("weight", "gradient", "learning_rate", "mean", "variance", *powers)
    states = ("weight", "mean", "variance")

    def step(self, xp: Any, w: Any, g: Any, rate: Any, m: Any, v: Any, *powers: Any) -> list[Any]:
        m = self.beta1 * m + (1 - self.beta1) * g
        v = self.beta2 * v + (1 - self.beta2) * g * g
        size = xp.astype(rate / (1 - powers[0]), w.dtype)
        correction = xp.astype(1 / xp.sqrt(1 - powers[1]), w.dtype)
        w = w * (1 - rate * self.weight_decay) if self.weight_decay else w
        return [w - size * m / (xp.sqrt(v) * correction + self.epsilon), m, v]


@register_op("sparse_adam_update")
class SparseAdamUpdate(AdamUpdate):
    """Adam on the rows at `ids` alone. The other rows keep their weights and their moments."""

    inputs = (*AdamUpdate.inputs, "ids")  # type: ignore[assignment]

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        return {**super().input_shapes(inputs, outputs), "ids": inputs[-1]}

    def shape(self, x: Shape, *others: Shape) -> Shape:
        check_rank("the weight", x, 1, or_more=True)
        return x

    def operand_dtypes(self, *types: TensorType) -> tuple[str, ...]:
        return *super().operand_dtypes(*types)[:-1], types[-1].dtype

    def step(self, xp: Any, w: Any, g: Any, rate: Any, m: Any, v: Any, *rest: Any) -> list[Any]:
        *powers, ids = rest
        take: Any = _take_rows if xp is _Symbols else Gather(0, wrap=False).kernel
        put: Any = functools.partial(apply, PutRows()) if xp is _Symbols else PutRows().kernel
        w_rows, g_rows, m_rows, v_rows = (take(x, ids) for x in (w, g, m, v))
        new = AdamUpdate.step(self, xp, w_rows, g_rows, rate, m_rows, v_rows, *powers)
        return [put(x, rows, ids) for x, rows in zip((w, m, v), new, strict=True)]


@register_op("adamax_update")
class AdamaxUpdate(_Update):
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    inputs = ("weight", "gradient", "learning_rate", "mean", "norm", "beta1_power")
    states = ("weight", "mean", "norm")
    powers = ("beta1_power",)

    def step(self, xp: Any, w: Any, g: Any, rate: Any, m: Any, u: Any, power: Any) -> list[Any]:
        m = self.beta1 * m + (1 - self.beta1) * g
        u = xp.maximum(abs(g), self.beta2 * u + self.epsilon)
        return [w - xp.astype(rate / (1 - power), w.dtype) * m / u, m, u]


@register_op("adadelta_update")
class AdadeltaUpdate(_Update):
    rho: float = 0.9
    epsilon: float = 1e-6
    inputs = ("weight", "gradient", "learning_rate", "gradient_squares", "update_squares")
    states = ("weight", "gradient_squares", "update_squares")

    def step(self, xp: Any, w: Any, g: Any, rate: Any, a: Any, b: Any) -> list[Any]:
        a = self.rho * a + (1 - self.rho) * g * g
        d = -g * xp.sqrt((b + self.epsilon) / (a + self.epsilon))
        return [w + rate * d, a, self.rho * b + (1 - self.rho) * d * d]


@register_op("next_power")
class NextPower(SameShapeOp):
    """Gives `beta ** t` at step t, from 1. Its state is the power that the next step will get."""

    beta: float
    inputs = states = ("value",)
    differentiable = False

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        return {"value": ()}

    def variable_dtype(self, name: str) -> str:
        return "float64"

    def initial_value(self, name: str, shape: tuple[int, ...]) -> float:
        return self.beta

    def kernel(self, power: Any) -> list[Any]:
        return [power, power * self.beta]

    def expand(self, power: Symbol) -> list[Symbol]:
        return self.kernel(power)


def _update(op: _Update, weight: Symbol, *rest: Operand, name: str | None) -> Symbol:
    """The state is named after its weight, so a graph that is built again can share it."""
    if name is None and isinstance(weight, Symbol) and len(op.states) > 1:
        name = f"{weight.name}_{op.name.removesuffix('_update')}"
    return apply(op, weight, *rest, name=name)


def sgd_update(
    weight: Symbol,
    gradient: Operand,
    learning_rate: Operand,
    *,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0.0,
    velocity: Symbol | None = None,
    name: str | None = None,
) -> Symbol:
    """SGD: `g += weight_decay * w; v = momentum * v + g; w -= rate * v`.

    With `nesterov`, the step is `g + momentum * v`. Without momentum there is no state.
    """
    if not momentum and not nesterov and velocity is None:
        return apply(SgdUpdate(weight_decay), weight, gradient, learning_rate, name=name)
    op = MomentumUpdate(momentum, nesterov, weight_decay)
    return _update(op, weight, gradient, learning_rate, velocity, name=name)


def adam_update(
    weight: Symbol,
    gradient: Operand,
    learning_rate: Operand = 1e-3,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
    mean: Symbol | None = None,
    variance: Symbol | None = None,
    beta1_power: Operand = None,
    beta2_power: Operand = None,
    ids: Operand = None,
    name: str | None = None,
) -> Symbol:
    """Adam, with the decoupled weight decay of AdamW.

    A power, `beta ** t`, that is given is the caller's to advance. One left out advances itself.
    With `ids`, only those rows of a table move, as in PyTorch's `SparseAdam`.
    """
    op = (AdamUpdate if ids is None else SparseAdamUpdate)(beta1, beta2, epsilon, weight_decay)
    states = mean, variance, beta1_power, beta2_power, *([] if ids is None else [ids])
    return _update(op, weight, gradient, learning_rate, *states, name=name)


def adamax_update(
    weight: Symbol,
    gradient: Operand,
    learning_rate: Operand = 1e-3,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    mean: Symbol | None = None,
    norm: Symbol | None = None,
    beta1_power: Operand = None,
    name: str | None = None,
) -> Symbol:
    """Adamax, which is Adam with a running maximum in place of the variance.

    `m = b1*m + (1 - b1)*g; u = max(|g|, b2*u + epsilon); w -= rate / (1 - b1**t) * m / u`.
    PyTorch adds epsilon to `|g|` instead. `beta1_power` is as in `adam_update`.
    """
    op = AdamaxUpdate(beta1, beta2, epsilon)
    return _update(op, weight, gradient, learning_rate, mean, norm, beta1_power, name=name)


def adadelta_update(
    weight: Symbol,
    gradient: Operand,
    learning_rate: Operand = 1.0,
    *,
    rho: float = 0.9,
    epsilon: float = 1e-6,
    gradient_squares: Symbol | None = None,
    update_squares: Symbol | None = None,
    name: str | None = None,
) -> Symbol:
    """Adadelta, with `a` the gradient's squares and `b` the update's.

    `a = rho*a + (1-rho)*g*g; d = -g*sqrt((b + eps)/(a + eps)); b = rho*b + (1-rho)*d*d`.
    Then `w += rate * d`.
    """
    op = AdadeltaUpdate(rho, epsilon)
    return _update(op, weight, gradient, learning_rate, gradient_squares, update_squares, name=name)
