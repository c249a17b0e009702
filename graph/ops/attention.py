"""Scaled dot-product attention, and its gradient."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import ShapeError
from ..ir.leaves import RandomKey
from ..ir.op import register_op
from ..ir.shapes import Shape, check_rank, merge_shapes, merge_sizes
from ..ir.types import FLOATS, TensorType
from ..native.attention import plan_attention
from ..native.products import PRODUCTS_PER_WORK
from ..native.tasks import Plan
from ..symbol import Operand, Symbol, apply
from .base import CompositeOp
from .broadcasting import BroadcastLike, sum_like
from .dropout import Dropout
from .elementwise import ElementwiseOp
from .linear import MatMul
from .logic import where
from .reduction import count, find_shift, sum
from .sequences import arange_like
from .shaping import expand_dims
from .unary import exp, sqrt


@register_op("sf.mask_bias")
class MaskBias(ElementwiseOp):
    """What a mask adds to scores: floats as they are, and otherwise minus infinity for a 0."""

    operands = "alike"

    def dtype(self, x: str) -> str:
        return x if x in FLOATS else "float32"

    def choose_source(self, *dtypes: str) -> str:
        return "{0}" if dtypes[0] in FLOATS else "select({0} != 0, {T}(0), {T}(-math.inf))"

    def kernel(self, x: Array) -> Array:
        return x if x.dtype.kind == "f" else np.where(x, 0, -np.inf)

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return sum_like(g, x)


class _AttentionBase(CompositeOp):
    """What attention and its gradient share. On float32, each is one compiled loop."""

    causal: bool = False
    scale: float | None = None
    rate: float = 0.0
    training: bool | None = None
    inputs: ClassVar[tuple[str, ...]] = ("query", "key", "value", "mask", "seed")
    operands, unconverted = "wide floats", ("seed",)

    def check(self) -> None:
        Dropout(self.rate)

    @property
    def dropout(self) -> Dropout:
        return Dropout(self.rate, self.training)

    def default_input(self, name: str) -> RandomKey | None:
        return RandomKey() if name == "seed" else None

    def dtype(self, *dtypes: str) -> str:
        self.dropout.check_key(dtypes[4])
        return dtypes[0]

    def output_shape(self, q: Shape, k: Shape, v: Shape, mask: Shape, seed: Shape) -> Shape:
        for name, shape in zip(self.inputs, (q, k, v), strict=False):
            check_rank(name, shape, 2, or_more=True)
        stack = merge_shapes(merge_shapes(q[:-2], k[:-2]), v[:-2]) or ()
        n_keys = merge_sizes(k[-2], v[-2], "numbers of keys and of values")
        if 0 in (n_keys, merge_sizes(q[-1], k[-1], "widths of a query and of a key")):
            raise ShapeError("there must be keys, and they cannot be empty")
        BroadcastLike().shape(mask, (*stack, q[-2], n_keys))
        merge_shapes(seed, ())
        return *stack, q[-2], v[-1]

    def find_scale(self, q: Array) -> float:
        return 1 / math.sqrt(q.shape[-1]) if self.scale is None else self.scale

    def compute_weights(self, q: Array, k: Array, mask: Array) -> Any:
        scores = q @ k.mT * self.find_scale(q) + mask
        if self.causal:
            scores = np.where(np.tri(q.shape[-2], k.shape[-2]) > 0, scores, -np.inf)
        top = scores.max(-1, keepdims=True)
        powers = np.exp(scores - np.where(np.isfinite(top), top, 0))
        totals = powers.sum(-1, keepdims=True)
        return powers / np.where(totals == 0, 1, totals)

    def apply_scale(self, x: Symbol, q: Symbol) -> Symbol:
        return x / sqrt(count(q, -1)) if self.scale is None else x * self.scale

    def build_weights(self, q: Symbol, k: Symbol, mask: Symbol) -> Symbol:
        scores = self.apply_scale(apply(MatMul(False, True), q, k), q) + mask
        if self.causal:
            is_seen = expand_dims(arange_like(q, -2), 1) >= arange_like(k, -2)
            scores = where(is_seen, scores, -math.inf)
        powers = exp(scores - find_shift(scores, -1))
        totals = sum(powers, -1, keepdims=True)
        return powers / where(totals == 0, 1, totals)

    def build_slopes(self, weights: Symbol, v: Symbol, seed: Symbol, g: Symbol) -> Symbol:
        """Return the gradient of the scores."""
        slopes = apply(self.dropout, apply(MatMul(False, True), g, v), seed)
        return weights * (slopes - sum(slopes * weights, -1, keepdims=True))

    def expand(self, *inputs: Symbol) -> Any:
        return None if inputs[0].type.dtype == "float32" else self.compose(*inputs)

    def estimate_work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        q, k, v = (t.sizes for t in inputs[:3])
        per_score = (q[-1] + v[-1]) // PRODUCTS_PER_WORK + 8
        return math.prod(q[:-1]) * k[-2] * per_score * len(outputs)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        rate = self.rate if self.training else 0.0
        return plan_attention(outputs, inputs, self.causal, self.find_scale(inputs[0]), rate)


@register_op("sf.attention")
class Attention(_AttentionBase):
    def shape(self, *shapes: Shape) -> Shape:
        return self.output_shape(*shapes)

    def kernel(self, q: Array, k: Array, v: Array, mask: Array, seed: Array) -> Array:
        return self.dropout.kernel(self.compute_weights(q, k, mask), seed) @ v

    def compose(self, q: Symbol, k: Symbol, v: Symbol, mask: Symbol, seed: Symbol) -> Symbol:
        return apply(self.dropout, self.build_weights(q, k, mask), seed) @ v

    def gradient(self, g: Any, y: Any, *inputs: Symbol) -> list[Symbol | None]:
        q, k, v, mask, seed = inputs
        by_mask = sum_like(self.build_slopes(self.build_weights(q, k, mask), v, seed, g), mask)
        return [*apply(AttentionGradient(**self.params()), *inputs, g), by_mask, None]


@register_op("sf.attention_gradient")
class AttentionGradient(_AttentionBase):
    inputs = (*Attention.inputs, "g")
    outputs = ("by_query", "by_key", "by_value")

    def shape(self, *shapes: Shape) -> list[Shape]:
        merge_shapes(self.output_shape(*shapes[:5]), shapes[5])
        return list(shapes[:3])

    def kernel(self, *arrays: Array) -> list[Array]:
        q, k, v, mask, seed, g = arrays
        weights, slopes = self.compute_weights(q, k, mask), self.dropout.kernel(g @ v.mT, seed)
        slopes = weights * (slopes - (slopes * weights).sum(-1, keepdims=True)) * self.find_scale(q)
        return [slopes @ k, slopes.mT @ q, self.dropout.kernel(weights, seed).mT @ g]

    def compose(self, *inputs: Symbol) -> list[Symbol]:
        q, k, v, mask, seed, g = inputs
        weights, flipped = self.build_weights(q, k, mask), MatMul(True, False)
        slopes = self.apply_scale(self.build_slopes(weights, v, seed, g), q)
        kept = apply(self.dropout, weights, seed)
        return [slopes @ k, apply(flipped, slopes, q), apply(flipped, kept, g)]


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    training: bool | None = None,
    name: str | None = None,
) -> Symbol:
    """`softmax(query @ key.T * scale + mask) @ value`, on stacks of (positions, width) matrices.

    `mask` broadcasts to (..., queries, keys). Floats are added; otherwise it is true where a query
    may see a key. With `causal`, query `i` sees keys 0 to `i`. A query that sees none gives zeros.
    `scale` is by default 1 over the root of the width. `dropout` acts on the weights.
    """
    bias = 0.0 if mask is None else apply(MaskBias(), mask)
    op = Attention(causal, scale, dropout, training if dropout else False)
    return apply(op, query, key, value, bias, None if dropout else np.int64(0), name=name)
