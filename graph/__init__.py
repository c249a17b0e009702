"""Dataflow graphs on NumPy arrays: symbols, shape inference, autodiff and a compiled executor.

Imports point down this list: `eager.py` and `interop/`; `build.py` and `ops/`; `symbol.py`;
`executor.py`; `partition/`; `runtime/`; `passes/`; `ir/` and `native/`. So all below `symbol.py`
works on plain nodes, and knows the built-in ops by their registered names only.
"""

from ..core.errors import GraphError, ShapeError
from ..core.public import publish_names
from .build import attr_scope, constant, control_dependencies, create, grad, group, variable
from .eager import run_model, update_weights
from .executor import Executor
from .interop.mxnet import load_params
from .ir.node import Operation, Output
from .ir.op import list_ops, register_op
from .ops.accumulators import (
    AccumulatorHandle,
    accumulator_add,
    accumulator_create,
    accumulator_deserialize,
    accumulator_flush,
    accumulator_is_initialized,
    accumulator_serialize,
    make_summary,
)
from .ops.arithmetic import add, clip, divide, maximum, minimum, mod, multiply, power, subtract
from .ops.attention import attention
from .ops.auc import auc
from .ops.bags import embedding_bag
from .ops.base import Op
from .ops.broadcasting import broadcast_tensors, broadcast_to, sum_like
from .ops.convolution import conv2d
from .ops.dropout import dropout
from .ops.elementwise import ElementwiseOp
from .ops.indexing import embedding, gather, one_hot
from .ops.joining import concat, slice, split, stack
from .ops.linear import bilinear, dense, matmul
from .ops.logic import cast, where
from .ops.normalization import batch_norm, group_norm, layer_norm
from .ops.optimizers import adadelta_update, adam_update, adamax_update, sgd_update
from .ops.pooling import avg_pool, max_pool
from .ops.reduction import logsumexp, max, mean, sum
from .ops.sequences import arange, arange_like, argmax, cumsum, pad, take_along_axis
from .ops.shaping import expand_dims, flatten, identity, reshape, squeeze, stop_gradient, transpose
from .ops.softmax import log_softmax, sigmoid_cross_entropy, softmax, softmax_cross_entropy
from .ops.unary import (
    abs,
    cos,
    exp,
    gelu,
    log,
    log1p,
    negative,
    relu,
    rsqrt,
    sigmoid,
    silu,
    sin,
    softplus,
    sqrt,
    tanh,
)
from .symbol import Symbol, apply, from_json, load

__all__ = [
    "AccumulatorHandle", "ElementwiseOp", "Executor", "GraphError", "Op", "Operation", "Output",
    "ShapeError", "Symbol", "abs", "accumulator_add", "accumulator_create",
    "accumulator_deserialize", "accumulator_flush", "accumulator_is_initialized",
    "accumulator_serialize", "adadelta_update", "adam_update", "adamax_update", "add", "apply",
    "arange", "arange_like", "argmax", "attention", "attr_scope", "auc", "avg_pool", "batch_norm",
    "bilinear", "broadcast_tensors", "broadcast_to", "cast", "clip", "concat", "constant",
    "control_dependencies", "conv2d", "cos", "create", "cumsum", "dense", "divide", "dropout",
    "embedding", "embedding_bag", "exp", "expand_dims", "flatten", "from_json", "gather", "gelu",
    "grad", "group", "group_norm", "identity", "layer_norm", "list_ops", "load", "load_params",
    "log", "log1p", "log_softmax", "logsumexp", "make_summary", "matmul", "max", "max_pool",
    "maximum", "mean", "minimum", "mod", "multiply", "negative", "one_hot", "pad", "power",
    "register_op", "relu", "reshape", "rsqrt", "run_model", "sgd_update", "sigmoid",
    "sigmoid_cross_entropy", "silu", "sin", "slice", "softmax", "softmax_cross_entropy", "softplus",
    "split", "sqrt", "squeeze", "stack", "stop_gradient", "subtract", "sum", "sum_like",
    "take_along_axis", "tanh", "transpose", "update_weights", "variable", "where",
]  # fmt: skip

publish_names(globals())
