"""A graph's inference pass as ONNX nodes, for any number of rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import SettingError
from ...core.onnx_graph import OnnxGraph
from ..ir.evaluation import convert_number
from ..ir.inference import infer_types
from ..ir.node import Operation, Output, data_edges, walk, walk_from
from ..ir.op import as_tuple
from ..ir.sources import Constant
from ..ir.types import TensorType, check_axes
from ..ops.composite import CompositeOp
from ..passes.rewrite import rewrite
from ..symbol import Symbol

#: Shapes are inferred for both. A size that differs between them follows the rows.
_TRIAL_ROWS = 1009, 1013
_FAR = 2**63 - 1


@dataclass(frozen=True)
class _Site:
    """The node that is being translated. A size that follows the rows is -1."""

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
    """Return the symbol's value, given each input's value and the type of one of its rows."""
    symbol = rewrite(symbol, _decompose)
    shapes = {name: weights[name].shape for name in symbol.list_inputs() if name not in inputs}
    nodes = walk_from(symbol.heads)
    first, second = (
        infer_types(nodes, shapes | {n: (rows, *kind.sizes) for n, kind in row_types.items()})
        for rows in _TRIAL_ROWS
    )
    values: dict[Operation, Sequence[str]] = {}

    def find_shape(value: Output) -> tuple[int, ...]:
        one, other = (types[value.operation][value.index].shape for types in (first, second))
        if one is None or other is None or None in one:
            raise SettingError(f"ONNX export cannot tell the shape of {value.operation}")
        return tuple(a if a == b and a is not None else -1 for a, b in zip(one, other, strict=True))

    def read(source: Output, dtype: str) -> str:
        node, kind = source.operation, first[source.operation][source.index]
        if isinstance(node.op, Constant):
            value = node.op.value
            return graph.add_constant(
                convert_number(value, dtype) if kind.weak else value.astype(dtype)
            )
        found = values[node][source.index]
        return found if kind.dtype == dtype else graph.cast(found, dtype)

    for node in walk([symbol.as_output.operation], edges=_list_needed):
        if node.is_variable:
            values[node] = [inputs.get(node.name) or graph.add_constant(weights[node.name])]
        elif not isinstance(node.op, Constant):
            sizes = list(map(find_shape, node.inputs))
            site = _Site(graph, node, sizes, find_shape(node.output(0)), first[node][0].dtype)
            if (rule := _find_rule(node)) is None:
                raise site.refuse(f"it has no counterpart for the op {node.op.name!r}")
            dtypes = node.op.operand_dtypes(*(first[s.operation][s.index] for s in node.inputs))
            operands = map(read, node.inputs[: len(_list_needed(node))], dtypes)
            values[node] = as_tuple(rule(site, *operands))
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
    return sources[:1] if _find_rule(node) in (_reshape, _keep) else sources


def _as(name: str, *later: str) -> Callable[..., str]:
    """Return the rule for an op that is one ONNX op, or a chain of them."""

    def rule(site: _Site, *operands: str) -> str:
        value = site.add(name, *operands)
        for op in later:
            value = site.add(op, value)
        return value

    return rule


def _logical(name: str) -> Callable[..., str]:
    return lambda site, *operands: site.add(name, *(site.graph.cast(x, "bool") for x in operands))


def _reducing(name: str) -> Callable[..., str]:
    def rule(site: _Site, x: str) -> str:
        axes = np.array(check_axes(site.op.axis, len(site.shapes[0])), np.int64)
        return site.add(name, x, axes, keepdims=int(site.op.keepdims), noop_with_empty_axes=1)

    return rule


def _keep(_site: _Site, x: str) -> str:
    return x


def _reshape(site: _Site, x: str) -> str:
    if site.shape == site.shapes[0] and site.shape.count(-1) <= 1:
        return x
    return site.add("Reshape", x, _spell_shape(site, site.shape))


def _spell_shape(site: _Site, shape: Sequence[int]) -> Array:
    if shape.count(-1) > 1 or 0 in shape:
        raise site.refuse("an axis is empty, or several depend on the number of rows")
    return np.array(shape, np.int64)


def _broadcast(site: _Site, x: str, *others: str) -> str:
    for other in others:
        x = site.add("Expand", x, site.add("Shape", other))
    return x


def _mod(site: _Site, a: str, b: str) -> str:
    """ONNX's has the dividend's sign for floats, and is undefined for a divisor of 0."""
    zero = site.number(0)
    is_void = site.add("Equal", b, zero)
    b = site.add("Where", is_void, site.number(1), b)
    if zero.dtype.kind != "f":
        return site.add("Mod", a, b)
    rest = site.add("Mod", a, b, fmod=1)
    is_opposed = site.add("Less", site.add("Mul", site.add("Sign", rest), b), zero)
    rest = site.add("Where", is_opposed, site.add("Add", rest, b), rest)
    return site.add("Where", is_void, zero, rest)


def _log1p(site: _Site, x: str) -> str:
    return site.graph.cast(
        site.add("Log", site.add("Add", site.graph.cast(x, "float64"), 1.0)), site.dtype
    )


def _one_hot(site: _Site, indices: str) -> str:
    column = site.add("Unsqueeze", site.graph.cast(indices, "int64"), [-1])
    return site.graph.cast(site.add("Equal", column, np.arange(site.op.depth)), site.dtype)


def _concat(site: _Site, *parts: str) -> str:
    if site.op.axis is None:
        raise site.refuse("its axis is a symbol")
    return site.add("Concat", *parts, axis=site.op.axis)


def _stack(site: _Site, *parts: str) -> str:
    axis = site.op.axis
    return site.add("Concat", *(site.add("Unsqueeze", x, [axis]) for x in parts), axis=axis)


def _cut(site: _Site, x: str, ranges: Iterable[Sequence[int | None]]) -> str:
    for axis, start, stop, given_step in ranges:
        step = given_step or 1
        first, last = (0, _FAR) if step > 0 else (-1, -_FAR - 1)
        bounds = [first if start is None else start], [last if stop is None else stop]
        x = site.add("Slice", x, *bounds, [axis], [step])
    return x


def _split(site: _Site, x: str) -> list[str]:
    axis, edges = site.op.axis, site.op.sections
    if isinstance(edges, int):
        if site.shape[axis] < 0:
            raise site.refuse("it splits the rows")
        edges = [site.shape[axis] * i for i in range(1, edges)]
    pairs = zip([0, *edges], [*edges, None], strict=True)
    return [_cut(site, x, [(axis, start, stop, 1)]) for start, stop in pairs]


def _swap_last(site: _Site, x: str, rank: int) -> str:
    return site.add("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _transpose(site: _Site, x: str) -> str:
    rank, axes = len(site.shape), site.op.axes
    order = list(range(rank))[::-1] if axes is None else list(check_axes(axes, rank))
    return site.add("Transpose", x, perm=order) if order else x


def _matmul(site: _Site, a: str, b: str) -> str:
    a = _swap_last(site, a, len(site.shapes[0])) if site.op.transpose_a else a
    b = _swap_last(site, b, len(site.shapes[1])) if site.op.transpose_b else b
    return site.add("MatMul", a, b)


def _dense(site: _Site, x: str, weight: str, *bias: str) -> str:
    if site.op.flatten or len(site.shapes[0]) == 2:
        rows = site.add("Flatten", x) if site.op.flatten else x
        return site.add("Gemm", rows, weight, *bias, transB=1)
    y = site.add("MatMul", x, _swap_last(site, weight, 2))
    return site.add("Add", y, *bias) if bias else y


def _conv2d(site: _Site, *operands: str) -> str:
    op = site.op
    steps = {"strides": op.stride, "pads": op.padding * 2, "dilations": op.dilation}
    return site.add("Conv", *operands, group=op.groups, **steps)


def _pool(site: _Site, x: str) -> str:
    """The padding is spelled out, since runtimes differ on where `ceil_mode` puts windows."""
    op = site.op
    if -1 in site.shapes[0][2:]:
        raise site.refuse("its planes depend on the number of rows")
    axes = op.lay_windows(np.broadcast_to(0, (1, 1, *site.shapes[0][2:])))
    ends = [max(0, (a.n_windows - 1) * a.stride + a.n_taps - a.size - a.padding) for a in axes]
    steps = {
        "kernel_shape": op.kernel_size,
        "strides": [a.stride for a in axes],
        "pads": [*op.padding, *ends],
    }
    if op.name == "max_pool":
        return site.add("MaxPool", x, **steps)
    means = site.add("AveragePool", x, count_include_pad=1, **steps)
    return site.add("Mul", means, site.number(np.prod(op.kernel_size) / op.count_pixels(axes)))


def _normalize(site: _Site, centred: str, variance: str, gamma: str, beta: str) -> str:
    spread = site.add("Sqrt", site.add("Add", variance, site.number(site.op.epsilon)))
    scaled = site.add("Mul", site.add("Div", centred, spread), _along(site, gamma))
    return site.add("Add", scaled, _along(site, beta))


def _along(site: _Site, vector: str) -> str:
    shape = [1] * len(site.shape)
    shape[site.op.axis] = -1
    return site.add("Reshape", vector, shape)


def _batch_norm(site: _Site, x: str, gamma: str, beta: str, *moving: str) -> str:
    mean, variance = (_along(site, site.graph.cast(state, site.dtype)) for state in moving)
    return _normalize(site, site.add("Sub", x, mean), variance, gamma, beta)


def _layer_norm(site: _Site, x: str, gamma: str, beta: str) -> str:
    centred = site.add("Sub", x, site.add("ReduceMean", x, [site.op.axis]))
    variance = site.add("ReduceMean", site.add("Mul", centred, centred), [site.op.axis])
    return _normalize(site, centred, variance, gamma, beta)


def _gather(site: _Site, x: str, indices: str, axis: int) -> str:
    return site.add("Gather", x, site.graph.cast(indices, "int64"), axis=axis)


#: `rule(site, *operands)` by the op's name. Views need none, nor does a `CompositeOp` of these.
RULES: dict[str, Callable[..., Any]] = {
    "abs": _as("Abs"),
    "add": _as("Add"),
    "avg_pool": _pool,
    "batch_norm": _batch_norm,
    "broadcast_like": lambda s, x, like: _broadcast(s, s.graph.cast(x, s.dtype), like),
    "broadcast_tensors": lambda s, *xs: [_broadcast(s, x, *xs) for x in xs],
    "broadcast_to": lambda s, x: s.add("Expand", x, _spell_shape(s, s.shape)),
    "by_mode": lambda _, _in_training, in_inference: in_inference,
    "cast": lambda s, x: s.graph.cast(x, s.dtype),
    "cast_like": lambda s, x, _like: s.graph.cast(x, s.dtype),
    "clip": lambda s, x, low, high: s.add("Min", s.add("Max", x, low), high),
    "concat": _concat,
    "conv2d": _conv2d,
    "copy": _keep,
    "dense": _dense,
    "divide": _as("Div"),
    "dropout": _keep,
    "embedding": lambda s, ids, weight: _gather(s, weight, ids, 0),
    "equal": _as("Equal"),
    "exp": _as("Exp"),
    "gather": lambda s, x, indices: _gather(s, x, indices, s.op.axis),
    "gelu": lambda s, x: s.add("Gelu", x, approximate="tanh" if s.op.approximate else "none"),
    "greater": _as("Greater"),
    "greater_equal": _as("GreaterOrEqual"),
    "layer_norm": _layer_norm,
    "less": _as("Less"),
    "less_equal": _as("LessOrEqual"),
    "log": _as("Log"),
    "log1p": _log1p,
    "log_softmax": lambda s, x: s.add("LogSoftmax", x, axis=s.op.axis),
    "logical_and": _logical("And"),
    "logical_not": _logical("Not"),
    "logical_or": _logical("Or"),
    "logsumexp": _reducing("ReduceLogSumExp"),
    "matmul": _matmul,
    "max": _reducing("ReduceMax"),
    "max_pool": _pool,
    "maximum": _as("Max"),
    "mean": _reducing("ReduceMean"),
    "minimum": _as("Min"),
    "mod": _mod,
    "multiply": _as("Mul"),
    "mxnet.max": _reducing("ReduceMax"),
    "negative": _as("Neg"),
    "not_equal": _as("Equal", "Not"),
    "one_hot": _one_hot,
    "power": _as("Pow"),
    "relu": _as("Relu"),
    "round": _as("Round"),
    "sigmoid": _as("Sigmoid"),
    "slice": lambda s, x: _cut(s, x, s.op.ranges),
    "softmax": lambda s, x: s.add("Softmax", x, axis=s.op.axis),
    "softplus": _as("Softplus"),
    "split": _split,
    "sqrt": _as("Sqrt"),
    "stack": _stack,
    "subtract": _as("Sub"),
    "sum": _reducing("ReduceSum"),
    "tanh": _as("Tanh"),
    "transpose": _transpose,
    "where": lambda s, condition, a, b: s.add("Where", s.graph.cast(condition, "bool"), a, b),
}
