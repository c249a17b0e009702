"""The rules of layers: products, embeddings, norms, dropout, attention, images and recurrences."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ....core.errors import GraphError
from ...build import constant
from ...ops.attention import attention
from ...ops.bags import Mode, pool_bags
from ...ops.convolution import Convolve, conv2d
from ...ops.dropout import UniformLike, dropout
from ...ops.indexing import Gather, embedding, gather
from ...ops.joining import concat, slice, split, stack
from ...ops.linear import bilinear, dense
from ...ops.logic import where
from ...ops.normalization import BatchNorm, group_norm, layer_norm, standardize
from ...ops.pooling import avg_pool, max_pool
from ...ops.reduction import mean
from ...ops.sequences import pad
from ...ops.shaping import expand_dims, identity, reshape, squeeze, stop_gradient, transpose
from ...ops.unary import cos, log, relu, rsqrt, sigmoid, sqrt, tanh
from ...symbol import Symbol, apply
from .values import OFFSETS, Context, Value

_BAG_MODES: tuple[Mode, ...] = ("sum", "mean", "max")


def _linear(ctx: Context, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
    return dense(x, weight=weight, bias=bias, use_bias=bias is not None)


def _embed(
    ctx: Context, table: Value, ids: Symbol, padding: Any, by_count: bool, sparse: bool
) -> Symbol:
    """A network updates the rows of an `embedding` only when read, as `sparse` asks."""
    if by_count:
        raise GraphError("scale_grad_by_freq is not imported")
    is_sparse = sparse or ctx.is_sparse
    rows = embedding(ids, weight=table) if is_sparse else apply(Gather(0, wrap=False), table, ids)
    if padding is None or padding < 0:
        return rows
    return where(expand_dims(ids == padding, -1), stop_gradient(rows), rows)


def _embed_bags(
    ctx: Context, table: Value, flat: Value, offsets: Value, *args: Any
) -> list[Symbol]:
    by_count, mode, sparse, factors, has_end = args[:5]
    padding = args[5] if len(args) > 5 else None
    (n_ids,), (n_bags,) = flat.dims, offsets.dims
    size = getattr(n_ids, "factor", 0) // getattr(n_bags, "factor", 1)
    if has_end or not size or offsets.origin not in (OFFSETS, f"arange by {size}"):
        raise GraphError(
            'give it (rows, ids), or the inputs "NAME:flat" and "NAME:offsets" of a column of '
            "lists, without include_last_offset"
        )
    ids = reshape(flat, (-1, size))
    mask = None if padding is None else ids != padding
    if offsets.origin == OFFSETS:
        is_inside = expand_dims(offsets, 1) > np.arange(size)
        mask = is_inside if mask is None else is_inside & mask
    vectors = _embed(ctx, table, ids, None, by_count, sparse)
    vectors = vectors if factors is None else vectors * reshape(factors, (-1, size, 1))
    return [pool_bags(vectors, _BAG_MODES[mode], mask)]


def _fill_affine(gamma: Any, beta: Any, size: int) -> tuple[Any, Any]:
    ones = np.ones(size, np.float32)
    return ones if gamma is None else gamma, 0 * ones if beta is None else beta


def _layer_norm(ctx: Context, x: Value, shape: list[int], *args: Any) -> Symbol:
    size = math.prod(shape)
    gamma, beta = (reshape(vector, -1) for vector in _fill_affine(args[0], args[1], size))
    rows = ctx.reshape(x, [*x.dims[: -len(shape)], size])
    return ctx.reshape(layer_norm(rows, gamma, beta, epsilon=args[2]))


def _rms_norm(ctx: Context, x: Symbol, shape: list[int], gamma: Any, epsilon: Any) -> Symbol:
    squares = mean(x * x, tuple(range(-len(shape), 0)), keepdims=True)
    x = x * rsqrt(squares + (2.0**-23 if epsilon is None else epsilon))
    return x if gamma is None else x * gamma


def _group_norm(ctx: Context, x: Value, groups: int, *args: Any) -> Symbol:
    return group_norm(x, groups, *_fill_affine(args[0], args[1], x.size(1)), epsilon=args[2])


def _instance_norm(
    ctx: Context, x: Value, gamma: Any, beta: Any, moving: Any, *args: Any
) -> Symbol:
    if moving is not None:
        raise GraphError("track_running_stats is not imported")
    return _group_norm(ctx, x, x.size(1), gamma, beta, args[3])


def _batch_norm(ctx: Context, x: Value, gamma: Any, beta: Any, *args: Any) -> Symbol:
    *moving, is_on, momentum, epsilon, _ = args
    gamma, beta = _fill_affine(gamma, beta, x.size(1))
    if moving[0] is None:
        rank = len(x.dims)
        gamma, beta = (expand_dims(vector, range(1, rank - 1)) for vector in (gamma, beta))
        return identity(standardize(x, (0, *range(2, rank)), epsilon)[0] * gamma + beta)
    ctx.changing.update(state.operation.name for state in moving if is_on)
    op = BatchNorm(1, epsilon, 1 - momentum, ctx.mode(is_on), unbiased=True)
    return apply(op, x, gamma, beta, *moving)


def _dropout(ctx: Context, x: Symbol, rate: float, is_on: bool) -> Symbol:
    return dropout(x, rate, training=ctx.mode(is_on)) if is_on and rate else identity(x)


def _drop_channels(ctx: Context, x: Value, rate: float, is_on: bool) -> Symbol:
    return x * _dropout(ctx, ctx.fill(1, [*x.dims[:2], *[1] * (len(x.dims) - 2)]), rate, is_on)


def _bernoulli(ctx: Context, x: Symbol, chance: Any = None, **_: Any) -> Symbol:
    """As stochastic depth draws its mask."""
    if isinstance(chance, float):
        return _dropout(ctx, ctx.fill(1), 1 - chance, True) != 0
    return _draw_uniform(ctx) < (x if chance is None else chance)


def _draw_uniform(ctx: Context, *_: Any, **__: Any) -> Symbol:
    if not ctx.is_training:
        raise GraphError("it draws random numbers in evaluation mode")
    return apply(UniformLike(), None, ctx.zeros(ctx.dims))


def _draw_normal(ctx: Context, *_: Any, **__: Any) -> Symbol:
    """By the method of Box and Muller."""
    return sqrt(-2 * log(1 - _draw_uniform(ctx))) * cos(2 * math.pi * _draw_uniform(ctx))


def _normal(ctx: Context, *args: Any, **_: Any) -> Symbol:
    """Its overloads have (mean, std), (mean, std, size) or, in place, (x, mean, std)."""
    center, scale = args[:2] if isinstance(args[-1], list) else args[-2:]
    return stop_gradient(_draw_normal(ctx) * scale + center)


def _attention(
    ctx: Context, q: Value, k: Value, v: Value, mask: Any, rate: float, causal: bool, **more: Any
) -> Symbol:
    def match_heads(x: Value) -> Symbol:
        if x.dims[:-2] == q.dims[:-2]:
            return x
        if more.get("enable_gqa"):
            return gather(x, np.arange(q.size(-3)) // (q.size(-3) // x.size(-3)), -3)
        return ctx.fill(x, [*q.dims[:-2], *x.dims[-2:]])

    keywords: dict[str, Any] = {
        "causal": causal,
        "scale": more.get("scale"),
        "training": ctx.mode(True),
    }
    return attention(q, match_heads(k), match_heads(v), mask, dropout=rate, **keywords)


def _as_pair(values: Sequence[int], rank: int, first: int) -> Any:
    """Return a setting for two axes. An op on one runs on an image of one row."""
    return (first, values[0]) if rank == 1 else (values[0], values[-1])


def _as_image(x: Value, rank: int) -> Symbol:
    if len(x.dims) != rank + 2:
        raise GraphError("its input needs an axis for the rows, and one for the channels")
    return expand_dims(x, 2) if rank == 1 else x


def _convolve(rank: int, ctx: Context, x: Value, weight: Value, bias: Any, *args: Any) -> Symbol:
    stride, padding, dilation, groups = args
    image, filters, dilation = (
        _as_image(x, rank),
        _as_image(weight, rank),
        _as_pair(dilation, rank, 1),
    )
    if padding == "same":
        taps = _as_pair([weight.size(2), weight.size(-1)], rank, 1)
        totals = [step * (n - 1) for step, n in zip(dilation, taps, strict=True)]
        image = pad(image, [(total // 2, total - total // 2) for total in totals])
    padding = (0, 0) if isinstance(padding, str) else _as_pair(padding, rank, 0)
    steps = {"stride": _as_pair(stride, rank, 1), "padding": padding, "dilation": dilation}
    keywords = {"weight": filters, "bias": bias, "use_bias": bias is not None, "groups": groups}
    return ctx.reshape(conv2d(image, **steps, **keywords))


def _deconvolve(rank: int, ctx: Context, x: Value, weight: Value, bias: Any, *args: Any) -> Symbol:
    """A transposed convolution is the gradient of a convolution's input."""
    stride, padding, _, groups, dilation = args
    steps = _as_pair(stride, rank, 1), _as_pair(padding, rank, 0), _as_pair(dilation, rank, 1)
    like = ctx.zeros([*ctx.dims[:2], *[1] * (2 - rank), *ctx.dims[2:]])
    y = apply(Convolve(*steps, groups, "input"), _as_image(x, rank), _as_image(weight, rank), like)
    return ctx.reshape(y if bias is None else y + reshape(bias, (-1, 1, 1)))


