"""Inputs for every registered op, and a check of gradients by finite differences."""

from typing import NamedTuple

import numpy as np

import stampflow.graph as sg
from stampflow.accumulators import AccumulatorRegistry
from stampflow.graph.ir.op import make_op

_rng = np.random.default_rng(0)


def real(*shape):
    """No two values are close, and none is near 0, so a small step crosses no kink."""
    size = int(np.prod(shape))
    values = (_rng.permutation(size) + _rng.uniform(0.2, 0.8, size)) / max(size, 1) * 2 + 0.1
    return (values * _rng.choice([-1, 1], size)).reshape(shape)


def positive(*shape):
    return np.abs(real(*shape))[...]


def ints(high, *shape):
    return _rng.integers(0, high, shape)


class Case(NamedTuple):
    op: sg.Op
    arrays: list

    def build(self, float_dtype="float64"):
        """Return the op on a variable per input, and their values by name."""
        values = {
            f"x{i}": array.astype(float_dtype) if array.dtype.kind == "f" else array
            for i, array in enumerate(self.arrays)
        }
        return sg.apply(
            self.op, *(sg.variable(n, None, v.dtype) for n, v in values.items())
        ), values


def make_accumulators():
    registry = AccumulatorRegistry()
    for name, *shapes in (SCALARS, TENSORS):
        registry.create(name, 7, *shapes)
        registry[name].add(7, *_rows(*shapes))
    return registry


def _rows(gradient=(), hessian=()):
    partitions, features = np.array([1, 0, 1, 1]), np.array([[2, 0], [2, 0], [2, 0], [0, 1]])
    return partitions, features, *(np.ones((4, *shape)) for shape in (gradient, hessian))


CASES = []
SCALARS, TENSORS = ("scalars", (), ()), ("tensors", (2,), (2, 2))


def add(op_names, *arrays, **params):
    for name in op_names.split():
        CASES.append(Case(make_op(name, params), [np.asarray(array) for array in arrays]))


add("constant", value=real(2, 3))
add("blank", dims=(2, 3), type="float64")
add("random_key")

add("add subtract multiply divide mod maximum minimum", real(3, 1, 4), real(2, 4))
add("add", real(2, 3), real(2, 3), broadcast=False)
add("power", positive(3, 4), real(4))
add("power", real(3, 4), ints(4, 3, 4))
add("clip", real(3, 4), -positive(4) / 2, positive(3, 1) / 2)
add("negative round exp abs tanh sigmoid softplus relu normal_cdf gelu", real(3, 4))
add("gelu", real(3, 4), approximate=True)
add("sf.sin sf.cos sf.silu sf.gate sf.gelu_slope sf.floor sf.mask_bias", real(3, 4))
add("log log1p sqrt sf.rsqrt", positive(3, 4))
add("equal not_equal less less_equal greater greater_equal", ints(3, 3, 4) * 1.0, ints(3, 4))
add("logical_and logical_or", real(3, 4) > 0, real(4) > 0)
add("logical_not", real(3, 4) > 0)
add("where", real(3, 1) > 0, real(3, 4), real(4))
add("cast", real(3, 4), to="float64")
add("cast", real(3, 4), to="int32")
add("cast_like", real(3, 4), real(2))
add(
    "fused",
    real(3, 4),
    real(4),
    arity=2,
    steps=((make_op("add", {}), (0, 1)), (make_op("tanh", {}), (2,))),
    results=(2, 3),
)

add("sum mean max logsumexp", real(2, 3, 4))
add("sum mean max logsumexp", real(2, 3, 4), axis=(0, -1), keepdims=True)
add("sum max count", real(2, 3, 4), axis=1)
add("halved_sum", real(2, 3, 4), first=1, last=2, halvings=3)
add("softmax log_softmax", real(3, 4))
add("softmax", real(2, 3, 4), axis=1)
add("softmax_cross_entropy", real(2, 3, 4), ints(4, 2, 3))
add("softmax_cross_entropy", real(3, 4), positive(3, 4), soft_labels=True)
add("sf.cross_entropy_gradient", real(3), real(3, 4), ints(4, 3))
add("sigmoid_cross_entropy", real(3, 4), positive(3, 4) / 3)

