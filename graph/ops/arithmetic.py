"""The arithmetic operators, and the ops that choose between their inputs by size."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError
from ..ir.op import register_op
from ..ir.types import FLOATS, PartialShape
from ..symbol import Operand, Symbol, apply
from .elementwise import ElementwiseOp, read_scalar, share_shape
from .logic import where


class _Binary(ElementwiseOp):
    """Without `broadcast` the shapes must be equal, so each can be inferred from the other."""

    inputs: ClassVar[tuple[str, ...]] = ("a", "b")
    broadcast: bool = True

    def input_shapes(
        self, inputs: Sequence[PartialShape], outputs: Sequence[PartialShape]
    ) -> Mapping[str, PartialShape]:
        return {} if self.broadcast else share_shape(self.inputs, [*inputs, *outputs])


@register_op("add")
class Add(_Binary):
    source = "{0} + {1}"

    def kernel(self, a: Array, b: Array) -> Array:
        return a + b

    def partials(self, g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
        return g, g


@register_op("subtract")
class Subtract(_Binary):
    source = "{0} - {1}"

    def kernel(self, a: Array, b: Array) -> Array:
        return a - b

    def partials(self, g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
        return g, -g


@register_op("multiply")
class Multiply(_Binary):
    source = "{0} * {1}"

    def kernel(self, a: Array, b: Array) -> Array:
        return a * b

    def partials(self, g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
        return g * b, g * a


@register_op("divide")
class Divide(_Binary):
    operands = "floats"
    source = "{0} / {1}"

    def kernel(self, a: Array, b: Array) -> Array:
        return a / b

    def partials(self, g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
        share = g / b
        return share, -share * y


@register_op("mod")
class Mod(_Binary):
    """The remainder has the divisor's sign, as in Python, and `a % 0` is 0."""

    def choose_source(self, *dtypes: str) -> str | None:
        return "select({1} == 0, {T}(0), {T}({0} % {1}))" if dtypes[0] in FLOATS else None

    def kernel(self, a: Array, b: Array) -> Array:
        return np.where(b == 0, 0, a % b)

    def partials(self, g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
        # The quotient is taken from the remainder, so the two agree where `a / b` rounds.
        return where(b == 0, 0, g), where(b == 0, 0, -g * apply(Round(), (a - y) / b))


@register_op("power")
class Power(_Binary):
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
    source = "-{0}"

    def kernel(self, x: Array) -> Array:
        return -x

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return -g


@register_op("round")
class Round(ElementwiseOp):
    operands = "floats"
    differentiable = False
    source = "np.rint({0})"

    def kernel(self, x: Array) -> Array:
        return np.rint(x)


@register_op("maximum")
class Maximum(_Binary):
    """NaN wins. Equal inputs share the gradient evenly."""

    source = "select(({0} >= {1}) | ({0} != {0}), {0}, {1})"

    def kernel(self, a: Array, b: Array) -> Array:
        return np.maximum(a, b)

    def partials(self, g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
        share = where(a == b, 0.5 * g, g)
        return where(a == y, share, 0), where(b == y, share, 0)


@register_op("minimum")
class Minimum(Maximum):
    source = "select(({0} <= {1}) | ({0} != {0}), {0}, {1})"

    def kernel(self, a: Array, b: Array) -> Array:
        return np.minimum(a, b)


@register_op("clip")
class Clip(ElementwiseOp):
    """At a bound, the gradient goes to `x`."""

    inputs = ("x", "low", "high")

    def kernel(self, x: Array, low: Array, high: Array) -> Array:
        return np.clip(x, low, high)

    def partials(self, g: Symbol, y: Symbol, x: Symbol, low: Symbol, high: Symbol) -> list[Symbol]:
        moved = where(y == x, 0, g)
        return [where(y == x, g, 0), where(y == high, 0, moved), where(y == high, moved, 0)]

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
    """Hold `x` between the bounds, either of which may be None."""
    if low is None and high is None:
        raise GraphError("clip needs a low bound, a high bound, or both")
    if low is None or high is None:
        return minimum(x, high, name=name) if low is None else maximum(x, low, name=name)
    return apply(Clip(), x, low, high, name=name)