def _read_window(rank: int, x: Value, taps: Any, stride: Any, padding: Any) -> list[Any]:
    pairs = _as_pair(taps, rank, 1), _as_pair(stride or taps, rank, 1), _as_pair(padding, rank, 0)
    return [_as_image(x, rank), *pairs]


def _max_pool(rank: int, ctx: Context, *args: Any) -> Symbol:
    *window, dilation, ceil_mode = args
    if max(dilation, default=1) != 1:
        raise GraphError("its dilation is not imported")
    return ctx.reshape(max_pool(*_read_window(rank, *window), ceil_mode=ceil_mode))


def _avg_pool(rank: int, ctx: Context, *args: Any) -> Symbol:
    if any(args[6:]):
        raise GraphError("divisor_override is not imported")
    window = _read_window(rank, *args[:4])
    return ctx.reshape(avg_pool(*window, ceil_mode=args[4], count_include_pad=args[5]))


def _adaptive_avg_pool(ctx: Context, x: Value, sizes: Sequence[int]) -> Symbol:
    if max(sizes) == 1:
        return mean(x, tuple(range(-len(sizes), 0)), keepdims=True)
    pooled: Symbol = x
    for axis, size in enumerate(sizes, -len(sizes)):
        places, edges = np.arange(x.size(axis)), np.arange(size + 1)[:, None] * x.size(axis)
        is_inside = (places >= edges[:-1] // size) & (places < -(-edges[1:] // size))
        shares = constant((is_inside / is_inside.sum(1, keepdims=True)).astype(np.float32))
        pooled = shares @ pooled if axis == -2 else dense(pooled, weight=shares, use_bias=False)
    return pooled


def _adaptive_max_pool(ctx: Context, x: Value, sizes: Sequence[int]) -> list[Symbol]:
    taps, rests = zip(
        *(divmod(x.size(i), n) for i, n in enumerate(sizes, -len(sizes))), strict=True
    )
    if any(rests):
        raise GraphError("its output's sizes must divide those of its input")
    return [ctx.reshape(max_pool(*_read_window(len(sizes), x, taps, taps, [0])))]


def _resize(ctx: Context, x: Value, *args: Any, name: str) -> Symbol:
    """Each axis is resized by a matrix, which PyTorch's own op makes from an identity."""

    (sizes, *options, factors), function = args, getattr(torch.ops.aten, name).vec
    resized: Symbol = x
    more = [1] * (len(x.dims) - 3)
    for axis in range(2 - len(x.dims), 0):
        probe = torch.eye(size := x.size(axis)).reshape(1, size, *more, size)
        steps = sizes and [*more, sizes[axis]], *options, factors and [*more, factors[axis]]
        matrix = constant(function(probe, *steps).reshape(size, -1).T.numpy())
        resized = matrix @ resized if axis == -2 else dense(resized, weight=matrix, use_bias=False)
    return resized


def _step_lstm(x: Symbol, h: Symbol, states: Sequence[Symbol]) -> list[Symbol]:
    enter, forget, new, leave = split(x + h, 4, -1)
    cell = sigmoid(forget) * states[1] + sigmoid(enter) * tanh(new)
    return [sigmoid(leave) * tanh(cell), cell]


def _step_gru(x: Symbol, h: Symbol, states: Sequence[Symbol]) -> list[Symbol]:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = split(x, 3, -1), split(h, 3, -1)
    new = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
    return [new + sigmoid(x_keep + h_keep) * (states[0] - new)]


#: `step(input's share, hidden state's share, states)` returns the new states.
_STEPS: dict[str, Callable[..., list[Symbol]]] = {
    "lstm": _step_lstm,
    "gru": _step_gru,
    "rnn_tanh": lambda x, h, _: [tanh(x + h)],
    "rnn_relu": lambda x, h, _: [relu(x + h)],
}


def _cell(kind: str, ctx: Context, x: Symbol, first: Any, *weights: Any) -> Any:
    states = first if kind == "lstm" else [first]
    shares = _linear(ctx, x, *weights[::2]), _linear(ctx, states[0], *weights[1::2])
    states = _STEPS[kind](*shares, states)
    return states if kind == "lstm" else states[0]


def _recur(kind: str, ctx: Context, x: Value, first: Any, weights: Any, *args: Any) -> list[Symbol]:
    """It is unrolled over time. A layer's inputs are multiplied for all the steps at once."""
    if not isinstance(args[0], bool):
        raise GraphError("packed sequences are not imported")
    has_biases, n_layers, rate, is_on, is_two_way, is_batch_first = args
    n_steps, n_ways, n_own = x.size(int(is_batch_first)), 1 + is_two_way, 2 + 2 * has_biases
    n_each, lasts = len(weights) // (n_layers * n_ways), []
    sequence = transpose(x, (1, 0, 2)) if is_batch_first else x
    for layer in range(n_layers):
        sequence, ways = _dropout(ctx, sequence, rate, is_on and layer > 0), []
        for at in range(layer * n_ways, (layer + 1) * n_ways):
            own, order = weights[at * n_each :][:n_each], -1 if at % n_ways else 1
            starts = first if kind == "lstm" else [first]
            states, outputs = [squeeze(slice(s, at, at + 1), 0) for s in starts], []
            for share in list(split(_linear(ctx, sequence, *own[:n_own:2]), n_steps))[::order]:
                recurrent = _linear(ctx, states[0], *own[1:n_own:2])
                states = _STEPS[kind](squeeze(share, 0), recurrent, states)
                states[0] = _linear(ctx, states[0], own[-1]) if n_each > n_own else states[0]
                outputs.append(states[0])
            ways.append(stack(outputs[::order]))
            lasts.append(states)
        sequence = concat(ways, -1)
    sequence = transpose(sequence, (1, 0, 2)) if is_batch_first else sequence
    return [sequence, *map(stack, zip(*lasts, strict=True))]


_WINDOWED = {"conv": _convolve, "conv_transpose": _deconvolve}
_WINDOWED |= {"max_pool": _max_pool, "avg_pool": _avg_pool}  # type: ignore[dict-item]
_RESIZES = [f"upsample_{how}2d" for how in ("nearest", "bilinear", "bicubic")]
_RESIZES += ["upsample_nearest1d", "upsample_linear1d", "_upsample_nearest_exact2d"]
_RESIZES += ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]

