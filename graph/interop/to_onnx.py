"""Exporting a graph's inference pass as ONNX nodes, for any number of rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import SettingError
from ...core.onnx_graph import OnnxGraph
from ..ir.evaluation import convert_number
from ..ir.inference import infer_types
from ..ir.leaves import Constant
from ..ir.node import Operation, Output, data_edges, walk, walk_from
from ..ir.op import as_tuple
from ..ir.shapes import check_axes
from ..ir.types import TensorType
from ..ops.base import CompositeOp
from ..passes.rewrite import rewrite
from ..symbol import Symbol

#: Shapes are inferred for both. A size that differs between them follows the rows.
_TRIAL_ROWS = 1009, 1013
_INT64_MAX = 2**63 - 1


@dataclass(frozen=True)
class _Context:
    """What a rule knows of the node that it translates. A size that follows the rows is -1."""

    graph: OnnxGraph
    node: Operation
    #: Of the inputs.
    shapes: Sequence[tuple[int, ...]]
    #: Of the first output.
    shape: tuple[int, ...]
    dtype: str

    @property
    def op(self) -> Any:
        return self.node.op

    def add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        return self.graph.add(op, *inputs, **attributes)

    def number(self, value: Any) -> Array:
        return np.asarray(value, self.dtype)

    def refuse(self, reason: str) -> SettingError:
        return SettingError(f"ONNX export cannot translate {self.node}: {reason}")


def add_symbol(
    graph: OnnxGraph,
    symbol: Symbol,
    inputs: Mapping[str, str],
    row_types: Mapping[str, TensorType],
    weights: Mapping[str, Array],
) -> str:
    """Add a symbol's nodes to an ONNX graph, and return the name of its output.

    `inputs` has each input's ONNX name, and `row_types` the type of one of its rows.
    """
    symbol = Symbol(rewrite(symbol.heads, _decompose))
    shapes = {name: weights[name].shape for name in symbol.list_inputs() if name not in inputs}
    nodes = walk_from(symbol.heads)
    trials = ({n: (rows, *t.sizes) for n, t in row_types.items()} for rows in _TRIAL_ROWS)
    first, second = (infer_types(nodes, shapes | trial) for trial in trials)
    values: dict[Operation, Sequence[str]] = {}

    def find_shape(value: Output) -> tuple[int, ...]:
        one, other = (types[value.operation][value.index].shape for types in (first, second))
        if one is None or other is None or None in one:
            raise SettingError(f"ONNX export cannot tell the shape of {value.operation}")
        return tuple(a if a == b and a is not None else -1 for a, b in zip(one, other, strict=True))

    def read(source: Output, dtype: str) -> str:
        node, value_type = source.operation, first[source.operation][source.index]
        if isinstance(node.op, Constant):
            value = node.op.value
            value = convert_number(value, dtype) if value_type.weak else value.astype(dtype)
            return graph.add_constant(value)
        name = values[node][source.index]
        return name if value_type.dtype == dtype else graph.cast(name, dtype)

    for node in walk([symbol.as_output.operation], edges=_list_needed):
        if node.is_variable:
            values[node] = [inputs.get(node.name) or graph.add_constant(weights[node.name])]
        elif not isinstance(node.op, Constant):
            sizes = list(map(find_shape, node.inputs))
            ctx = _Context(graph, node, sizes, find_shape(node.output(0)), first[node][0].dtype)
            if (rule := _find_rule(node)) is None:
                raise ctx.refuse(f"it has no counterpart for the op {node.op.name!r}")
            dtypes = node.op.operand_dtypes(*(first[s.operation][s.index] for s in node.inputs))
            operands = map(read, node.inputs[: len(_list_needed(node))], dtypes)
            values[node] = as_tuple(rule(ctx, *operands))
    return read(symbol.as_output, "float32")


def _find_rule(node: Operation) -> Callable[..., Any] | None:
    return RULES.get(node.op.name, _reshape if node.op.is_view else None)


def _decompose(node: Operation) -> Sequence[Output] | None:
    if _find_rule(node) or not isinstance(node.op, CompositeOp):
        return None
    return [part.as_output for part in as_tuple(node.op.compose(*map(Symbol, node.inputs)))]


def _list_needed(node: Operation) -> list[Operation]:
    """Return the sources of the leading inputs whose values inference reads."""
    sources = list(data_edges(node))
    return sources[:1] if _find_rule(node) in (_reshape, _identity) else sources


def _as(name: str) -> Callable[..., str]:
    """Return the rule for an op that is one ONNX op."""
    return lambda ctx, *operands: ctx.add(name, *operands)


def _logical(ctx: _Context, *operands: str) -> str:
    name = ctx.op.name.removeprefix("logical_").title()
    return ctx.add(name, *(ctx.graph.cast(x, "bool") for x in operands))


def _reduce(ctx: _Context, x: str) -> str:
    axes = np.array(check_axes(ctx.op.axis, len(ctx.shapes[0])), np.int64)
    name = f"Reduce{_REDUCTIONS[ctx.op.name]}"
    return ctx.add(name, x, axes, keepdims=int(ctx.op.keepdims), noop_with_empty_axes=1)


def _identity(_ctx: _Context, x: str) -> str:
    return x


def _reshape(ctx: _Context, x: str) -> str:
    if ctx.shape == ctx.shapes[0] and ctx.shape.count(-1) <= 1:
        return x
    return ctx.add("Reshape", x, _shape_constant(ctx, ctx.shape))


def _shape_constant(ctx: _Context, shape: Sequence[int]) -> Array:
    if shape.count(-1) > 1 or 0 in shape:
        raise ctx.refuse("an axis is empty, or several depend on the number of rows")
    return np.array(shape, np.int64)


def _broadcast(ctx: _Context, x: str, *others: str) -> str:
    for other in others:
        x = ctx.add("Expand", x, ctx.add("Shape", other))
    return x


def _mod(ctx: _Context, a: str, b: str) -> str:
    """ONNX's has the dividend's sign for floats, and is undefined for a divisor of 0."""
    zero = ctx.number(0)
    is_void = ctx.add("Equal", b, zero)
    b = ctx.add("Where", is_void, ctx.number(1), b)
    if zero.dtype.kind != "f":
        return ctx.add("Mod", a, b)
    rest = ctx.add("Mod", a, b, fmod=1)
    is_opposed = ctx.add("Less", ctx.add("Mul", ctx.add("Sign", rest), b), zero)
    rest = ctx.add("Where", is_opposed, ctx.add("Add", rest, b), rest)
    return ctx.add("Where", is_void, zero, rest)


def _log1p(ctx: _Context, x: str) -> str:
    wide = ctx.graph.cast(x, "float64")
    return ctx.graph.cast(ctx.add("Log", ctx.add("Add", wide, 1.0)), ctx.dtype)


def _one_hot(ctx: _Context, indices: str) -> str:
    column = ctx.add("Unsqueeze", ctx.graph.cast(indices, "int64"), [-1])
    return ctx.graph.cast(ctx.add("Equal", column, np.arange(ctx.op.depth)), ctx.dtype)


def _concat(ctx: _Context, *parts: str) -> str:
    if ctx.op.axis is None:
        raise ctx.refuse("its axis is a symbol")
    return ctx.add("Concat", *parts, axis=ctx.op.axis)


def _stack(ctx: _Context, *parts: str) -> str:
    axis = ctx.op.axis
    return ctx.add("Concat", *(ctx.add("Unsqueeze", x, [axis]) for x in parts), axis=axis)


def _slice(ctx: _Context, x: str, ranges: Iterable[Sequence[int | None]]) -> str:
    for axis, start, stop, step_or_none in ranges:
        step = step_or_none or 1
        first, last = (0, _INT64_MAX) if step > 0 else (-1, -_INT64_MAX - 1)
        bounds = [first if start is None else start], [last if stop is None else stop]
        x = ctx.add("Slice", x, *bounds, [axis], [step])
    return x


def _split(ctx: _Context, x: str) -> list[str]:
    axis, edges = ctx.op.axis, ctx.op.sections
    if isinstance(edges, int):
        if ctx.shape[axis] < 0:
            raise ctx.refuse("it splits the rows")
        edges = [ctx.shape[axis] * i for i in range(1, edges)]
    pairs = zip([0, *edges], [*edges, None], strict=True)
    return [_slice(ctx, x, [(axis, start, stop, 1)]) for start, stop in pairs]


def _swap_last(ctx: _Context, x: str, rank: int) -> str:
    return ctx.add("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _transpose(ctx: _Context, x: str) -> str:
    rank, axes = len(ctx.shape), ctx.op.axes
    order = list(range(rank))[::-1] if axes is None else list(check_axes(axes, rank))
    return ctx.add("Transpose", x, perm=order) if order else x


def _matmul(ctx: _Context, a: str, b: str) -> str:
    a = _swap_last(ctx, a, len(ctx.shapes[0])) if ctx.op.transpose_a else a
    b = _swap_last(ctx, b, len(ctx.shapes[1])) if ctx.op.transpose_b else b
    return ctx.add("MatMul", a, b)


def _dense(ctx: _Context, x: str, weight: str, *bias: str) -> str:
    if ctx.op.flatten or len(ctx.shapes[0]) == 2:
        rows = ctx.add("Flatten", x) if ctx.op.flatten else x
        return ctx.add("Gemm", rows, weight, *bias, transB=1)
    y = ctx.add("MatMul", x, _swap_last(ctx, weight, 2))
    return ctx.add("Add", y, *bias) if bias else y


def _conv2d(ctx: _Context, *operands: str) -> str:
    op = ctx.op
    steps = {"strides": op.stride, "pads": op.padding * 2, "dilations": op.dilation}
    return ctx.add("Conv", *operands, group=op.groups, **steps)


def _pool(ctx: _Context, x: str) -> str:
    """The padding is spelled out, since runtimes differ on where `ceil_mode` puts windows."""
    op = ctx.op
    if -1 in ctx.shapes[0][2:]:
        raise ctx.refuse("its planes depend on the number of rows")
    axes = op.window_axes(np.broadcast_to(0, (1, 1, *ctx.shapes[0][2:])))
    ends = [max(0, (a.n_windows - 1) * a.stride + a.n_taps - a.size - a.padding) for a in axes]
    strides = [a.stride for a in axes]
    steps = {"kernel_shape": op.kernel_size, "strides": strides, "pads": [*op.padding, *ends]}
    if op.name == "max_pool":
        return ctx.add("MaxPool", x, **steps)
    means = ctx.add("AveragePool", x, count_include_pad=1, **steps)
    return ctx.add("Mul", means, ctx.number(np.prod(op.kernel_size) / op.count_pixels(axes)))


def _normalize(ctx: _Context, centred: str, variance: str, gamma: str, beta: str) -> str:
    deviation = ctx.add("Sqrt", ctx.add("Add", variance, ctx.number(ctx.op.epsilon)))
    scaled = ctx.add("Mul", ctx.add("Div", centred, deviation), _along(ctx, gamma))
    return ctx.add("Add", scaled, _along(ctx, beta))


def _along(ctx: _Context, vector: str) -> str:
    shape = [1] * len(ctx.shape)
    shape[ctx.op.axis] = -1
    return ctx.add("Reshape", vector, shape)


def _batch_norm(ctx: _Context, x: str, gamma: str, beta: str, *moving: str) -> str:
    mean, variance = (_along(ctx, ctx.graph.cast(state, ctx.dtype)) for state in moving)
    return _normalize(ctx, ctx.add("Sub", x, mean), variance, gamma, beta)


def _layer_norm(ctx: _Context, x: str, gamma: str, beta: str) -> str:
    centred = ctx.add("Sub", x, ctx.add("ReduceMean", x, [ctx.op.axis]))
    variance = ctx.add("ReduceMean", ctx.add("Mul", centred, centred), [ctx.op.axis])
    return _normalize(ctx, centred, variance, gamma, beta)


def _gather(ctx: _Context, x: str, indices: str, axis: int) -> str:
    return ctx.add("Gather", x, ctx.graph.cast(indices, "int64"), axis=axis)


_SAME_NAME = ["abs", "add", "equal", "exp", "greater", "less", "log", "relu", "round", "sigmoid"]
_SAME_NAME += ["softplus", "sqrt", "tanh"]
_RENAMED = {"subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow"}
_RENAMED |= {"negative": "Neg", "maximum": "Max", "minimum": "Min"}
_RENAMED |= {"greater_equal": "GreaterOrEqual", "less_equal": "LessOrEqual"}
_REDUCTIONS = {"sum": "Sum", "mean": "Mean", "max": "Max", "logsumexp": "LogSumExp"}
_REDUCTIONS["mxnet.max"] = "Max"
#: `rule(ctx, *operands)` by the op's name. Views need none, nor does a `CompositeOp` of these.
RULES: dict[str, Callable[..., Any]] = {
    **{name: _as(name.title()) for name in _SAME_NAME},
    **{name: _as(onnx_name) for name, onnx_name in _RENAMED.items()},
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("logical_and", "logical_or", "logical_not"), _logical),
    "avg_pool": _pool,
    "batch_norm": _batch_norm,
    "broadcast_like": lambda ctx, x, like: _broadcast(ctx, ctx.graph.cast(x, ctx.dtype), like),
    "broadcast_tensors": lambda ctx, *xs: [_broadcast(ctx, x, *xs) for x in xs],
    "broadcast_to": lambda ctx, x: ctx.add("Expand", x, _shape_constant(ctx, ctx.shape)),
    "by_mode": lambda _, _in_training, in_inference: in_inference,
    "cast": lambda ctx, x: ctx.graph.cast(x, ctx.dtype),
    "cast_like": lambda ctx, x, _like: ctx.graph.cast(x, ctx.dtype),
    "clip": lambda ctx, x, low, high: ctx.add("Min", ctx.add("Max", x, low), high),
    "concat": _concat,
    "conv2d": _conv2d,
    "copy": _identity,
    "dense": _dense,
    "dropout": _identity,
    "embedding": lambda ctx, ids, weight: _gather(ctx, weight, ids, 0),
    "gather": lambda ctx, x, indices: _gather(ctx, x, indices, ctx.op.axis),
    "gelu": lambda ctx, x: ctx.add("Gelu", x, approximate="tanh" if ctx.op.approximate else "none"),
    "layer_norm": _layer_norm,
    "log1p": _log1p,
    "log_softmax": lambda ctx, x: ctx.add("LogSoftmax", x, axis=ctx.op.axis),
    "matmul": _matmul,
    "max_pool": _pool,
    "mod": _mod,
    "not_equal": lambda ctx, a, b: ctx.add("Not", ctx.add("Equal", a, b)),
    "one_hot": _one_hot,
    "slice": lambda ctx, x: _slice(ctx, x, ctx.op.ranges),
    "softmax": lambda ctx, x: ctx.add("Softmax", x, axis=ctx.op.axis),
    "split": _split,
    "stack": _stack,
    "transpose": _transpose,
    "where": lambda ctx, condition, a, b: ctx.add("Where", ctx.graph.cast(condition, "bool"), a, b),
}
