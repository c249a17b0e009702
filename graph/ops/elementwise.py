"""The base of ops that compute each element from the same elements of their inputs."""

from collections.abc import Sequence
from typing import Any, ClassVar

from ...core.cpu.jit import Array
from ..ir.leaves import Constant
from ..ir.op import as_tuple
from ..ir.shapes import NamedShapes, PartialShape, Shape, Shapes, broadcast_shapes, merge_shapes
from ..ir.types import name_dtype
from ..native.loops import Formula, plan_loop
from ..native.tasks import SCALAR_CLASSES, Plan
from ..symbol import Symbol, apply
from .base import Op


class ElementwiseOp(Op):
    """An op that broadcasts its inputs, and computes each element from theirs.

    A subclass defines `kernel`, `partials` and, to be fused, `source`.
    """

    operands, is_elementwise = "numbers", True
    #: A Numba expression for one element. `{0}`, `{1}`, ... are the inputs, and `{T}` makes a
    #: number of the output's dtype. `math`, `np` and `select(condition, a, b)` are available.
    source: ClassVar[str | None] = None

    def shape(self, *args: Any, **kwargs: Any) -> Any:
        return broadcast_shapes(*args)

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        """An input that may be broadcast could have several shapes, so only a lone one is known."""
        return {self.inputs[0]: outputs[0]} if len(inputs) == 1 else {}

    def partials(self, *args: Any, **kwargs: Any) -> Any:
        """Like `gradient`, but each result may have the output's shape: it is summed back."""
        return super().gradient()

    def gradient(self, g: Symbol, y: Symbol, *inputs: Symbol) -> list[Symbol | None]:
        partials = as_tuple(self.partials(g, y, *inputs))
        if sum(not _is_python_number(x) for x in inputs) == 1:
            return list(partials)
        pairs = zip(partials, inputs, strict=True)
        return [None if partial is None else apply("sum_like", partial, x) for partial, x in pairs]

    def choose_source(self, *dtypes: str) -> str | None:
        """Return the template for these inputs, or None if only the kernel can compute them."""
        return self.source

    def can_fuse(self, dtypes: Sequence[str] | None) -> bool:
        return dtypes is None or self.find_formula((), dtypes) is not None

    def find_formula(self, operands: tuple[int, ...], dtypes: Sequence[str]) -> Formula | None:
        """Return this op as a step of a generated loop, or None if it cannot be one."""
        dtype, template = name_dtype(self.dtype(*dtypes)), self.choose_source(*dtypes)
        if template is None or not SCALAR_CLASSES.keys() >= {dtype, *dtypes}:
            return None
        return Formula(template, operands, dtype)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        dtypes = [name_dtype(x.dtype) for x in inputs]
        formula = self.find_formula(tuple(range(len(inputs))), dtypes)
        return [plan_loop([formula], [len(inputs)], outputs, inputs)] if formula else None


def _is_python_number(x: Symbol) -> bool:
    op = x.operation.op
    return isinstance(op, Constant) and op.weak


def read_scalar(x: Symbol) -> Any:
    """Return the value of a constant of one element, or None for anything else."""
    op = x.operation.op
    return op.value.item() if isinstance(op, Constant) and op.value.size == 1 else None


def share_shape(names: Sequence[str], shapes: Sequence[PartialShape]) -> dict[str, PartialShape]:
    """Return `input_shapes` for inputs that must all have the one shape that `shapes` describe."""
    merged: Shape | None = None
    for shape in shapes:
        merged = merge_shapes(merged, shape)
    return dict.fromkeys(names, merged)
