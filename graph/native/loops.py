"""Generating one loop for a chain of elementwise ops.

The source is made of the templates of registered op classes, names of dtypes from a fixed table,
and numbers. No name, attribute, parameter or constant of a graph goes into it. Sizes and strides
are arguments, so one compiled loop serves every batch size.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...core.cpu.intrinsics import select
from ...core.cpu.jit import Array, compile_source
from ..ir.types import FLOATS, name_dtype
from .scalars import FUNCTIONS
from .tasks import BASE_NAMESPACE, SCALAR_CLASSES, ParallelFor, plan_copy, point_to
from .vectors import xor_bits

_NAMESPACE = {**BASE_NAMESPACE, **FUNCTIONS, "math": math, "np": np, "select": select}
_NAMESPACE["xor_bits"] = xor_bits
#: A smaller copy is not worth compiling a loop for.
_LEAST_MOVED = 1 << 15


class Formula(NamedTuple):
    """One value of a loop. Values are numbered: first the inputs, then the formulas."""

    template: str
    operands: tuple[int, ...]
    dtype: str


def plan_loop(
    formulas: Sequence[Formula],
    results: Sequence[int],
    outputs: Sequence[Array],
    inputs: Sequence[Array],
) -> ParallelFor:
    """Return a loop that writes the values numbered `results` to `outputs`, which have one shape.

    An output may be one of the inputs.
    """
    arrays, addresses = list(inputs), [array.ctypes.data for array in inputs]
    targets = []
    for output in outputs:  # One pointer for both, or the compiler's overlap test would fail.
        address = output.ctypes.data
        targets.append(addresses.index(address) if address in addresses else len(arrays))
        if targets[-1] == len(arrays):
            arrays.append(output)
    sizes, strides = _collapse(outputs[0].shape, arrays)
    is_stepped = [array_strides[-1] != 0 or i in targets for i, array_strides in enumerate(strides)]
    body = _write_body(formulas, results, targets, len(inputs))
    dtypes = [name_dtype(array.dtype) for array in arrays]
    lines = _write_loops(dtypes, is_stepped, n_inputs=len(inputs), rank=len(sizes), body=body)
    address = compile_source("\n".join(lines) + "\n", _NAMESPACE)

    args = list(sizes)
    for array, array_strides in zip(arrays, strides, strict=True):
        args += [array.ctypes.data, *array_strides[:-1]]
    n_slow_calls = sum(f"{name}(" in formula.template for formula in formulas for name in FUNCTIONS)
    work = outputs[0].size * (len(arrays) + len(formulas) // 4 + 8 * n_slow_calls) // 2
    count, align = (sizes[0], 16) if len(sizes) == 1 else (math.prod(sizes[:-1]), 1)
    return ParallelFor(address, count, args, work, arrays, align=align)


def plan_move(target: Array, source: Array) -> ParallelFor | Callable[[], None]:
    """Return a copy between two views: a loop if it moves runs, and otherwise NumPy's."""
    dtype = name_dtype(target.dtype)
    if target.size >= _LEAST_MOVED and dtype in SCALAR_CLASSES:
        sizes, (written, read) = _collapse(target.shape, [target, source])
        if sizes[-1] >= 8 and written[-1] == 1 and read[-1] in (0, 1):
            return plan_loop([Formula("{0}", (0,), dtype)], [1], [target], [source])
    return plan_copy(target, source)


def _collapse(shape: Sequence[int], arrays: Sequence[Array]) -> tuple[list[int], list[list[int]]]:
    """Merge the axes that all arrays step through alike. Return sizes, and strides in elements."""
    full = [np.array(np.broadcast_to(a, shape).strides, int) // a.itemsize for a in arrays]
    sizes: list[int] = []
    steps: list[Array] = []
    for size, step in zip(shape, np.transpose(full), strict=True):
        if size == 1:
            continue
        if sizes and np.array_equal(steps[-1], step * size):
            sizes[-1], steps[-1] = sizes[-1] * size, step
        else:
            sizes.append(size)
            steps.append(step)
    return (sizes, np.transpose(steps).tolist()) if sizes else ([1], [[1]] * len(arrays))


def _write_body(
    formulas: Sequence[Formula], results: Sequence[int], targets: Sequence[int], n_inputs: int
) -> Iterator[str]:
    """Yield the lines that compute and store one element."""
    for number, (template, operands, dtype) in enumerate(formulas, n_inputs):
        assert dtype in SCALAR_CLASSES
        expression = template.format(*(f"v{operand:d}" for operand in operands), T=dtype)
        yield f"v{number} = {dtype}({expression})"
    for result, target in zip(results, targets, strict=True):
        value = f"v{result:d}"
        if target < n_inputs <= result and _selects_floats(formulas[result - n_inputs]):
            # In place, as ReLU's gradient is, this would become a masked store, which is four times
            # slower on AMD's CPUs. The compiler cannot tell that the mask here is 0.
            value = f"xor_bits({value}, args[0] >> 63)"
        yield f"p{target:d}[i] = {value}"


def _selects_floats(formula: Formula) -> bool:
    return formula.template.startswith("select(") and formula.dtype in FLOATS


def _write_loops(
    dtypes: Sequence[str], is_stepped: Sequence[bool], n_inputs: int, rank: int, body: Iterator[str]
) -> Iterator[str]:
    """Yield the lines of the function.

    Its `args` are the range, the sizes, and for each array its address and outer strides.
    """
    yield "def run(args, scratch):"
    outer, stepped = range(rank - 1), [k for k in range(n_inputs) if is_stepped[k]]
    for axis in range(rank):
        yield f"    n{axis} = args[{2 + axis}]"
    for k, dtype in enumerate(dtypes):
        first = 2 + rank * (k + 1)
        yield f"    {'base' if outer else 'p'}{k} = {point_to(f'args[{first}]', dtype)}"
        for axis in outer:
            yield f"    s{k}_{axis} = args[{first + 1 + axis}]"
    indent = "    "
    if outer:
        yield "    for row in range(args[0], args[1]):"
        indent = "        "
        yield f"{indent}i0 = row"
        for axis in reversed(outer[1:]):
            yield f"{indent}i0, i{axis} = divmod(i0, n{axis})"
        for k in range(len(dtypes)):
            offset = " + ".join(f"i{axis} * s{k}_{axis}" for axis in outer)
            yield f"{indent}p{k} = pointer(base{k}, {offset})"
    yield from (f"{indent}v{k} = {dtypes[k]}(p{k}[0])" for k in range(n_inputs) if k not in stepped)
    yield f"{indent}for i in range({f'n{rank - 1}' if outer else 'args[0], args[1]'}):"
    yield from (f"{indent}    v{k} = {dtypes[k]}(p{k}[i])" for k in stepped)
    yield from (f"{indent}    {line}" for line in body)
    yield "    return 0"
