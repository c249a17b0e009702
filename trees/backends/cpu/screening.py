"""A quick upper bound on a feature's best gain, which spares most features the exact search.

Let `a` and `b` be the hessians on each side of a cut, each with `l2` added. Their sum `s` is the
same for all cuts. If the gradient is `g` on the left and `t` in all, the cut scores

    t**2 / s  +  s * (g - a * t / s)**2 / (a * b)

The bins are gone through as four runs side by side, in the lanes of a vector. Their running sums
are exact, and the rest is rounded to float32, for which the bound leaves a margin. It never decides
between two splits, so its bits may differ between CPUs.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ....core.cpu.intrinsics import Pointer, emit_prefetch, intrinsic
from ....core.cpu.jit import inline
from ...binning.bins import N_BINS

#: With a larger `l2`, in quantized units, a float32 could overflow.
LARGEST_L2 = 2.0**40
#: More than the relative error of the few operations on one cut.
_MARGIN = 2.0**-19

_RUNS, _LANES = 4, 8
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
#: An integer of under 51 bits that is added to this float's bits is added to its value.
_SHIFTER, _SHIFTER_BITS = 1.5 * 2.0**52, 0x4338 << 48


@inline
def bound_gain(
    first: Pointer,
    second: Pointer,
    is_packed: bool,
    n_bins: int,
    totals: tuple[int, int],
    l2: float,
    min_hessian: float,
) -> float:
    """Return a number that no gain of a numeric feature exceeds, if its steps have no bounds.

    `first` and `second` point to its bins in each channel. `totals` has the node's sums.
    """
    (gradient, hessian), best = totals, 0.0
    if hessian < 2.0 * min_hessian or n_bins < 2:
        return 0.0
    weight, least = hessian + 2.0 * l2, min_hessian + l2
    # Both sides are heavy enough if the product of their weights is large enough.
    settings = gradient / weight, l2, least * (weight - least) * (1.0 - _MARGIN)
    length = (n_bins + 7 >> 3) * 2  # The runs overlap, if they must.
    inner = length if n_bins >= 2 * length else 0
    starts = 0, inner, n_bins - length - inner, n_bins - length
    # Missing values are in bin 0, so they go right if the running sums leave that out.
    for skips in range(2 if first[0] | second[0] else 1):
        if is_packed:
            packed = _sum_before(first, starts, length, (gradient << 32) + hessian, skips)
            found = _scan((first,), (packed,), starts, length, hessian, settings)
        else:
            gradients = _sum_before(first, starts, length, gradient, skips)
            hessians = _sum_before(second, starts, length, hessian, skips)
            found = _scan((first, second), (gradients, hessians), starts, length, hessian, settings)
        best = max(best, found)
    # What is squared is a difference, so its error is in proportion to the node's gradient.
    root = np.sqrt(best * weight) * (1.0 + _MARGIN) + _MARGIN * abs(gradient) / np.sqrt(least)
    return float(root**2 + float(gradient) ** 2 * ((1.0 + 2.0**-44) / weight - 1 / (hessian + l2)))


@inline
def _sum_before(
    bins: Pointer, starts: tuple[int, int, int, int], length: int, total: int, skips: int
) -> tuple[int, int, int, int]:
    """Return the sum of the bins before each run, less that of bin 0 if `skips` is 1."""
    first, third, last, base = 0, 0, 0, -bins[0] * skips
    for b in range(length):
        first, third, last = (
            first + bins[b],
            third + bins[starts[2] + b],
            last + bins[starts[3] + b],
        )
    if not starts[1]:
        first = third = 0
    return base, base + first, base + total - last - third, base + total - last


def _pick(builder: Any, pair: list[Any], lanes: Any) -> Any:
    """Return these lanes of two vectors, whose lanes are numbered end to end."""
    lanes = list(lanes)
    return builder.shuffle_vector(*pair, ir.VectorType(_INT32, len(lanes))(lanes))


def _make_vector(builder: Any, values: list[Any]) -> Any:
    vector = ir.VectorType(values[0].type, len(values))(None)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, _INT32(lane))
    return vector


def _continue_sums(builder: Any, addresses: list[Any], carry: Any) -> list[Any]:
    """Return the running sums after each of the runs' next two bins. `carry` has those so far."""
    pair_type = ir.VectorType(_INT64, 2).as_pointer()
    pairs = [builder.load(builder.bitcast(address, pair_type), align=8) for address in addresses]
    halves = [_pick(builder, pairs[run::2], range(4)) for run in range(2)]
    sums = []
    for lanes in (0, 4, 2, 6), (1, 5, 3, 7):
        sums.append(builder.add(builder.load(carry), _pick(builder, halves, lanes)))
        builder.store(sums[-1], carry)
    return sums


