"""Elementwise functions of one input, including the activations."""

import math
from typing import Any

import numpy as np

from ...core.cpu.jit import Array, Floats, Out, kernel
from ..ir.op import register_op
from ..symbol import Operand, Symbol, apply
from .elementwise import ElementwiseOp
from .logic import where


class _FloatFunction(ElementwiseOp):
    """The base of functions that take integers as floats."""

    operands = "floats"


@register_op("exp")
class Exp(_FloatFunction):
    """The exponential."""

    source = "exp(float64({0}))"
    kernel = np.exp

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return g * y


@register_op("log")
class Log(_FloatFunction):
    """The natural logarithm."""

    source = "log(float64({0}))"
    kernel = np.log

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return g / x


@register_op("log1p")
class Log1p(_FloatFunction):
    """`log(1 + x)`, accurate near 0."""

    source = "log1p(float64({0}))"
    kernel = np.log1p

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return g / (1 + x)


@register_op("sqrt")
class Sqrt(_FloatFunction):
    """The square root."""

    source = "np.sqrt({0})"
    kernel = np.sqrt

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return g / (2 * y)


@register_op("abs")
class Abs(ElementwiseOp):
    """The absolute value. Its gradient at 0 is 0."""

    source = "abs({0})"
    kernel = np.abs

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return where(x == 0, 0, where(x < 0, -g, g))


@register_op("tanh")
class Tanh(_FloatFunction):
    """The hyperbolic tangent."""

    source = "tanh(float64({0}))"
    kernel = np.tanh

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return g * (1 - y * y)


@register_op("sigmoid")
class Sigmoid(_FloatFunction):
    """`1 / (1 + exp(-x))`."""

    source = "sigmoid(float64({0}))"

    def kernel(self, x: Array) -> Any:
        tail = np.exp(-np.abs(x))
        return np.where(x >= 0, 1, tail) / (1 + tail)

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return g * y * (1 - y)


@register_op("softplus")
class Softplus(_FloatFunction):
    """`log(1 + exp(x))`."""

    source = "softplus(float64({0}))"

    def kernel(self, x: Array) -> Array:
        return np.logaddexp(x, 0)

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return g * sigmoid(x)


@register_op("relu")
class Relu(ElementwiseOp):
    """`max(x, 0)`. Its gradient at 0 is 0."""

    source = "select({0} <= 0, {T}(0), {0})"

    def kernel(self, x: Array) -> Array:
        return np.where(x <= 0, 0, x)

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return where(y <= 0, 0, g)  # From the output, so that the input need not be kept.


@register_op("normal_cdf")
class NormalCdf(_FloatFunction):
    """The standard normal distribution function."""

    source = "normal_cdf(float64({0}))"

    def kernel(self, x: Array) -> Array:
        return _normal_cdf(x)

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return g * _normal_density(x)


@register_op("gelu")
class Gelu(_FloatFunction):
    """`x` times the normal distribution function, or its approximation by a sigmoid of a cubic."""

    approximate: bool = False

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
        if self.approximate:
            return sigmoid(_SLOPE * (x + _CUBIC * x * x * x))
        return apply(NormalCdf(), x)


_SLOPE, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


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


def exp(x: Operand, *, name: str | None = None) -> Symbol:
    return apply(Exp(), x, name=name)


def log(x: Operand, *, name: str | None = None) -> Symbol:
    return apply(Log(), x, name=name)


def log1p(x: Operand, *, name: str | None = None) -> Symbol:
    return apply(Log1p(), x, name=name)


def sqrt(x: Operand, *, name: str | None = None) -> Symbol:
    return apply(Sqrt(), x, name=name)


def abs(x: Operand, *, name: str | None = None) -> Symbol:
    return apply(Abs(), x, name=name)


def tanh(x: Operand, *, name: str | None = None) -> Symbol:
    return apply(Tanh(), x, name=name)


def sigmoid(x: Operand, *, name: str | None = None) -> Symbol:
    return apply(Sigmoid(), x, name=name)


def softplus(x: Operand, *, name: str | None = None) -> Symbol:
    return apply(Softplus(), x, name=name)


def relu(x: Operand, *, name: str | None = None) -> Symbol:
    return apply(Relu(), x, name=name)


def gelu(x: Operand, approximate: bool = False, *, name: str | None = None) -> Symbol:
    """The exact GELU, or with `approximate` the common form by `tanh`, which is faster."""
    return apply(Gelu(approximate), x, name=name)
