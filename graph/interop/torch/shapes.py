"""The rules of ops that make, rearrange or index tensors."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ....core.errors import GraphError
from ...build import constant
from ...ops.arithmetic import add
from ...ops.indexing import ScatterAdd, gather, one_hot
from ...ops.joining import concat, slice, split, stack
from ...ops.logic import where
from ...ops.reduction import sum
from ...ops.sequences import AddAlongAxis, arange, arange_like, pad, take_along_axis
from ...ops.shaping import expand_dims, identity, reshape, squeeze, transpose
from ...symbol import Symbol, apply
from .values import Context, Rows, Size, Value, read_size


def move_axis(x: Value, source: int, target: int) -> Symbol:
    order = list(range(len(x.dims)))
    order.insert(target % len(x.dims), order.pop(source))
    return transpose(x, order)


def _swap(ctx: Context, x: Value, first: int = -1, second: int = -2) -> Symbol:
    order = list(range(len(x.dims)))
    if len(order) > 1:
        order[first], order[second] = order[second], order[first]
    return transpose(x, order)


def _slice(ctx: Context, x: Value, axis: int, start: Any, stop: Any, step: int = 1) -> Symbol:
    if ctx.dims == x.dims:
        return identity(x)
    if isinstance(start, Rows) or isinstance(stop, Rows):
        raise GraphError("its bounds depend on the number of rows")
    return slice(x, start, stop, step, axis)


def _split(ctx: Context, x: Value, _sizes: Any, axis: int) -> list[Symbol]:
    sizes: list[Any] = [read_size(part.shape[axis]) for part in ctx.result]
    x.size(axis)
    return list(split(x, list(itertools.accumulate(sizes[:-1])), axis))


def _unbind(ctx: Context, x: Value, axis: int) -> list[Symbol]:
    return [squeeze(part, axis) for part in split(x, x.size(axis), axis)]


def _concat(ctx: Context, parts: Sequence[Value], axis: int) -> Symbol:
    """An empty vector joins anything, as a new cache of keys does."""
    return concat([part for part in parts if part.dims != (0,)], axis)


def _arange(ctx: Context, *bounds: Any) -> Symbol:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return add(ctx.positions(ctx.dims[0]) * ctx.number(step), ctx.number(start))


def _repeat(ctx: Context, x: Value, counts: Sequence[Size]) -> Symbol:
    dims = (1,) * (len(counts) - len(x.dims)) + x.dims
    spread = ctx.reshape(x, [size for n in dims for size in (1, n)])
    return ctx.reshape(ctx.fill(spread, [*itertools.chain(*zip(counts, dims, strict=True))]))


def _interleave(ctx: Context, x: Value, count: Any, axis: int | None, **_: Any) -> Symbol:
    if not isinstance(count, int) or axis is None:
        raise GraphError("it needs a dim, and one number of repeats")
    at = axis % len(x.dims) + 1
    return ctx.reshape(ctx.fill(expand_dims(x, at), [*x.dims[:at], count, *x.dims[at:]]))


def _roll(ctx: Context, x: Value, shifts: Sequence[int], axes: Sequence[int]) -> Symbol:
    if not axes:
        raise GraphError("it needs dims")
    rolled: Symbol = x
    for shift, axis in zip(shifts, axes, strict=True):
        rolled = gather(rolled, np.roll(np.arange(x.size(axis)), shift), axis)
    return rolled


def _pad(ctx: Context, x: Value, widths: Sequence[int], mode: Any, value: Any = 0) -> Symbol:
    """The widths are for the last axis first. A negative one cuts."""
    pairs, padded = list(zip(widths[::2], widths[1::2], strict=True)), identity(x)
    for axis, (before, after) in zip(itertools.count(-1, -1), pairs):
        if mode != "constant":
            style: Any = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode]
            places = np.pad(np.arange(x.size(axis)), (max(before, 0), max(after, 0)), style)
            padded = gather(padded, places, axis)
        if min(before, after) < 0:
            padded = slice(padded, max(-before, 0), min(after, 0) or None, axis=axis)
    kept = [(max(before, 0), max(after, 0)) for before, after in reversed(pairs)]
    return pad(padded, kept, value or 0) if mode == "constant" else padded


def _triangle(comparison: str) -> Callable[..., Symbol]:
    def rule(ctx: Context, x: Symbol, diagonal: int) -> Symbol:
        distances = arange_like(x, -1) - expand_dims(arange_like(x, -2), 1)
        return where(apply(comparison, distances, diagonal), x, 0)

    return rule


def _gather(ctx: Context, x: Value, axis: int, indices: Value, **_: Any) -> Symbol:
    """Where the indices are shorter than `x`, they take its first elements."""
    cut: Symbol = x
    for other, size in enumerate(indices.dims):
        if other != axis % len(x.dims) and size != x.dims[other]:
            cut = slice(cut, 0, indices.size(other), axis=other)
    return take_along_axis(cut, indices, axis)


def _index(ctx: Context, x: Value, indices: Sequence[Value | None]) -> Symbol:
    """The indexed axes become one. The result's stand in their place if they are adjacent."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.torch_dtype in ("bool", "uint8") for index in given.values()):
        raise GraphError("a mask picks a number of elements that varies; use torch.where")
    axes = list(given)
    if len(axes) == 1:
        return gather(x, given[axes[0]], axes[0])
    others = [axis for axis in range(len(x.dims)) if axis not in given]
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    flat = given[axes[0]] * 1
    for axis in axes[1:]:
        flat = flat * x.size(axis) + gather(arange(x.size(axis)), given[axis])
    first, rest = x.dims[axes[0]], math.prod(map(x.size, axes[1:]))
    joined = Rows(first.factor * rest) if isinstance(first, Rows) else first * rest
    dims = [x.dims[axis] for axis in others]
    moved = transpose(x, [*others[:at], *axes, *others[at:]])
    return gather(ctx.reshape(moved, [*dims[:at], joined, *dims[at:]]), flat, at)


