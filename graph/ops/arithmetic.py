"""The arithmetic operators, and `maximum`, `minimum` and `clip`."""

from collections.abc import Callable
from typing import ClassVar, Protocol

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError
from ..ir.op import register_op
from ..ir.shapes import NamedShapes, Shapes
from ..ir.types import FLOATS
from ..symbol import Operand, Symbol, apply
from .elementwise import ElementwiseOp, define_op, name_function, read_scalar, share_shape
from .logic import where


class _Binary(ElementwiseOp):
    """The base of elementwise ops of two inputs.

    Without `broadcast` the shapes must be equal, so each can be inferred from the other.
    """

    inputs: ClassVar[tuple[str, ...]] = ("a", "b")
    broadcast: bool = True

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        return {} if self.broadcast else share_shape(self.inputs, [*inputs, *outputs])


class _BinaryFunction(Protocol):
    def __call__(self, a: Operand, b: Operand, *, name: str | None = None) -> Symbol: ...


def _define(
    op_name: str,
    source: str,
    partials: Callable[[Symbol, Symbol, Symbol, Symbol], tuple[Symbol, Symbol]],
    operands: str = "numbers",
) -> _BinaryFunction:
    """Register an op with NumPy's kernel of that name, and return its function."""
    members = {"partials": staticmethod(partials), "operands": operands}
    op = define_op(op_name, _Binary, getattr(np, op_name), source, **members)

    def function(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
        return apply(op, a, b, name=name)

    return name_function(function, op_name)


def _divide_partials(g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
    share = g / b
    return share, -share * y


def _extremum_partials(g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
    """Equal inputs share the gradient evenly."""
    share = where(a == b, 0.5 * g, g)
    return where(a == y, share, 0), where(b == y, share, 0)


add = _define("add", "{0} + {1}", lambda g, y, a, b: (g, g))
subtract = _define("subtract", "{0} - {1}", lambda g, y, a, b: (g, -g))
multiply = _define("multiply", "{0} * {1}", lambda g, y, a, b: (g * b, g * a))
divide = _define("divide", "{0} / {1}", _divide_partials, "floats")
# In these two, NaN wins.
maximum = _define("maximum", "select(({0} >= {1}) | ({0} != {0}), {0}, {1})", _extremum_partials)
minimum = _define("minimum", "select(({0} <= {1}) | ({0} != {0}), {0}, {1})", _extremum_partials)
define_op("round", ElementwiseOp, np.rint, "np.rint({0})", operands="floats", differentiable=False)


@register_op("mod")
class Mod(_Binary):
    def choose_source(self, *dtypes: str) -> str | None:
        return "select({1} == 0, {T}(0), {T}({0} % {1}))" if dtypes[0] in FLOATS else None

    def kernel(self, a: Array, b: Array) -> Array:
        return np.where(b == 0, 0, a % b)

    def partials(self, g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
        # The quotient is taken from the remainder, so the two agree where `a / b` rounds.
        return where(b == 0, 0, g), where(b == 0, 0, -g * apply("round", (a - y) / b))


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


@register_op("clip")
class Clip(ElementwiseOp):
    """`x`, limited to a range. At a bound, the gradient goes to `x`."""

    inputs = ("x", "low", "high")
    kernel = staticmethod(np.clip)

    def partials(self, g: Symbol, y: Symbol, x: Symbol, low: Symbol, high: Symbol) -> list[Symbol]:
        at_bound = where(y == x, 0, g)
        return [where(y == x, g, 0), where(y == high, 0, at_bound), where(y == high, at_bound, 0)]

    def expand(self, x: Symbol, low: Symbol, high: Symbol) -> Symbol:
        return minimum(maximum(x, low), high)


def mod(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """The remainder with the divisor's sign, as in Python, except that `a % 0` is 0."""
    return apply(Mod(), a, b, name=name)


def power(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """`a ** b`."""
    return apply(Power(), a, b, name=name)


def clip(
    x: Operand, low: Operand = None, high: Operand = None, *, name: str | None = None
) -> Symbol:
    """Limit `x` to the bounds, either of which may be None."""
    if low is None and high is None:
        raise GraphError("clip needs a low bound, a high bound, or both")
    if low is None or high is None:
        return minimum(x, high, name=name) if low is None else maximum(x, low, name=name)
    return apply(Clip(), x, low, high, name=name)
