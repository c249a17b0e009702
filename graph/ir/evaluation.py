"""Running one node's NumPy kernel, with the checks that had to wait for real arrays."""

from collections.abc import Sequence

import numpy as np

from ...accumulators import AccumulatorRegistry
from ...core.cpu.jit import Array
from ...core.errors import GraphError, ShapeError, StampflowError
from .inference import annotate_error, infer_node
from .literals import convert
from .node import Operation
from .op import BaseOp, as_tuple
from .shapes import merge_shapes
from .types import DTYPES, FLOATS, TensorType


def evaluate(
    node: Operation,
    arrays: Sequence[Array],
    registry: AccumulatorRegistry | None = None,
    *,
    converted: bool = False,
) -> list[Array]:
    """Return the outputs and the new states of a node whose inputs carry types.

    The results are read-only, and share no memory with the inputs.
    """
    input_types, types = tuple([source.type for source in node.inputs]), node.types
    if types is None or not all(t.is_static for t in input_types):
        pairs = zip(input_types, arrays, strict=True)
        input_types = tuple(t._replace(shape=array.shape) for t, array in pairs)
        types = infer_node(node, input_types, types)[1]
    try:
        with np.errstate(all="ignore"):  # As in compiled code, NaN and infinity are just values.
            operands = arrays if converted else convert_operands(node.op, input_types, arrays)
            return run_kernel(node.op, operands, types, registry)
    except StampflowError as error:
        raise annotate_error(node, input_types, error) from None
    except Exception as error:
        raise annotate_error(node, input_types, error) from error


def convert_operands(
    op: BaseOp, types: Sequence[TensorType], arrays: Sequence[Array]
) -> list[Array]:
    """Return the inputs in the dtypes that the op's kernel takes."""
    operands = list(arrays)
    for i, dtype in enumerate(op.operand_dtypes(*types)[: op.count_read(len(types))]):
        if types[i].dtype != dtype:
            array = arrays[i]
            operands[i] = convert_number(array, dtype) if types[i].weak else array.astype(dtype)
    return operands


def convert_number(number: Array, dtype: str) -> Array:
    """Return a Python number in `dtype`. A float may be rounded; an integer must fit exactly."""
    return convert(number.astype(np.float64) if dtype in FLOATS else number, dtype)


def run_kernel(
    op: BaseOp,
    arrays: Sequence[Array],
    types: Sequence[TensorType],
    registry: AccumulatorRegistry | None,
) -> list[Array]:
    """Call an op's kernel, and check its results against the expected `types`."""
    results = as_tuple(op.kernel(registry, *arrays) if op.uses_accumulators else op.kernel(*arrays))
    if len(results) != len(types):
        raise GraphError(f"its kernel gave {len(results)} result(s), not {len(types)}")
    return list(map(_check_result, results, types))


def _check_result(result: object, value_type: TensorType) -> Array:
    array, dtype = np.asarray(result), DTYPES[value_type.dtype]
    if array.dtype != dtype and not np.can_cast(array.dtype, dtype, "same_kind"):
        raise GraphError(
            f"its kernel gave {array.dtype} values, where {value_type.dtype} is needed"
        )
    if array.shape != value_type.shape:
        try:
            merge_shapes(array.shape, value_type.shape)
        except ShapeError:
            raise ShapeError(
                f"it gave the shape {array.shape}, where {value_type} is needed"
            ) from None
    # Kernels are given views, so an array that owns its data is none of their inputs.
    return read_only(array.astype(dtype, copy=array.base is not None))


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
