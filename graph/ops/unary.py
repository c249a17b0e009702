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
    source = source or op_name + "(float64({0}))"
    op = define_op(op_name, ElementwiseOp, kernel, source, **members)

    def function(x: Operand, *, name: str | None = None) -> Symbol:
        return apply(op, x, name=name)

    return name_function(function, op_name)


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


@register_op("gelu")
class Gelu(ElementwiseOp):
    """`x` times the normal distribution function, or its approximation by a sigmoid of a cubic."""

    approximate: bool = False
    operands = "floats"

    def kernel(self, x: Array) -> Any:
        if self.approximate:
            return 0.5 * x * (1 + np.tanh(_SLOPE / 2 * (x + _CUBIC * x**3)))
        return x * _normal_cdf(x)

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        gate = self._gate(x)
        if not self.approximate:
            return g * (gate + x * _normal_density(x))
        return g * (gate + y * (1 - gate) * _SLOPE * (1 + 3 * _CUBIC * x * x))

    def expand(self, x: Symbol) -> Symbol:
        return x * self._gate(x)

    def _gate(self, x: Symbol) -> Symbol:
        return sigmoid(_SLOPE * (x + _CUBIC * x * x * x)) if self.approximate else normal_cdf(x)


def gelu(x: Operand, approximate: bool = False, *, name: str | None = None) -> Symbol:
    """The exact GELU, or with `approximate` the common form by `tanh`, which is faster."""
    return apply(Gelu(approximate), x, name=name)
