"""Elementwise functions of one input, including the activations."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ...core.cpu.jit import Array, Floats, Out, kernel
from ..ir.op import register_op
from ..symbol import Operand, Symbol, apply
from .elementwise import ElementwiseOp, define_op, name_function
from .logic import where

_SLOPE, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


class _UnaryFunction(Protocol):
    def __call__(self, x: Operand, *, name: str | None = None) -> Symbol: ...


def _define(
    op_name: str,
    kernel: Callable[[Array], Any],
    partial: Callable[[Symbol, Symbol, Symbol], Symbol],
    source: str = "",
    operands: str = "floats",
) -> _UnaryFunction:
    """Register an op, and return its function. `partial(g, y, x)` is its gradient rule.

    By default, a compiled loop calls the function of that name in `native/scalars.py`.
    """
    members = {"partials": staticmethod(partial), "operands": operands}
    source = source or op_name.removeprefix("sf.") + "(float64({0}))"
    op = define_op(op_name, ElementwiseOp, kernel, source, **members)

    def function(x: Operand, *, name: str | None = None) -> Symbol:
        return apply(op, x, name=name)

    return name_function(function, op_name.removeprefix("sf."))


def compute_sigmoid(x: Array) -> Any:
    """Return `1 / (1 + exp(-x))`, without overflow."""
    tail = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, tail) / (1 + tail)


def _normal_density(x: Symbol) -> Symbol:
    return exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


def _normal_cdf(x: Array) -> Array:
    out = np.empty(x.shape)
    _fill_erfc(np.ravel(x.astype(np.float64) / -math.sqrt(2)), out.reshape(-1))
    return (out / 2).astype(x.dtype)


@kernel
def _fill_erfc(values: Floats, out: Out[Floats]) -> None:
    for i in range(len(values)):
        out[i] = math.erfc(values[i])


negative = _define("negative", np.negative, lambda g, y, x: -g, "-{0}", "numbers")
exp = _define("exp", np.exp, lambda g, y, x: g * y)
log = _define("log", np.log, lambda g, y, x: g / x)
log1p = _define("log1p", np.log1p, lambda g, y, x: g / (1 + x))
sqrt = _define("sqrt", np.sqrt, lambda g, y, x: g / (2 * y), "np.sqrt({0})")
tanh = _define("tanh", np.tanh, lambda g, y, x: g * (1 - y * y))
sigmoid = _define("sigmoid", compute_sigmoid, lambda g, y, x: g * y * (1 - y))
softplus = _define("softplus", lambda x: np.logaddexp(x, 0), lambda g, y, x: g * sigmoid(x))
normal_cdf = _define("normal_cdf", _normal_cdf, lambda g, y, x: g * _normal_density(x))
sin: _UnaryFunction = _define("sf.sin", np.sin, lambda g, y, x: g * cos(x))
cos: _UnaryFunction = _define("sf.cos", np.cos, lambda g, y, x: -g * sin(x))
rsqrt = _define(
    "sf.rsqrt",
    lambda x: 1 / np.sqrt(x),
    lambda g, y, x: -0.5 * g * y * y * y,
    "{T}(1) / np.sqrt({0})",
)
floor = _define("sf.floor", np.floor, lambda g, y, x: 0 * g, "np.floor({0})")
# At 0, the gradients of `abs` and `relu` are 0.
abs = _define(
    "abs", np.abs, lambda g, y, x: where(x == 0, 0, where(x < 0, -g, g)), "abs({0})", "numbers"
)
relu = _define(
    "relu",
    lambda x: np.where(x <= 0, 0, x),
    lambda g, y, x: where(y <= 0, 0, g),  # From the output, so that the input need not be kept.
    "select({0} <= 0, {T}(0), {0})",
    "numbers",
)


@register_op("sf.gate")
class Gate(ElementwiseOp):
    """The sigmoid inside an activation. Float32 stays float32, which is faster and less exact."""

    operands = "floats"
    kernel = staticmethod(compute_sigmoid)

    def choose_source(self, *dtypes: str) -> str:
        return "sigmoid32({0})" if dtypes[0] == "float32" else "sigmoid({0})"

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return g * y * (1 - y)


@register_op("sf.silu")
class Silu(ElementwiseOp):
    operands = "floats"

    def kernel(self, x: Array) -> Any:
        return x * compute_sigmoid(x)

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        gate = apply(Gate(), x)
        return g * (gate + y * (1 - gate))

    def expand(self, x: Symbol) -> Symbol:
        return x * apply(Gate(), x)


@register_op("gelu")
class Gelu(ElementwiseOp):
    """`x` times the normal distribution function, or its approximation by a sigmoid of a cubic."""

    approximate: bool = False
    operands = "floats"

    def choose_source(self, *dtypes: str) -> str | None:
        return "gelu32({0})" if dtypes[0] == "float32" and not self.approximate else None

    def kernel(self, x: Array) -> Any:
        if self.approximate:
            return 0.5 * x * (1 + np.tanh(_SLOPE / 2 * (x + _CUBIC * x**3)))
        return x * _normal_cdf(x)

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        if not self.approximate:
            return g * apply(GeluSlope(), x)
        gate = self._gate(x)
        return g * (gate + y * (1 - gate) * _SLOPE * (1 + 3 * _CUBIC * x * x))

    def expand(self, x: Symbol) -> Symbol | None:
        return None if self.choose_source(x.type.dtype) else x * self._gate(x)

    def _gate(self, x: Symbol) -> Symbol:
        if self.approximate:
            return apply(Gate(), _SLOPE * (x + _CUBIC * x * x * x))
        return normal_cdf(x)


@register_op("sf.gelu_slope")
class GeluSlope(ElementwiseOp):
    """The derivative of the exact GELU."""

    operands = "floats"

    def choose_source(self, *dtypes: str) -> str | None:
        return "gelu_slope32({0})" if dtypes[0] == "float32" else None

    def kernel(self, x: Array) -> Any:
        return _normal_cdf(x) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return g * (2 - x * x) * _normal_density(x)

    def expand(self, x: Symbol) -> Symbol | None:
        return None if x.type.dtype == "float32" else normal_cdf(x) + x * _normal_density(x)


def silu(x: Operand, *, name: str | None = None) -> Symbol:
    """`x * sigmoid(x)`."""
    return apply(Silu(), x, name=name)


def gelu(x: Operand, approximate: bool = False, *, name: str | None = None) -> Symbol:
    """The exact GELU, or with `approximate` the common form by `tanh`."""
    return apply(Gelu(approximate), x, name=name)
