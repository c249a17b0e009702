"""Translations of a network's layers, and of `Custom` nodes, for which users' ops stand in."""

import contextlib
from typing import Any

from ....core.errors import GraphError
from ...build import create
from ...ir.op import BaseOp, check_param, find_op, list_ops, list_params, make_op
from ...ops.arithmetic import clip
from ...ops.broadcasting import broadcast_like
from ...ops.convolution import Conv2d
from ...ops.dropout import dropout
from ...ops.indexing import Embedding
from ...ops.linear import Dense
from ...ops.logic import cast
from ...ops.normalization import BatchNorm, LayerNorm
from ...ops.pooling import AvgPool, MaxPool, PoolPick
from ...ops.reduction import mean
from ...ops.shaping import reshape, stop_gradient, transpose
from ...ops.softmax import log_softmax, softmax
from ...symbol import Symbol, apply
from .shape_ops import PlaneArgmax
from .translations import Call, parse_bounds, parse_flag, parse_integer, parse_number, translates

_PACKAGE = __name__.partition(".")[0] + "."


def _read_affine_inputs(call: Call) -> list[Symbol]:
    return call.inputs("data", "weight", *(() if call.flag("no_bias") else ("bias",)))


@translates("FullyConnected")
def _fully_connected(call: Call) -> Symbol:
    inputs = _read_affine_inputs(call)
    op = Dense(call.integer("num_hidden"), len(inputs) == 3, call.flag("flatten", True))
    return apply(op, *inputs)


@translates("Embedding")
def _embedding(call: Call) -> Symbol:
    """An id out of range takes the nearest row."""
    (ids, weight), vocabulary = call.inputs("data", "weight"), call.integer("input_dim")
    call.ignore("sparse_grad", "dtype")  # The weight's own dtype prevails.
    op = Embedding(vocabulary, call.integer("output_dim"))
    return apply(op, clip(cast(ids, "int64"), 0, vocabulary - 1), weight)


@translates("Dropout")
def _dropout(call: Call) -> Symbol:
    call.ignore("cudnn_off")
    if call.integers("axes"):
        call.refuse("axes")
    is_always = call.choice("mode", "training", "always") == "always"
    return dropout(call.input(), call.number("p", 0.5), training=is_always or None)


@translates("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm")
def _batch_norm(call: Call) -> Symbol:
    x, gamma, *rest = call.inputs("data", "gamma", "beta", states=("moving_mean", "moving_var"))
    call.ignore("cudnn_off")
    call.require_false("output_mean_var")
    call.require_unset("min_calib_range", "max_calib_range")
    if call.flag("fix_gamma", True):
        # Anything to the power 0 is 1. So gamma stays an argument, whose shape is inferred.
        gamma = create("power", stop_gradient(gamma), broadcast_like(0, gamma), broadcast=False)
    op = BatchNorm(
        axis=call.integer("axis", 1),
        epsilon=call.number("eps", 1e-3),
        momentum=call.number("momentum", 0.9),
        training=False if call.flag("use_global_stats") else None,
    )
    return apply(op, x, gamma, *rest)


@translates("LayerNorm")
def _layer_norm(call: Call) -> Symbol:
    call.require_false("output_mean_var")
    op = LayerNorm(axis=call.integer("axis", -1), epsilon=call.number("eps", 1e-5))
    return apply(op, *call.inputs("data", "gamma", "beta"))


@translates("Convolution", "Convolution_v1")
def _convolution(call: Call) -> Symbol:
    inputs = _read_affine_inputs(call)
    call.ignore("workspace", "cudnn_tune", "cudnn_off")
    call.choice("layout", "NCHW")
    op = Conv2d(
        kernel_size=call.pair("kernel"),
        stride=call.pair("stride", 1),
        padding=call.pair("pad", 0),
        dilation=call.pair("dilate", 1),
        groups=call.integer("num_group", 1),
        filters=call.integer("num_filter"),
        use_bias=len(inputs) == 3,
    )
    return apply(op, *inputs)


@translates("Pooling")
def _pooling(call: Call) -> Symbol:
    x, is_max = call.input(), call.choice("pool_type", "max", "avg") == "max"
    counts_padding = call.flag("count_include_pad", True)
    call.ignore("cudnn_off", "p_value")
    call.choice("layout", "NCHW")
    if call.flag("global_pool"):
        call.pair("kernel", 1)
        call.ignore("stride", "pad", "pooling_convention")
        if is_max:
            return apply(PoolPick(), x, apply(PlaneArgmax(), x))
        return mean(reshape(x, (None,) * 4), (2, 3), keepdims=True)  # Any other rank raises.
    kernel, stride, pad = call.pair("kernel"), call.pair("stride", 1), call.pair("pad", 0)
    is_full = call.choice("pooling_convention", "valid", "full") == "full"
    if is_full and any(stride[axis] + pad[axis] > kernel[axis] for axis in range(2)):
        call.refuse(
            "pooling_convention",
            "stride + pad exceeds the kernel, so MXNet may add a window with no pixel in it",
        )
    if is_max:
        return apply(MaxPool(kernel, stride, pad, ceil_mode=is_full), x)
    return apply(AvgPool(kernel, stride, pad, is_full, count_include_pad=counts_padding), x)


def _read_logits(call: Call) -> tuple[Symbol, int]:
    call.require_false("use_length")
    x = cast(call.input(), call.dtype()) if call.has("dtype") else call.input()
    temperature = call.number("temperature", 1.0)
    return x if temperature == 1 else x / temperature, call.integer("axis", -1)


@translates("SoftmaxActivation")
def _softmax_activation(call: Call) -> Symbol:
    x = call.input()
    if call.choice("mode", "instance", "channel") == "channel":
        return softmax(x, 1)
    # The transpose admits only a matrix. Of higher ranks, MXNet's manual and kernel disagree.
    return softmax(transpose(x, (0, 1)))


translates("softmax")(lambda call: softmax(*_read_logits(call)))
translates("log_softmax")(lambda call: log_softmax(*_read_logits(call)))


@translates("Custom")
def _custom(call: Call) -> Symbol:
    op_class = _find_custom(call.read("op_type", str))
    hints = list_params(op_class)
    params = {k: _parse_as(k, call.texts[k], hint) for k, hint in hints.items() if k in call.texts}
    call.ignore(*params)
    op = make_op(op_class.name, params)
    return apply(op, *call.inputs(*op.input_names(len(call.all_inputs()))))


def _find_custom(op_type: str) -> type[BaseOp]:
    """A built-in op never stands in: one of the same name need not do the same."""
    names, prefixed = list_ops(), f"custom.{op_type}"
    if prefixed in names:
        return find_op(prefixed)
    if op_type in names and not find_op(op_type).__module__.startswith(_PACKAGE):
        return find_op(op_type)
    raise GraphError(
        f"the custom op {op_type!r:.80} is not registered; define it as an Op with "
        f"@register_op({prefixed if op_type in names else op_type!r:.80}) before loading"
    )


def _parse_as(key: str, text: str, hint: Any) -> Any:
    """Return the first reading of the text that fits the parameter's annotation."""
    if text == "None":
        with contextlib.suppress(GraphError):
            return check_param(key, None, hint)
    for parse in (parse_integer, parse_number, parse_flag, parse_bounds):
        with contextlib.suppress(ValueError):
            return check_param(key, parse(text), hint)
    return text
