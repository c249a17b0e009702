"""Comparisons, masks, `where` and `cast`."""

from typing import Any

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError
from ..ir.op import register_op
from ..ir.shapes import Shape
from ..ir.types import DTYPES, FLOATS, INTEGERS, TensorType, name_dtype
from ..symbol import Operand, Symbol, apply
from .base import Op
from .elementwise import ElementwiseOp, define_op


class _Predicate(ElementwiseOp):
    inputs = ("a", "b")
    operands = "alike"
    differentiable = False

    def dtype(self, *dtypes: str) -> str:
        return "bool"


class _Logical(_Predicate):
    """The base of ops that take bool only. On integers, `&`, `|` and `~` mean something else."""

    def operand_dtypes(self, *types: TensorType) -> tuple[str, ...]:
        if any(t.dtype != "bool" for t in types):
            raise GraphError("it takes bool; compare the values with 0 first")
        return ("bool",) * len(types)


define_op("equal", _Predicate, np.equal, "{0} == {1}")
define_op("not_equal", _Predicate, np.not_equal, "{0} != {1}")
define_op("less", _Predicate, np.less, "{0} < {1}")
define_op("less_equal", _Predicate, np.less_equal, "{0} <= {1}")
define_op("greater", _Predicate, np.greater, "{0} > {1}")
define_op("greater_equal", _Predicate, np.greater_equal, "{0} >= {1}")
define_op("logical_and", _Logical, np.logical_and, "{0} & {1}")
define_op("logical_or", _Logical, np.logical_or, "{0} | {1}")
define_op("logical_not", _Logical, np.logical_not, "not {0}", inputs=("x",))


@register_op("where")
class Where(ElementwiseOp):
    inputs = ("condition", "a", "b")
    operands, unconverted = "alike", ("condition",)
    source = "select({0} != 0, {1}, {2})"
    kernel = staticmethod(np.where)

    def dtype(self, condition: str, a: str, b: str) -> str:
        return a

    def partials(self, g: Symbol, y: Symbol, condition: Symbol, *_: Symbol) -> list[Symbol | None]:
        return [None, where(condition, g, 0), where(condition, 0, g)]


@register_op("cast")
class Cast(ElementwiseOp):
    to: str
    operands = "alike"

    def check(self) -> None:
        object.__setattr__(self, "to", name_dtype(self.to))

    def dtype(self, x: str) -> str:
        return self.to

    def choose_source(self, *dtypes: str) -> str | None:
        return None if self._truncates(dtypes[0]) else "{0}"

    def kernel(self, x: Array) -> Array:
        if self._truncates(name_dtype(x.dtype)):
            limits, whole = np.iinfo(self.to), np.trunc(x, dtype=np.float64)
            if (outside := ~((whole >= limits.min) & (whole < limits.max + 1))).any():
                raise GraphError(f"{self.to} cannot hold the value {x[outside].flat[0]}")
        return x.astype(DTYPES[self.to])

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol | None:
        return apply("sum_like", g, x) if self.to in FLOATS else None

    def expand(self, x: Symbol) -> Symbol | None:
        return x if x.type.dtype == self.to else None

    def _truncates(self, source: str) -> bool:
        return source in FLOATS and self.to in INTEGERS


@register_op("cast_like")
class CastLike(Op):
    """`x` in the dtype of `like`."""

    inputs, unread = ("x", "like"), ("like",)

    def shape(self, x: Shape, like: Shape) -> Shape:
        return x

    def operand_dtypes(self, *types: TensorType) -> tuple[str, ...]:
        return types[1].dtype, types[1].dtype

    def kernel(self, x: Array, like: Array) -> Array:
        return x

    def gradient(self, g: Symbol, y: Symbol, x: Symbol, like: Symbol) -> Symbol:
        return g

    def expand(self, x: Symbol, like: Symbol) -> Symbol:
        return x


def where(condition: Operand, a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """Take `a` where the condition is true or not 0, and `b` elsewhere. All three broadcast."""
    return apply(Where(), condition, a, b, name=name)


def cast(x: Operand, dtype: Any, *, name: str | None = None) -> Symbol:
    """Convert as `astype` does, except that a float which an integer dtype cannot hold raises."""
    return apply(Cast(name_dtype(dtype)), x, name=name)
