"""The table of rules, by the name of PyTorch's op.

A rule is `rule(ctx, *arguments)`, with every positional argument of the op's schema. Tensors are
`Value`s. Its result is cast to the dtype that PyTorch found, and checked against that shape.
"""

import math
from collections.abc import Callable
from typing import Any

from ....core.errors import GraphError
from ...ops.arithmetic import clip
from ...ops.joining import concat, slice, split, stack
from ...ops.logic import cast, where
from ...ops.reduction import count, logsumexp, max, mean, sum
from ...ops.sequences import argmax, cumsum, take_along_axis
from ...ops.shaping import expand_dims, identity, stop_gradient
from ...ops.softmax import log_softmax, softmax
from ...ops.unary import cos, exp, floor, gelu, log, normal_cdf, sigmoid, sin, softplus, sqrt, tanh
from ...symbol import Symbol, apply
from .layers import LAYER_RULES
from .losses import LOSS_RULES
from .shapes import SHAPE_RULES
from .values import Context, Value

Rule = Callable[..., Any]


def _as(op_name: str) -> Rule:
    """Return the rule for an op that is one of ours."""
    return lambda ctx, *operands: apply(op_name, *map(ctx.number, operands))


def _logical(op_name: str) -> Rule:
    return lambda ctx, *operands: apply(op_name, *(cast(x, "bool") for x in operands))


def _bitwise(op_name: str) -> Rule:
    def rule(ctx: Context, *operands: Any) -> Symbol:
        if any(getattr(x, "torch_dtype", "bool") != "bool" for x in operands):
            raise GraphError("it is imported only for booleans")
        return apply(op_name, *operands)

    return rule


def _scaled(ctx: Context, x: Any, alpha: float) -> Any:
    return ctx.number(x) if alpha == 1 else ctx.number(x) * alpha


def _divide(ctx: Context, a: Symbol, b: Any, rounding_mode: str | None = None) -> Symbol:
    quotient: Symbol = a / ctx.number(b)
    if rounding_mode == "trunc":
        return where(quotient < 0, -floor(-quotient), floor(quotient))
    return floor(quotient) if rounding_mode else quotient


def _clamp(ctx: Context, x: Symbol, low: Any = None, high: Any = None) -> Symbol:
    """At a bound, the whole gradient goes to `x`."""
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def _hardtanh(ctx: Context, x: Symbol, low: float = 0.0, high: float = 6.0) -> Symbol:
    """At a bound, it has no gradient."""
    return where(x <= low, low, where(x >= high, high, x))


def _elu(ctx: Context, x: Symbol, alpha: float, scale: float, input_scale: float = 1) -> Symbol:
    return scale * where(x > 0, x, alpha * (exp(where(x > 0, 0, x) * input_scale) - 1))


def _glu(ctx: Context, x: Symbol, axis: int) -> Symbol:
    values, gates = split(x, 2, axis)
    return values * sigmoid(gates)


def _prelu(ctx: Context, x: Value, slopes: Symbol) -> Symbol:
    return where(x > 0, x, x * expand_dims(slopes, range(1, len(x.dims) - 1)))


def _nan_to_num(ctx: Context, x: Symbol, nan: Any, high: Any, low: Any) -> Symbol:
    largest = 3.4028234663852886e38
    x = where(x == math.inf, largest if high is None else high, where(x != x, nan or 0.0, x))
    return where(x == -math.inf, -largest if low is None else low, x)


def _read_axes(axes: Any) -> Any:
    return (tuple(axes) or None) if isinstance(axes, list) else axes


def _reduce(function: Callable[..., Symbol]) -> Rule:
    return lambda ctx, x, axes=None, keepdims=False: function(x, _read_axes(axes), keepdims)


def _extreme(sign: int, pairwise: str) -> Rule:
    """Along an axis, the gradient goes to the first of equal ones, which also gives the index."""

    def rule(ctx: Context, x: Symbol, other: Any = None, keepdims: bool = False) -> Any:
        if not isinstance(other, int):
            return sign * max(sign * x) if other is None else apply(pairwise, x, other)
        indices = argmax(sign * x, other, keepdims=True)
        return [ctx.reshape(take_along_axis(x, indices, other)), ctx.reshape(indices)]

    return rule


def _argmax(ctx: Context, x: Symbol, axis: int | None, keepdims: bool) -> Symbol:
    if axis is None:
        raise GraphError("it needs a dim")
    return argmax(x, axis, keepdims)


