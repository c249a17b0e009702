"""The arithmetic operators, and `maximum`, `minimum` and `clip`."""

from typing import ClassVar

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError
from ..ir.op import register_op
from ..ir.shapes import NamedShapes, Shapes
from ..ir.types import FLOATS
from ..symbol import Operand, Symbol, apply
from .elementwise import ElementwiseOp, read_scalar, share_shape
from .logic import where


class _Binary(ElementwiseOp):
    """The base of elementwise ops of two inputs.

    Without `broadcast` the shapes must be equal, so each can be inferred from the other.
    """

    inputs: ClassVar[tuple[str, ...]] = ("a", "b")
    broadcast: bool = True

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        return {} if self.broadcast else share_shape(self.inputs, [*inputs, *outputs])


@register_op("add")
class Add(_Binary):
    """`a + b`."""

    source = "{0} + {1}"
    kernel = np.add

    def partials(self, g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
        return g, g


@register_op("subtract")
class Subtract(_Binary):
    """`a - b`."""

    source = "{0} - {1}"
    kernel = np.subtract

    def partials(self, g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
        return g, -g


@register_op("multiply")
class Multiply(_Binary):
    """`a * b`."""

    source = "{0} * {1}"
    kernel = np.multiply

    def partials(self, g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
        return g * b, g * a


@register_op("divide")
class Divide(_Binary):
    """`a / b`, in floats."""

    operands = "floats"
    source = "{0} / {1}"
    kernel = np.divide

    def partials(self, g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
        share = g / b
        return share, -share * y


@register_op("mod")
class Mod(_Binary):
    """`a % b`. The remainder has the divisor's sign, as in Python, and `a % 0` is 0."""

    def choose_source(self, *dtypes: str) -> str | None:
        return "select({1} == 0, {T}(0), {T}({0} % {1}))" if dtypes[0] in FLOATS else None

    def kernel(self, a: Array, b: Array) -> Array:
        return np.where(b == 0, 0, a % b)

    def partials(self, g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
        # The quotient is taken from the remainder, so the two agree where `a / b` rounds.
        return where(b == 0, 0, g), where(b == 0, 0, -g * apply(Round(), (a - y) / b))


@register_op("power")
class Power(_Binary):
    """`a ** b`."""

    def choose_source(self, *dtypes: str) -> str | None:
        return "math.pow({0}, {1})" if dtypes[0] in FLOATS else None

    def kernel(self, a: Array, b: Array) -> Array:
        if a.dtype.kind == "i" and (b < 0).any():
            raise GraphError("an integer has no negative power; cast it to a float")
        return np.power(a, b)

    def partials(self, g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
        # Where a factor is 0, the other is kept finite.
        exponent = apply("cast_like", b, y)
        by_base = exponent * a ** where(exponent == 0, 1, exponent - 1)
        base = apply("cast_like", a, y)
        return g * by_base, g * y * apply("log", where(base == 0, 1, base))

    def expand(self, a: Symbol, b: Symbol) -> Symbol | None:
        exponent = read_scalar(b)
        if b.shape or exponent not in (1, 2, 3):
            return None
        return a if exponent == 1 else a * a if exponent == 2 else a * a * a


@register_op("negative")
class Negative(ElementwiseOp):
    """`-x`."""

    source = "-{0}"
    kernel = np.negative

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return -g


@register_op("round")
class Round(ElementwiseOp):
    """The nearest whole number, with ties to even."""

    operands = "floats"
    differentiable = False
    source = "np.rint({0})"
    kernel = np.rint


class _Extremum(_Binary):
    """The base of `Maximum` and `Minimum`. NaN wins, and equal inputs share the gradient evenly."""

    def partials(self, g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
        share = where(a == b, 0.5 * g, g)
        return where(a == y, share, 0), where(b == y, share, 0)


@register_op("maximum")
class Maximum(_Extremum):
    """The larger input."""

    source = "select(({0} >= {1}) | ({0} != {0}), {0}, {1})"
    kernel = np.maximum


@register_op("minimum")
class Minimum(_Extremum):
    """The smaller input."""

    source = "select(({0} <= {1}) | ({0} != {0}), {0}, {1})"
    kernel = np.minimum


@register_op("clip")
class Clip(ElementwiseOp):
    """`x`, limited to a range. At a bound, the gradient goes to `x`."""

    inputs = ("x", "low", "high")

    def kernel(self, x: Array, low: Array, high: Array) -> Array:
        return np.clip(x, low, high)

    def partials(self, g: Symbol, y: Symbol, x: Symbol, low: Symbol, high: Symbol) -> list[Symbol]:
        at_bound = where(y == x, 0, g)
        return [where(y == x, g, 0), where(y == high, 0, at_bound), where(y == high, at_bound, 0)]

    def expand(self, x: Symbol, low: Symbol, high: Symbol) -> Symbol:
        return minimum(maximum(x, low), high)


def add(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    return apply(Add(), a, b, name=name)


def subtract(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    return apply(Subtract(), a, b, name=name)


def multiply(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    return apply(Multiply(), a, b, name=name)


def divide(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    return apply(Divide(), a, b, name=name)


def mod(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """The remainder with the divisor's sign, as in Python, except that `a % 0` is 0."""
    return apply(Mod(), a, b, name=name)


def power(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    return apply(Power(), a, b, name=name)


def negative(x: Operand, *, name: str | None = None) -> Symbol:
    return apply(Negative(), x, name=name)


def maximum(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    return apply(Maximum(), a, b, name=name)


def minimum(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    return apply(Minimum(), a, b, name=name)


def clip(
    x: Operand, low: Operand = None, high: Operand = None, *, name: str | None = None
) -> Symbol:
    """Limit `x` to the bounds, either of which may be None."""
    if low is None and high is None:
        raise GraphError("clip needs a low bound, a high bound, or both")
    if low is None or high is None:
        return minimum(x, high, name=name) if low is None else maximum(x, low, name=name)
    return apply(Clip(), x, low, high, name=name)