LAYER_RULES: dict[str, Callable[..., Any]] = {
    **{f"{name}{n}d": functools.partial(f, n) for name, f in _WINDOWED.items() for n in (1, 2)},
    **{kind: functools.partial(_recur, kind) for kind in _STEPS},
    **{f"{kind}_cell": functools.partial(_cell, kind) for kind in _STEPS},
    **{name: functools.partial(_resize, name=name) for name in _RESIZES},
    **dict.fromkeys(("adaptive_avg_pool1d", "adaptive_avg_pool2d"), _adaptive_avg_pool),
    **dict.fromkeys(("rand", "rand_like"), _draw_uniform),
    **dict.fromkeys(("randn", "randn_like"), _draw_normal),
    **dict.fromkeys(("adaptive_max_pool1d", "adaptive_max_pool2d"), _adaptive_max_pool),
    "normal": _normal,
    "uniform": lambda ctx, x, low, high, **_: _draw_uniform(ctx) * (high - low) + low,
    OFFSETS: lambda ctx, lengths, size: identity(lengths),
    "batch_norm": _batch_norm,
    "bernoulli": _bernoulli,
    "bilinear": lambda ctx, *operands: bilinear(*operands),
    "dropout": _dropout,
    "embedding": _embed,
    "embedding_bag": _embed_bags,
    "feature_dropout": _drop_channels,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "layer_norm": _layer_norm,
    "linear": _linear,
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": _attention,
}