def _index_put(
    ctx: Context, x: Value, indices: Sequence[Value], value: Value, adds: bool
) -> Symbol:
    mask = indices[0]
    if len(indices) > 1 or mask.torch_dtype != "bool" or value.dims or adds:
        raise GraphError("only `x[mask] = number` is imported")
    return where(expand_dims(mask, range(len(mask.dims), len(x.dims))), value, x)


def _unfold(ctx: Context, x: Value, axis: int, size: int, step: int) -> Symbol:
    axis, starts = axis % len(x.dims), np.arange(0, x.size(axis) - size + 1, step)
    order = [*range(axis + 1), *range(axis + 2, len(x.dims) + 1), axis + 1]
    return transpose(gather(x, constant(starts[:, None] + np.arange(size)), axis), order)


def _move_elements(ctx: Context, x: Value, *args: Any, name: str) -> Symbol:
    """For an op that only moves or pads each row's elements. PyTorch's own shows where they go."""
    sizes = [x.size(axis) for axis in range(1, len(x.dims))]
    if len(sizes) < 3:
        raise GraphError("its input needs an axis for the rows, and one for the channels")
    probe = torch.arange(1, math.prod(sizes) + 1, dtype=torch.float64).reshape(1, *sizes)
    places = getattr(torch.ops.aten, name)(probe, *args)[0].long().numpy()
    return gather(pad(reshape(x, (-1, math.prod(sizes))), [(1, 0)]), constant(places), 1)


def _scatter(ctx: Context, x: Value, axis: int, indices: Value, value: Any) -> Symbol:
    if isinstance(value, Value):
        raise GraphError("it is imported only with one number as its value")
    counts = apply(AddAlongAxis(axis), ctx.fill(1, indices.dims, "float32"), indices, x)
    return where(counts > 0, value, x)