add("identity stop_gradient copy flatten transpose", real(2, 3, 4))
add("transpose", real(2, 3, 4), axes=(1, -1, 0))
add("reshape", real(2, 3, 4), dims=(None, 2, -1))
add("reshape_like", real(2, 6), real(3, 4))
add("expand_dims", real(2, 3), axis=(0, -1))
add("squeeze", real(2, 1, 3), axis=(1,))
add("as_matrix", real(3), column=True)
add("along_axis", real(3), real(2, 3, 4), axis=1)
add("broadcast_to", real(3, 1), dims=(2, 3, 4))
add("broadcast_like", real(3, 1), real(2, 3, 4))
add("sum_like", real(2, 3, 4), real(3, 1))
add("broadcast_tensors", real(3, 1), real(4), ints(5, 2, 1, 1))
add("concat", real(2, 3), real(2, 1), real(2, 0), real(2, 2), axis=-1)
add("concat", real(2, 3), real(2, 1), 1, axis=None)
add("stack", real(2, 3), real(2, 3), axis=1)
add("split", real(2, 6), sections=3, axis=1)
add("split", real(5, 2), sections=(1, 3))
add("split_like", real(2, 5), real(2, 2), real(2, 3), axis=1)
add("split_like", real(2, 5), 1, real(2, 2), real(2, 3), axis=None)
add("slice", real(4, 5), ranges=((0, 1, None, 2), (-1, None, None, -1)))
add("unslice", real(2, 5), real(4, 5), ranges=((0, 1, None, 2),))
add("gather", real(2, 4, 3), [[1, -1], [1, 0]], axis=1)
add("scatter_add", real(2, 3), [1, 1], real(4, 3))
add("sf.arange_like sf.argmax sf.cumsum", real(2, 4), axis=1)
add("sf.take_along_axis", real(1, 4), ints(4, 2, 3))
add("sf.add_along_axis", real(2, 3), ints(4, 2, 3), real(2, 4))
add("sf.pad", real(2, 2, 3), 0.5, widths=((1, 0), (0, 2)))
add("embedding", ints(4, 2, 3), real(4, 3))
add("one_hot", ints(4, 2, 3), depth=4)
add("one_hot_like", ints(4, 3), real(3, 4))

add("matmul", real(3, 4), real(4, 2))
add("matmul", real(4), real(2, 4, 3))
add("matmul", real(2, 3, 4), real(4))
add("matmul", real(4), real(4))
add("matmul", real(2, 3, 4), real(4, 2))
add("matmul", real(2, 1, 4, 3), real(3, 2, 4), transpose_a=True, transpose_b=True)
add("matmul_like", real(2, 3, 4), real(2, 3, 2), real(4, 2), transpose_a=True)
add("dense", real(2, 3, 4), real(2, 4), real(2))
add("dense", real(2, 3, 2), real(4, 6), use_bias=False, flatten=True)
add("bilinear", real(3, 2), real(3, 4), real(2, 2, 4), real(1, 2), use_bias=True)

add("dropout", real(3, 4), 5, rate=0.4)
add("dropout", real(3, 4), 5, rate=0.4, training=False)
add("keep_mask", 5, real(3, 4), rate=0.4)
add("sf.uniform_like", 5, real(3, 4))
add("by_mode", real(3), real(3))
add("layer_norm", real(3, 4), real(4), real(4))
add("layer_norm", real(2, 3, 2), real(3), real(3), axis=1)
add("sf.layer_norm_gradient", real(3, 4), real(3, 4), real(4))
add("sf.group_norm", real(2, 4, 3), real(4), real(4), groups=2)
add("sf.assign", real(3), real(2), real(2))
_ATTENDED = real(2, 3, 2), real(2, 4, 2), real(2, 4, 3), real(3, 4), 5
add("sf.attention", *_ATTENDED, causal=True, rate=0.3)
add("sf.attention_gradient", *_ATTENDED, real(2, 3, 3), scale=0.4)
add("batch_norm", real(4, 3), real(3), real(3), real(3), positive(3), unbiased=True)
add("batch_norm", real(4, 3, 2), real(3), real(3), real(3), positive(3))
add("batch_norm", real(4, 3), real(3), real(3), real(3), positive(3), training=False)

_STEPS = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
add("conv2d", real(2, 2, 4, 3), real(3, 2, 2, 2), real(3))
add("conv2d", real(2, 4, 4, 3), real(2, 2, 3, 2), use_bias=False, **_STEPS)
add("convolve", real(1, 2, 4, 3), real(2, 1, 3, 2), **_STEPS)
add("convolve", real(1, 2, 2, 5), real(2, 1, 3, 2), real(1, 2, 4, 3), result="input", **_STEPS)
add("convolve", real(1, 2, 2, 5), real(1, 2, 4, 3), real(2, 1, 3, 2), result="weight", **_STEPS)
add("sf.to_tiles", real(2, 8, 5, 9), kind="input")
add("sf.from_tiles", real(36, 2, 8), real(2, 8, 3, 3), kind="filter")
_WINDOWS = {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 0), "ceil_mode": True}
add("max_pool avg_pool pool_argmax", real(2, 2, 4, 3), **_WINDOWS)
add("max_pool avg_pool", real(1, 2, 4, 5), kernel_size=(2, 2))
add("avg_pool", real(1, 2, 4, 3), count_include_pad=False, **_WINDOWS)
add("avg_unpool", real(1, 2, 3, 2), real(1, 2, 4, 3), **_WINDOWS)
add("pool_pick", real(1, 2, 3, 3), ints(9, 1, 2, 2, 2).astype(np.int32))
add("pool_unpick", real(1, 2, 2, 2), ints(9, 1, 2, 2, 2).astype(np.int32), real(1, 2, 3, 3))