def _to_floats(builder: Any, channels: list[list[Any]], total_hessian: Any) -> list[Any]:
    """Return the left gradients, and the left and right hessians. Two channels need float64."""
    if len(channels) == 1:
        halves = [builder.bitcast(sums, ir.VectorType(_INT32, _LANES)) for sums in channels[0]]
        lows = 0, 2, 8, 10, 4, 6, 12, 14  # Any order will do, and this one takes one instruction.
        sums = [_pick(builder, halves, (low + high for low in lows)) for high in (1, 0)]
        total_hessian = builder.trunc(total_hessian, _INT32)
    else:
        sums = [_pick(builder, halves, range(_LANES)) for halves in channels]
    sums.append(builder.sub(_make_vector(builder, [total_hessian] * _LANES), sums[1]))
    if len(channels) == 1:
        return [builder.sitofp(part, ir.VectorType(ir.FloatType(), _LANES)) for part in sums]
    shifter = ir.VectorType(ir.DoubleType(), _LANES)([_SHIFTER] * _LANES)
    shifted = [builder.add(part, part.type([_SHIFTER_BITS] * _LANES)) for part in sums]
    return [builder.fsub(builder.bitcast(bits, shifter.type), shifter) for bits in shifted]


def _score(builder: Any, sums: list[Any], mean: Any, l2: Any, least_product: Any) -> Any:
    """Return `(g - a * mean)**2 / (a * b)` for each cut, or 0 where a side is too light."""
    left, right = builder.fadd(sums[1], l2), builder.fadd(sums[2], l2)
    expected = builder.fmul(left, mean, flags=["contract"])
    excess, product = builder.fsub(sums[0], expected, flags=["contract"]), builder.fmul(left, right)
    scores = builder.fdiv(builder.fmul(excess, excess), product)
    return builder.select(builder.fcmp_ordered(">=", product, least_product), scores, l2.type(None))


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def _scan(
    _typing: Any, channels: Any, before: Any, starts: Any, _length: Any, _total: Any, settings: Any
) -> Any:
    """Return about the best `_score` of the cuts in four runs of bins, which have an even length.

    `channels` has a pointer to each channel's bins, and `before` its sums before each run.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        def unpack(value: Any) -> list[Any]:
            return list(cgutils.unpack_tuple(builder, value))

        scalar = ir.FloatType() if len(channels) == 1 else ir.DoubleType()
        scalars = [builder.fptrunc(value, scalar) for value in unpack(args[5])]
        vectors = [_make_vector(builder, [value] * _LANES) for value in scalars]
        best = cgutils.alloca_once_value(builder, ir.VectorType(scalar, _LANES)(None))
        runs = [[builder.gep(p, [start]) for start in unpack(args[2])] for p in unpack(args[0])]
        firsts = [_make_vector(builder, unpack(sums)) for sums in unpack(args[1])]
        carries = [cgutils.alloca_once_value(builder, sums) for sums in firsts]
        with cgutils.for_range_slice(builder, _INT64(0), args[3], _INT64(2)) as (b, _):
            sums = []
            for addresses, carry in zip(runs, carries, strict=True):
                sums.append(
                    _continue_sums(builder, [builder.gep(p, [b]) for p in addresses], carry)
                )
                ahead = builder.add(builder.mul(b, _INT64(_RUNS)), _INT64(N_BINS))
                emit_prefetch(builder, builder.gep(addresses[0], [ahead]))  # The next feature.
            scores = _score(builder, _to_floats(builder, sums, args[4]), *vectors)
            builder.store(_larger(builder, scores, builder.load(best)), best)
        scores = builder.load(best)
        for distance in 4, 2, 1:
            others = _pick(builder, [scores] * 2, (lane ^ distance for lane in range(_LANES)))
            scores = _larger(builder, scores, others)
        return builder.fpext(builder.extract_element(scores, _INT32(0)), ir.DoubleType())

    return types.float64(channels, before, starts, types.int64, types.int64, settings), emit