def _einsum(ctx: Context, equation: str, operands: Sequence[Value], **_: Any) -> Symbol:
    """Operands are contracted from the left, each pair by one product of stacks."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    words, sizes = given.split(","), dict[str, Size]()
    n_dots = max(len(x.dims) - len(w) + 3 for x, w in zip(operands, words, strict=True))
    dots = "0123456789"[: n_dots * ("..." in given)]
    for i, x in enumerate(operands):
        words[i] = words[i].replace("...", dots[len(dots) + len(words[i]) - 3 - len(x.dims) :])
        for letter, size in zip(words[i], x.dims, strict=True):
            if sizes.setdefault(letter, size) != size or words[i].count(letter) > 1:
                raise GraphError("it broadcasts, or takes a diagonal")
    lone = dots + "".join(sorted(c for c in sizes if given.count(c) == 1))
    wanted = wanted.replace("...", dots) if arrow else lone

    def arrange(x: Symbol, word: str, stacked: str, *groups: str) -> Symbol:
        kept = stacked + "".join(groups)
        x = sum(x, tuple(i for i, c in enumerate(word) if c not in kept))
        x = transpose(x, [[c for c in word if c in kept].index(c) for c in kept])
        return ctx.reshape(x, [*map(sizes.__getitem__, stacked), *map(merge, groups)])

    def merge(letters: str) -> Size:
        factor = math.prod(getattr(sizes[c], "factor", sizes[c]) for c in letters)
        return Rows(factor) if any(isinstance(sizes[c], Rows) for c in letters) else factor

    total, word = identity(operands[0]), words[0]
    for i, (x, other) in enumerate(zip(operands[1:], words[1:], strict=True), 2):
        later = wanted + "".join(words[i:])
        both = "".join(c for c in word if c in other and c in later)
        inner = "".join(c for c in word if c in other and c not in later)
        left = "".join(c for c in word if c not in other and c in later)
        right = "".join(c for c in other if c not in word and c in later)
        product = arrange(total, word, both, left, inner) @ arrange(x, other, both, inner, right)
        word = both + left + right
        total = ctx.reshape(product, [sizes[c] for c in word])
    return arrange(total, word, wanted)


_VIEWS = "view reshape _unsafe_view view_as reshape_as flatten unflatten squeeze unsqueeze"
_MOVES = "im2col", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"
_ZEROS = "zeros zero zeros_like new_zeros empty empty_like new_empty"

SHAPE_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_VIEWS.split(), lambda ctx, x, *_: ctx.reshape(x)),
    **dict.fromkeys(_ZEROS.split(), lambda ctx, *_: ctx.fill(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda ctx, *_: ctx.fill(1)),
    **dict.fromkeys(("full", "full_like", "new_full", "fill"), lambda ctx, *a: ctx.fill(a[-1])),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), lambda ctx, x, *_: ctx.fill(x)),
    **dict.fromkeys(("transpose", "swapaxes", "swapdims", "t", "mT"), _swap),
    **dict.fromkeys(("split", "split_with_sizes", "chunk", "unsafe_chunk"), _split),
    **dict.fromkeys(("tensor_split", "unsafe_split"), _split),
    **dict.fromkeys(("movedim", "moveaxis"), lambda ctx, *args: move_axis(*args)),
    **{name: functools.partial(_move_elements, name=name) for name in _MOVES},
    **dict.fromkeys(("cat", "concat", "concatenate"), _concat),
    "arange": _arange,
    "broadcast_tensors": lambda ctx, xs: [ctx.fill(x, dtype=x.torch_dtype) for x in xs],
    "constant_pad_nd": lambda ctx, x, widths, value: _pad(ctx, x, widths, "constant", value),
    "copy": lambda ctx, _old, new, *_: ctx.fill(new),
    "einsum": _einsum,
    "flip": lambda ctx, x, axes: slice(x, step=-1, axis=axes),
    "gather": _gather,
    "index": _index,
    "index_add": lambda ctx, x, axis, at, parts: x + apply(ScatterAdd(axis), parts, at, x),
    "index_put": _index_put,
    "index_select": lambda ctx, x, axis, indices: gather(x, reshape(indices, -1), axis),
    "narrow": lambda ctx, x, axis, at, n: _slice(ctx, x, axis, at, at + n or None),
    "numpy_T": lambda ctx, x: transpose(x),
    "one_hot": lambda ctx, indices, depth: one_hot(indices, depth, "int64"),
    "pad": _pad,
    "permute": lambda ctx, x, order: transpose(x, order),
    "repeat": _repeat,
    "repeat_interleave": _interleave,
    "roll": _roll,
    "scatter": _scatter,
    "scatter_add": lambda ctx, x, axis, at, parts: x + apply(AddAlongAxis(axis), parts, at, x),
    "select": lambda ctx, x, axis, at: squeeze(slice(x, at, at + 1 or None, axis=axis), axis),
    "slice": _slice,
    "stack": lambda ctx, parts, axis: stack(parts, axis),
    "take_along_dim": lambda ctx, x, indices, axis: take_along_axis(x, indices, axis),
    "tile": lambda ctx, x, counts: _repeat(ctx, x, [*[1] * (len(x.dims) - len(counts)), *counts]),
    "tril": _triangle("less_equal"),
    "triu": _triangle("greater_equal"),
    "unbind": _unbind,
    "unfold": _unfold,
}
