"""Matrix products, and the layers that are one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import ShapeError
from ..ir.op import Uniform, check_at_least, register_op
from ..ir.shapes import Shape, Shapes, broadcast_shapes, check_rank, merge_sizes, multiply_sizes
from ..ir.types import TensorType
from ..native.products import PRODUCTS_PER_WORK, plan_product
from ..native.tasks import Plan
from ..symbol import Operand, Symbol, apply
from .base import CompositeOp, Op
from .broadcasting import SumLike, sum_like
from .reduction import sum
from .shaping import Transpose, View, expand_dims, flatten, reshape, reshape_like


def _flip(shape: Shape, is_flipped: bool) -> Shape:
    if is_flipped:
        check_rank("a transposed input", shape, 2, or_more=True)
    return (*shape[:-2], shape[-1], shape[-2]) if is_flipped else shape


@register_op("as_matrix")
class AsMatrix(View):
    """A vector as a row or as a column. Anything else stays as it is."""

    column: bool

    def shape(self, x: Shape) -> Shape:
        return x if len(x) != 1 else (*x, 1) if self.column else (1, *x)


@register_op("matmul")
class MatMul(Op):
    """NumPy's `matmul`. A transposed input has its last two axes swapped, at no cost."""

    transpose_a: bool = False
    transpose_b: bool = False
    inputs = ("a", "b")
    operands = "numbers"

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> dict[str, Shape]:
        a, b = inputs
        if not a or not b:
            return {}
        a, b = _flip(a, self.transpose_a), _flip(b, self.transpose_b)
        axis = max(len(b) - 2, 0)
        inner = merge_sizes(a[-1], b[axis], "inner sizes")
        a, b = (*a[:-1], inner), (*b[:axis], inner, *b[axis + 1 :])
        return {"a": _flip(a, self.transpose_a), "b": _flip(b, self.transpose_b)}

    def shape(self, a: Shape, b: Shape) -> Shape:
        if not a or not b:
            raise ShapeError("a scalar has no matrix product; multiply with *")
        a, b = _flip(a, self.transpose_a), _flip(b, self.transpose_b)
        return broadcast_shapes(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())

    def initial_value(self, name: str, shape: tuple[int, ...]) -> Uniform | None:
        return Uniform.for_fans(*shape) if name == "b" and len(shape) == 2 else None

    def kernel(self, a: Array, b: Array) -> Array:
        return (a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b)

    def gradient(self, g: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        flip_a, flip_b = self.transpose_a, self.transpose_b
        left, right = apply(AsMatrix(False), a), apply(AsMatrix(True), b)
        g = reshape_like(g, apply(self, left, right))
        if flip_a:
            by_a = apply(MatMulLike(flip_b, True), right, g, left)
        else:
            by_a = apply(MatMulLike(False, not flip_b), g, right, left)
        if flip_b:
            by_b = apply(MatMulLike(True, flip_a), g, left, right)
        else:
            by_b = apply(MatMulLike(not flip_a, False), left, g, right)
        return [reshape_like(by_a, a), reshape_like(by_b, b)]

    def expand(self, a: Symbol, b: Symbol) -> Symbol | None:
        """Leaves products of matrices, or of true stacks, and absorbs transposes."""
        flip_a, flip_b = self.transpose_a, self.transpose_b
        if _swaps_last_axes(a):
            return apply(MatMul(not flip_a, flip_b), a.operation.input(0), b)
        if _swaps_last_axes(b):
            return apply(MatMul(flip_a, not flip_b), a, b.operation.input(0))
        shapes = a.type.sizes, b.type.sizes
        if len(shapes[0]) > 2 and len(shapes[1]) <= 2 and not flip_a:
            a = flatten(a, -1)
        elif min(map(len, shapes)) > 1:
            return None
        product = apply(self, apply(AsMatrix(False), a), apply(AsMatrix(True), b))
        return reshape(product, self.shape(*shapes))

    def estimate_work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        depth = inputs[0].sizes[-2 if self.transpose_a else -1]
        return outputs[0].size * depth // PRODUCTS_PER_WORK + super().estimate_work(inputs, outputs)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        a, b = inputs
        if min(a.ndim, b.ndim) < 2:
            return None
        return plan_product(outputs[0], a, b, self.transpose_a, self.transpose_b)


def _swaps_last_axes(x: Symbol) -> bool:
    op, rank = x.operation.op, len(x.type.sizes)
    if not isinstance(op, Transpose) or not x.operation.input(0).type.is_static:
        return False
    return op.order(rank) == (*range(rank - 2), rank - 1, rank - 2)


@register_op("matmul_like")
class MatMulLike(CompositeOp):
    """A product that is summed over the stack as `sum_like` would, without holding the stack."""

    transpose_a: bool = False
    transpose_b: bool = False
    inputs, unread = ("a", "b", "like"), ("like",)
    operands = "numbers"

    @property
    def product(self) -> MatMul:
        return MatMul(self.transpose_a, self.transpose_b)

    def shape(self, a: Shape, b: Shape, like: Shape) -> Shape:
        self.product.input_shapes([a, b], [None])
        return SumLike().shape(self.product.shape(a, b), like)

    def dtype(self, a: str, b: str, like: str) -> str:
        return like

    def kernel(self, a: Array, b: Array, like: Array) -> Array:
        if self._sums_rows(a.shape, b.shape, like.shape):
            a, b = (x.reshape(multiply_sizes(x.shape[:-1]) or 0, x.shape[-1]) for x in (a, b))
        return SumLike().kernel(self.product.kernel(a, b), like)

    def compose(self, a: Symbol, b: Symbol, like: Symbol) -> Symbol:
        return sum_like(apply(self.product, a, b), like)

    def expand(self, a: Symbol, b: Symbol, like: Symbol) -> Symbol:
        if self._sums_rows(a.type.sizes, b.type.sizes, like.type.sizes):
            a, b = flatten(a, -1), flatten(b, -1)
        return self.compose(a, b, like)

    def _sums_rows(self, a: Shape, b: Shape, like: Shape) -> bool:
        return self.product == MatMul(True, False) and len(like) == 2 and a[:-1] == b[:-1]


@register_op("dense")
class Dense(Op):
    units: int | None = None
    use_bias: bool = True
    flatten: bool = False
    operands = "floats"

    def check(self) -> None:
        check_at_least(1, units=self.units)

    def input_names(self, count: int) -> tuple[str, ...]:
        return ("x", "weight", "bias") if self.use_bias else ("x", "weight")

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> dict[str, Shape]:
        x, weight, *_ = inputs
        units, width = weight if weight and len(weight) == 2 else (None, None)
        units = self.units or units
        shapes: dict[str, Shape] = {}
        if x and self.flatten:
            width = multiply_sizes(x[1:])
        elif x:
            width = width if x[-1] is None else x[-1]
            shapes["x"] = (*x[:-1], width)
        return {**shapes, "weight": (units, width), **({"bias": (units,)} if self.use_bias else {})}

    def shape(self, x: Shape, weight: Shape, *_: Shape) -> Shape:
        check_rank("x", x, 1, or_more=True)
        return (*(x[:1] if self.flatten else x[:-1]), weight[0])

    def initial_value(self, name: str, shape: tuple[int, ...]) -> Any:
        return Uniform.for_fans(*shape) if name == "weight" else super().initial_value(name, shape)

    def kernel(self, x: Array, weight: Array, *bias: Array) -> Array:
        y = (x.reshape(len(x), weight.shape[1]) if self.flatten else x) @ weight.T
        return y + bias[0] if bias else y

    def gradient(self, g: Symbol, y: Symbol, *inputs: Symbol) -> list[Symbol]:
        x, weight, *bias = inputs
        g = flatten(g, -1)
        by_weight = apply(MatMul(transpose_a=True), g, self._rows(x))
        return [reshape_like(g @ weight, x), by_weight, *(sum(g, 0) for _ in bias)]

    def expand(self, x: Symbol, weight: Symbol, *bias: Symbol) -> Symbol:
        product = apply(MatMul(transpose_b=True), self._rows(x), weight)
        y = reshape(product, self.shape(x.type.sizes, weight.type.sizes))
        return y + bias[0] if bias else y

    def _rows(self, x: Symbol) -> Symbol:
        return flatten(x, 1 if self.flatten else -1)


@register_op("bilinear")
class Bilinear(CompositeOp):
    use_bias: bool = False
    operands = "floats"

    def input_names(self, count: int) -> tuple[str, ...]:
        return ("x", "y", "weight", "bias") if self.use_bias else ("x", "y", "weight")

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> dict[str, Shape]:
        x, y, weight = (
            shape if shape and len(shape) == rank else (None,) * rank
            for shape, rank in zip(inputs, (2, 2, 3), strict=False)
        )
        rows = merge_sizes(x[0], y[0], "batch sizes")
        m, n = weight[1] if x[1] is None else x[1], weight[2] if y[1] is None else y[1]
        shapes = {"x": (rows, m), "y": (rows, n), "weight": (weight[0], m, n)}
        if self.use_bias:
            is_vector = inputs[3] is not None and len(inputs[3]) == 1
            shapes["bias"] = (weight[0],) if is_vector else (1, weight[0])
        return shapes

    def shape(self, x: Shape, y: Shape, weight: Shape, *_: Shape) -> Shape:
        return x[0], weight[0]

    def initial_value(self, name: str, shape: tuple[int, ...]) -> Any:
        if name == "weight":
            return Uniform.for_fans(shape[1] * shape[2], shape[0])
        return super().initial_value(name, shape)

    def kernel(self, x: Array, y: Array, weight: Array, *bias: Array) -> Any:
        out = np.einsum("bm,kmn,bn->bk", x, weight, y, optimize=True)
        return out + bias[0] if bias else out

    def compose(self, x: Symbol, y: Symbol, weight: Symbol, *bias: Symbol) -> Symbol:
        out = apply(Transpose(), sum((x @ weight) * expand_dims(y, 0), -1))
        return out + bias[0] if bias else out


def matmul(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    return apply(MatMul(), a, b, name=name)


def dense(
    x: Operand,
    units: int | None = None,
    *,
    weight: Operand = None,
    bias: Operand = None,
    use_bias: bool = True,
    flatten: bool = False,
    name: str | None = None,
) -> Symbol:
    """`x @ weight.T + bias`, with a weight of (units, inputs).

    It acts on the last axis of `x`, or with `flatten` on all but the first.
    """
    biases = [bias] if use_bias or bias is not None else []
    return apply(Dense(units, use_bias, flatten), x, weight, *biases, name=name)


def bilinear(
    x: Operand, y: Operand, weight: Operand, bias: Operand = None, *, name: str | None = None
) -> Symbol:
    """`out[b, k] = x[b] @ weight[k] @ y[b] + bias[k]`. The bias is (1, k) or (k,)."""
    biases = [] if bias is None else [bias]
    return apply(Bilinear(bool(biases)), x, y, weight, *biases, name=name)
