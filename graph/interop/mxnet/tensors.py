"""Translations of the ops that reduce, multiply, reshape, cut, join and index tensors."""

import functools

from ....core.errors import GraphError
from ...build import constant
from ...ops.arithmetic import clip
from ...ops.broadcasting import broadcast_like, broadcast_tensors, broadcast_to
from ...ops.indexing import Gather, one_hot
from ...ops.joining import concat, slice, split, stack
from ...ops.linear import MatMul
from ...ops.logic import cast, where
from ...ops.reduction import Mean, Sum, count
from ...ops.shaping import expand_dims, flatten, reshape, reshape_like, squeeze, transpose
from ...symbol import Symbol, apply
from .arithmetic import cast_like
from .shape_ops import CodedReshape, MaxOfAll, PadRank, SqueezeAll, UnfoldProduct
from .translations import Call, parse_bounds, translates

_MAX_RANK = 32


def at_least_vector(x: Symbol) -> Symbol:
    """Give a scalar the shape (1,), since MXNet has no rank 0."""
    return apply(PadRank(), x, constant([0]))


def _reduce(op_class: type[Sum | Mean | MaxOfAll], call: Call) -> Symbol:
    x, axes, keepdims = call.input(), call.integers("axis"), call.flag("keepdims")
    if not (call.flag("exclude") and axes):
        y = apply(op_class(axes or None, keepdims), x)
    elif min(axes) < 0 <= max(axes):
        call.refuse("axis", "with exclude, all the axes must count from the same end")
    elif max(map(abs, axes)) > _MAX_RANK or len(set(axes)) < len(axes):
        call.refuse("axis", "an axis is repeated or out of range")
    elif axes[0] < 0:
        y = transpose(_reduce_others(op_class, transpose(x), [~axis for axis in axes], keepdims))
    else:
        y = _reduce_others(op_class, x, list(axes), keepdims)
    return cast_like(at_least_vector(y), x)


def _reduce_others(
    op_class: type[Sum | Mean | MaxOfAll], x: Symbol, kept_axes: list[int], keepdims: bool
) -> Symbol:
    """The rank is unknown, so the axes after the last that is kept are first made one."""
    rank = max(kept_axes) + 1
    others = tuple(axis for axis in range(rank + 1) if axis not in kept_axes)
    y = apply(op_class(others, keepdims), reshape(x, (None,) * rank + (-1,)))
    return apply(PadRank(), squeeze(y, -1), x) if keepdims else y


def _read_transposes(call: Call) -> tuple[bool, bool]:
    call.ignore("forward_stype")
    return call.flag("transpose_a"), call.flag("transpose_b")


@translates("dot")
def _dot(call: Call) -> Symbol:
    """It contracts the last axis of `a` with the first of `b`. A transpose picks the other end."""
    (a, b), (flip_a, flip_b) = call.inputs("lhs", "rhs"), _read_transposes(call)
    matrices = flatten(a, 1 if flip_a else -1), flatten(b, -1 if flip_b else 1)
    return apply(UnfoldProduct(flip_a, flip_b), apply(MatMul(flip_a, flip_b), *matrices), a, b)


@translates("batch_dot")
def _batch_dot(call: Call) -> Symbol:
    return apply(MatMul(*_read_transposes(call)), *call.inputs("lhs", "rhs"))


@translates("Reshape", "reshape")
def _reshape(call: Call) -> Symbol:
    x, codes, is_reversed = call.input(), call.integers("shape"), call.flag("reverse")
    target, keeps_first = call.integers("target_shape"), call.flag("keep_highest")
    if codes and (is_reversed or min(codes) < -1):
        return apply(CodedReshape(codes, is_reversed), x)
    if codes:
        return reshape(x, [code or None for code in codes])
    if not target:
        raise GraphError("the attribute shape is missing")
    sizes = [size or -1 for size in target]  # In this older form, 0 is the size to infer.
    return reshape(x, [None, *sizes[1:]] if keeps_first else sizes)


@translates("reshape_like")
def _reshape_like(call: Call) -> Symbol:
    call.require_unset("lhs_begin", "lhs_end", "rhs_begin", "rhs_end")
    return reshape_like(*call.inputs("lhs", "rhs"))


@translates("squeeze")
def _squeeze(call: Call) -> Symbol:
    if not call.has("axis"):
        return apply(SqueezeAll(), call.input())
    return at_least_vector(squeeze(call.input(), call.integers("axis")))


@translates("broadcast_to")
def _broadcast_to(call: Call) -> Symbol:
    """A size of 0 keeps the input's."""
    return call.input() * broadcast_to(True, [size or 1 for size in call.integers("shape")])


@translates("broadcast_like")
def _broadcast_like(call: Call) -> Symbol:
    call.require_unset("lhs_axes", "rhs_axes")
    x, like = call.inputs("lhs", "rhs")
    return broadcast_like(x, cast_like(like, x))


@translates("slice", "crop")
def _slice(call: Call) -> Symbol:
    starts, stops = call.read("begin", parse_bounds), call.read("end", parse_bounds)
    steps = call.read("step", parse_bounds) if call.has("step") else ()
    return slice(call.input(), starts, stops, steps or None)


@translates("slice_axis")
def _slice_axis(call: Call) -> Symbol:
    stop = call.integer("end") if call.has("end") else None
    if stop == 0:
        call.refuse("end", "the slice would be empty")
    return slice(call.input(), call.integer("begin"), stop, axis=call.integer("axis"))


@translates("SliceChannel", "split")
def _split(call: Call) -> Symbol:
    axis = call.integer("axis", 1)
    parts = split(call.input(), call.integer("num_outputs"), axis)
    if not call.flag("squeeze_axis"):
        return parts
    # The parts have one shape, so this only makes them the numbered outputs of one node again.
    return broadcast_tensors([at_least_vector(squeeze(part, axis)) for part in parts])


@translates("take")
def _take(call: Call) -> Symbol:
    (x, indices), axis = call.inputs("a", "indices"), call.integer("axis", 0)
    mode, positions = call.choice("mode", "clip", "wrap", "raise"), cast(indices, "int64")
    if mode != "raise":
        length = cast(count(cast(x, "float64"), axis), "int64")  # float32 would round a long one.
        positions = clip(positions, 0, length - 1) if mode == "clip" else positions % length
    return apply(Gather(axis, wrap=False), x, positions)


@translates("one_hot")
def _one_hot(call: Call) -> Symbol:
    """An index out of range gives a row that is all off."""
    positions = cast(call.inputs("indices")[0], "int64")
    depth, dtype = call.integer("depth"), call.dtype()
    inside = clip(positions, 0, depth - 1)
    is_on = one_hot(inside, depth, "bool") & expand_dims(positions == inside, -1)
    on, off = call.number("on_value", 1.0), call.number("off_value", 0.0)
    return where(is_on, cast(on, dtype), cast(off, dtype))


translates("sum", "sum_axis")(functools.partial(_reduce, Sum))
translates("mean")(functools.partial(_reduce, Mean))
translates("max", "max_axis")(functools.partial(_reduce, MaxOfAll))
translates("Flatten", "flatten")(lambda call: flatten(call.input()))
translates("expand_dims")(lambda call: expand_dims(call.input(), call.integer("axis")))
translates("transpose")(lambda call: transpose(call.input(), call.integers("axes") or None))
translates("stack")(lambda call: stack(call.all_inputs(), call.integer("axis", 0)))
translates("Concat", "concat")(lambda call: concat(call.all_inputs(), call.integer("dim", 1)))
