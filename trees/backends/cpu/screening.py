"""A quick upper bound on a feature's best score, which spares most features the exact search.

The bound goes through 8 bins at a time. Their running sums are exact integers, and only the scores
are rounded, so `MARGIN` covers the error. It never decides between two splits, so its bits may
differ between CPUs.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ....core.cpu.intrinsics import call_by_name, intrinsic

#: An exact score is less than this many times its estimate.
MARGIN = 1.0 + 2.0**-16
#: With a larger `l2`, in quantized units, a float32 could overflow.
LARGEST_L2 = 2.0**40

_LANES = 8
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_SHORT_INTS, _INTS = ir.VectorType(_INT32, _LANES), ir.VectorType(_INT64, _LANES)
_FLOATS, _DOUBLES = ir.VectorType(ir.FloatType(), _LANES), ir.VectorType(ir.DoubleType(), _LANES)
#: Adding these lanes in turn leaves running sums. Lane 8 is a zero.
_PREFIX_STEPS = [8, 0, 8, 2, 8, 4, 8, 6], [8, 8, 1, 1, 8, 8, 5, 5], [8, 8, 8, 8, 3, 3, 3, 3]
#: An integer of under 51 bits that is added to this float's bits is added to its value.
_SHIFTER, _SHIFTER_BITS = 1.5 * 2.0**52, 0x4338 << 48


def _pick(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector.type(None), _SHORT_INTS(lanes))


def _broadcast(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, _LANES)(None)
    return _pick(builder, builder.insert_element(empty, value, _INT32(0)), [0] * _LANES)


def _continue_sums(builder: Any, bins: Any, carry: Any) -> Any:
    """Return the running sums of a vector of bins. `carry` points to the sum of those before."""
    for lanes in _PREFIX_STEPS:
        bins = builder.add(bins, _pick(builder, bins, lanes))
    sums = builder.add(bins, builder.load(carry))
    builder.store(_pick(builder, sums, [_LANES - 1] * _LANES), carry)
    return sums


def _to_floats(builder: Any, channels: list[Any]) -> list[Any]:
    """Return gradients and hessians: in float32 from a packed channel, or in float64 from two."""
    if len(channels) == 2:
        shifted = [builder.add(sums, _INTS([_SHIFTER_BITS] * _LANES)) for sums in channels]
        shifter = _DOUBLES([_SHIFTER] * _LANES)
        return [builder.fsub(builder.bitcast(bits, _DOUBLES), shifter) for bits in shifted]
    halves = builder.bitcast(channels[0], ir.VectorType(_INT32, 2 * _LANES))
    lows = [0, 2, 8, 10, 4, 6, 12, 14]  # Any order will do, and this one takes one instruction.
    parts = (_pick(builder, halves, [low + high for low in lows]) for high in (1, 0))
    return [builder.sitofp(part, _FLOATS) for part in parts]


def _score(builder: Any, left: list[Any], right: list[Any], l2: Any, min_hessian: Any) -> Any:
    """Return the scores of cuts with these sums on each side, or 0 where a side is too light."""
    add, multiply = builder.fadd, builder.fmul
    left_weight, right_weight = add(left[1], l2), add(right[1], l2)
    left_term = multiply(multiply(left[0], left[0]), right_weight, flags=["contract"])
    right_term = multiply(multiply(right[0], right[0]), left_weight)
    total = add(left_term, right_term, flags=["contract"])
    scores = builder.fdiv(total, multiply(left_weight, right_weight))
    lighter = builder.select(builder.fcmp_ordered("<", left[1], right[1]), left[1], right[1])
    return builder.select(builder.fcmp_ordered(">=", lighter, min_hessian), scores, l2.type(None))


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def estimate_score(_typing: Any, channels: Any, _n: Any, totals: Any, _l2: Any, _least: Any) -> Any:
    """`estimate_score(channels, n_bins, totals, l2, min_hessian)`: about the best cut's score.

    `channels` is a tuple of pointers to bins: one if they are packed, or else two. `totals` has the
    node's sum in each. What these bins lack of that is on the right of every cut.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        starts, n_bins = cgutils.unpack_tuple(builder, args[0]), args[1]
        wholes = [_broadcast(builder, total) for total in cgutils.unpack_tuple(builder, args[2])]
        floats = _FLOATS if len(starts) == 1 else _DOUBLES
        settings = [_broadcast(builder, builder.fptrunc(x, floats.element)) for x in args[3:]]
        best = cgutils.alloca_once_value(builder, floats(None))
        carries = [cgutils.alloca_once_value(builder, _INTS(None)) for _ in starts]

        def point_at(first: Any) -> list[Any]:
            return [builder.bitcast(builder.gep(p, [first]), _INTS.as_pointer()) for p in starts]

        def take(vectors: list[Any]) -> None:
            sums = [_continue_sums(builder, *pair) for pair in zip(vectors, carries, strict=True)]
            rests = [builder.sub(*pair) for pair in zip(wholes, sums, strict=True)]
            sides = _to_floats(builder, sums), _to_floats(builder, rests)
            scores = _score(builder, *sides, *settings)
            builder.store(_larger(builder, scores, builder.load(best)), best)

        n_whole = builder.and_(n_bins, _INT64(-_LANES))
        with cgutils.for_range_slice(builder, _INT64(0), n_whole, _INT64(_LANES)) as (first, _):
            take([builder.load(address, align=8) for address in point_at(first)])
        n_left = _broadcast(builder, builder.sub(n_bins, n_whole))
        is_inside = builder.icmp_signed("<", _INTS(list(range(_LANES))), n_left)
        load = "llvm.masked.load.v8i64.p0", _INTS
        rest = [_INT32(8), is_inside, _INTS(None)]
        take([call_by_name(builder, *load, [address, *rest]) for address in point_at(n_whole)])
        scores = builder.load(best)
        for distance in 4, 2, 1:
            others = _pick(builder, scores, [lane ^ distance for lane in range(_LANES)])
            scores = _larger(builder, scores, others)
        return builder.fpext(builder.extract_element(scores, _INT32(0)), ir.DoubleType())

    return types.float64(channels, types.int64, totals, types.float64, types.float64), emit