def _variance(
    ctx: Context, x: Symbol, *args: Any, correction: float | None = None, keepdim: bool = False
) -> Symbol:
    """Its overloads have (unbiased), (dim, unbiased, keepdim), or (dim) and keywords."""
    axes, *flags = (None, *args) if isinstance(args[0], bool) else args
    axes = _read_axes(axes)
    lost: Any = flags[0] if flags else 1 if correction is None else correction
    centred = x - mean(x, axes, keepdims=True)
    return ctx.reshape(sum(centred * centred, axes) / (count(x, axes) - float(lost)))


def _norm(
    ctx: Context, x: Symbol, order: Any = 2, axes: Any = None, keepdims: bool = False
) -> Symbol:
    """The norm of zeros has the gradient 0."""
    axes, order = _read_axes(axes), 2 if order is None else order
    if order == math.inf:
        return max(abs(x), axes, keepdims)
    if not isinstance(order, int | float) or order <= 0:
        raise GraphError(f"the order {order!r} is not imported")
    total = sum(abs(x) ** order, axes, keepdims)
    safe = where(total == 0, 1, total)
    return where(total == 0, 0, sqrt(safe) if order == 2 else safe ** (1 / order))


def _cosine(ctx: Context, a: Symbol, b: Symbol, axis: int, epsilon: float) -> Symbol:
    a, b = (x / _clamp(ctx, _norm(ctx, x, 2, axis, True), epsilon) for x in (a, b))
    return sum(a * b, axis)


def _weight_norm(ctx: Context, weight: Value, lengths: Symbol, axis: int) -> Symbol:
    others = [i for i in range(len(weight.dims)) if i != axis]
    return weight * (lengths / _norm(ctx, weight, 2, others, True))


def _difference(ctx: Context, x: Symbol, count: int, axis: int, *ends: Any) -> Symbol:
    x = concat([part for part in (ends[0], x, ends[1]) if part is not None], axis)
    for _ in range(count):
        x = slice(x, 1, None, axis=axis) - slice(x, None, -1, axis=axis)
    return x


def _with_mean(ctx: Context, x: Symbol, *args: Any, **keywords: Any) -> list[Symbol]:
    axes = None if isinstance(args[0], bool) else _read_axes(args[0])
    return [_variance(ctx, x, *args, **keywords), ctx.reshape(mean(x, axes))]


def _add_product(
    ctx: Context, x: Symbol, a: Symbol, b: Symbol, beta: float = 1, alpha: float = 1
) -> Symbol:
    product: Symbol = _scaled(ctx, a @ b, alpha)
    return product + _scaled(ctx, x, beta) if beta else product