add("sgd_update", real(3), real(3), 0.1, weight_decay=0.1)
add("sf.put_rows", real(4, 2), real(2, 2), [3, 1])
add("sf.sum_by_id", real(3, 2), [1, 3, 1])
add("sparse_adam_update", real(3), real(3), 0.1, real(3), positive(3), 0.8, 0.9, [2, 0, 2])
add("momentum_update", real(3), real(3), 0.1, real(3), nesterov=True)
add("adam_update", real(3), real(3), 0.1, real(3), positive(3), 0.8, 0.9, weight_decay=0.1)
add("adamax_update", real(3), real(3), 0.1, real(3), positive(3), 0.8)
add("adadelta_update", real(3), real(3), 0.1, positive(3), positive(3))
add("next_power", 0.5, beta=0.9)
add("auc", positive(6, 2) / 3, ints(2, 6, 1), ints(3, 1, 5), ints(3, 1, 5), num_thresholds=4)

add("accumulator_add", 7, *_rows(), *_rows(*TENSORS[1:]), handles=(SCALARS, TENSORS))
for _handle in (SCALARS, TENSORS):
    add("accumulator_create", 7, handle=_handle)
    add("accumulator_is_initialized accumulator_serialize", handle=_handle)
    add("accumulator_flush", 7, 8, handle=_handle)
    add("accumulator_deserialize", 9, 2, *_rows(*_handle[1:]), handle=_handle)
    add("make_summary", *_rows(*_handle[1:]))

add("mxnet.reshape", real(2, 3, 4), codes=(-3, -4, 2, -1))
add("mxnet.squeeze", real(2, 1, 3))
add("mxnet.pad_rank", real(3), real(3, 2))
add("mxnet.unfold_product", real(6, 2), real(2, 3, 4), real(4, 2))
add("mxnet.max mxnet.plane_argmax", real(2, 1, 3, 2))
add("mxnet.softmax_output mxnet.softmax_output_slope", real(3, 4), ints(4, 3))
add("mxnet.regression_output", real(3, 2), real(3, 2), kind="logistic")
add("mxnet.make_loss", real(3), normalization="batch")


def run(symbol, values, backend="numpy", is_train=True):
    """Return copies of the outputs, for the values that the symbol has a use for."""
    inputs = {name: values[name] for name in symbol.list_inputs()}
    bound = symbol.simple_bind("null", backend=backend, accumulators=make_accumulators(), **inputs)
    return [output.copy() for output in bound.forward(is_train)]


def weigh(symbol, values):
    """Return a scalar in which every float output's every element has a weight of its own."""
    rng, total = np.random.default_rng(1), sg.constant(0.0, dtype="float64")
    for output, value in zip(symbol, run(symbol, values), strict=True):
        if value.dtype.kind == "f":
            total = total + sg.sum(output * rng.uniform(0.5, 1.5, value.shape))
    return total


def list_floats(symbol, values):
    return [name for name in symbol.list_arguments() if values[name].dtype.kind == "f"]


def check_gradients(symbol, values, step=1e-6):
    """Compare `grad` with central differences, element by element, in float64."""
    loss = weigh(symbol, values)
    if not (names := list_floats(loss, values)):
        return
    gradients = run(sg.group(sg.grad(loss, names)), values)
    inputs = {name: values[name] for name in loss.list_inputs()}
    executor = loss.simple_bind("null", backend="numpy", **inputs)
    for name, gradient in zip(names, gradients, strict=True):
        expected = np.zeros(values[name].shape)
        for index in np.ndindex(expected.shape):
            for sign in (1, -1):
                perturbed = values[name].copy()
                perturbed[index] += sign * step
                expected[index] += sign * executor.forward(True, **inputs | {name: perturbed})[0]
        np.testing.assert_allclose(gradient, expected / (2 * step), 1e-6, 1e-7, err_msg=name)