_SAME_NAME = "abs exp log log1p sqrt tanh sigmoid relu round maximum minimum matmul where"
_RENAMED = {name: f"sf.{name}" for name in ("sin", "cos", "rsqrt", "silu", "floor")}
_RENAMED |= {
    "neg": "negative",
    "mul": "multiply",
    "multiply": "multiply",
    "pow": "power",
    "remainder": "mod",
}
_RENAMED |= {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
_RENAMED |= {"gt": "greater", "ge": "greater_equal"}
_RENAMED |= dict.fromkeys(("mm", "bmm", "mv", "dot"), "matmul")
_LOGIC = {"and": "logical_and", "or": "logical_or", "not": "logical_not", "xor": "not_equal"}
_COPIES = "alias clone contiguous lift_fresh_copy to _to_copy type_as"

RULES: dict[str, Rule] = {
    **LAYER_RULES,
    **LOSS_RULES,
    **SHAPE_RULES,
    **{name: _as(name) for name in _SAME_NAME.split()},
    **{name: _as(op_name) for name, op_name in _RENAMED.items()},
    **{f"logical_{name}": _logical(op_name) for name, op_name in _LOGIC.items()},
    **{f"bitwise_{name}": _bitwise(op_name) for name, op_name in _LOGIC.items()},
    **dict.fromkeys(_COPIES.split(), lambda ctx, x, *_: identity(x)),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    **dict.fromkeys(("hardtanh", "relu6"), _hardtanh),
    **dict.fromkeys(("addmm", "baddbmm"), _add_product),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    **dict.fromkeys(("div", "divide", "true_divide"), _divide),
    "_weight_norm": _weight_norm,
    "add": lambda ctx, a, b, alpha=1: a + _scaled(ctx, b, alpha),
    "addcdiv": lambda ctx, x, a, b, value=1: x + _scaled(ctx, a / b, value),
    "addcmul": lambda ctx, x, a, b, value=1: x + _scaled(ctx, a * b, value),
    "all": _reduce(lambda x, *where: sum(x == 0, *where) == 0),
    "amax": _reduce(max),
    "amin": _reduce(lambda x, *where: -max(-x, *where)),
    "any": _reduce(lambda x, *where: sum(x != 0, *where) > 0),
    "argmax": _argmax,
    "argmin": lambda ctx, x, *where: _argmax(ctx, -x, *where),
    "ceil": lambda ctx, x: -floor(-x),
    "celu": lambda ctx, x, alpha: _elu(ctx, x, alpha, 1, 1 / alpha),
    "clamp_max": lambda ctx, x, high: _clamp(ctx, x, None, high),
    "cosh": lambda ctx, x: (exp(x) + exp(-x)) / 2,
    "cosine_similarity": _cosine,
    "cumsum": lambda ctx, x, axis: cumsum(x, axis),
    "detach": lambda ctx, x: stop_gradient(x),
    "diff": _difference,
    "elu": _elu,
    "erf": lambda ctx, x: 2 * normal_cdf(x * math.sqrt(2)) - 1,
    "expm1": lambda ctx, x: cast(exp(cast(x, "float64")) - 1, "float32"),
    "floor_divide": lambda ctx, a, b: _divide(ctx, a, b, "floor"),
    "gelu": lambda ctx, x, approximate="none": gelu(x, approximate == "tanh"),
    "glu": _glu,
    "hardsigmoid": lambda ctx, x: clip(x / 6 + 0.5, 0, 1),
    "hardswish": lambda ctx, x: x * clip(x / 6 + 0.5, 0, 1),
    "isfinite": lambda ctx, x: abs(x) < math.inf,
    "isinf": lambda ctx, x: abs(x) == math.inf,
    "isnan": lambda ctx, x: x != x,
    "leaky_relu": lambda ctx, x, slope: where(x > 0, x, x * slope),
    "lerp": lambda ctx, a, b, share: a + share * (b - a),
    "log10": lambda ctx, x: log(x) / math.log(10),
    "log2": lambda ctx, x: log(x) / math.log(2),
    "log_sigmoid": lambda ctx, x: -softplus(-x),
    "log_softmax": lambda ctx, x, axis, *_: log_softmax(x, axis),
    "logaddexp": lambda ctx, a, b: logsumexp(stack([ctx.fill(a), ctx.fill(b)]), 0),
    "logsumexp": _reduce(logsumexp),
    "masked_fill": lambda ctx, x, mask, value: where(mask, value, x),
    "max": _extreme(1, "maximum"),
    "mean": _reduce(mean),
    "min": _extreme(-1, "minimum"),
    "mish": lambda ctx, x: x * tanh(softplus(x)),
    "nan_to_num": _nan_to_num,
    "outer": lambda ctx, a, b: expand_dims(a, 1) * b,
    "pairwise_distance": lambda ctx, a, b, p, gap, keep: _norm(ctx, a - b + gap, p, -1, keep),
    "prelu": _prelu,
    "reciprocal": lambda ctx, x: 1 / x,
    "rsub": lambda ctx, a, b, alpha=1: ctx.number(b) - _scaled(ctx, a, alpha),
    "selu": lambda ctx, x: _elu(ctx, x, 1.6732632423543772, 1.0507009873554805),
    "sign": lambda ctx, x: cast(x > 0, "float32") - (x < 0),
    "sinh": lambda ctx, x: tanh(x) * (exp(x) + exp(-x)) / 2,
    "softmax": lambda ctx, x, axis, *_: softmax(x, axis),
    "softplus": lambda ctx, x, beta, limit: where(x * beta > limit, x, softplus(x * beta) / beta),
    "square": lambda ctx, x: x * x,
    "std": lambda ctx, *args, **kwargs: sqrt(_variance(ctx, *args, **kwargs)),
    "sub": lambda ctx, a, b, alpha=1: a - _scaled(ctx, b, alpha),
    "sum": _reduce(sum),
    "tan": lambda ctx, x: sin(x) / cos(x),
    "threshold": lambda ctx, x, limit, value: where(x <= limit, value, x),
    "var": _variance,
    "var_mean": _with_mean,
}
