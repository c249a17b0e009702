"""`exp` and `log` that give the same bits on every CPU, and the link functions built on them.

A system's math library picks its code by CPU, and the choices differ in the last bit. These use
IEEE addition, multiplication and division in a fixed order. They are within 4 ulp of the truth.
"""

import math

import numpy as np

from .intrinsics import Pointer, bits_to_float, float_to_bits, pointer, stack_array
from .jit import Floats, Floats2, Out, inline, kernel

# ln 2 in two parts. The first has 32 significant bits, so its product with an exponent is exact.
_LN2_HIGH = 6.93147180369123816490e-01
_LN2_LOW = 1.90821492927058770002e-10
_LOG2_E = 1.4426950408889634
_ROUNDER = 1.5 * 2.0**52
_TAYLOR = tuple(1.0 / math.factorial(n) for n in range(14))
#: The columns that `softmax` takes at a time.
SOFTMAX_ROWS = 512


@inline
def round_to_int(x: float) -> int:
    """Round to the nearest int64, for |x| < 2**51. Unlike a conversion, this vectorises."""
    rounded: int = float_to_bits(x + _ROUNDER) - float_to_bits(_ROUNDER)
    return rounded


@inline
def _power_of_two(exponent: int) -> float:
    power: float = bits_to_float((exponent + 1023) << 52)
    return power


@inline
def exp(x: float) -> float:
    """The exponential of `x`."""
    x = -746.0 if x < -746.0 else x
    x = 710.0 if x > 710.0 else x
    k = (x * _LOG2_E + _ROUNDER) - _ROUNDER
    r = (x - k * _LN2_HIGH) - k * _LN2_LOW
    # The Taylor series in pairs of terms, so that its multiplications overlap.
    c = _TAYLOR
    r2 = r * r
    r4 = r2 * r2
    low = (c[2] + c[3] * r) + (c[4] + c[5] * r) * r2
    middle = (c[6] + c[7] * r) + (c[8] + c[9] * r) * r2
    high = (c[10] + c[11] * r) + (c[12] + c[13] * r) * r2
    series = 1.0 + (r + r2 * (low + r4 * (middle + r4 * high)))
    # Two factors, since 2**k alone can lie outside the range of normal floats.
    half = round_to_int(k * 0.5)
    return series * _power_of_two(half) * _power_of_two(round_to_int(k) - half)


@inline
def log(x: float) -> float:
    """The natural logarithm of a positive, finite `x`."""
    subnormal = x < 2.0**-1022
    bits = float_to_bits(x * 2.0**54 if subnormal else x)
    # x = m * 2**exponent, with m between sqrt(1/2) and sqrt(2).
    exponent = (bits - float_to_bits(0.7071067811865476)) >> 52
    m = bits_to_float(bits - (exponent << 52))
    k = float(np.int32(exponent)) - (54.0 if subnormal else 0.0)
    s = (m - 1.0) / (m + 1.0)
    z = s * s
    z2 = z * z
    odd = 1 / 3 + z2 * (1 / 7 + z2 * (1 / 11 + z2 * (1 / 15 + z2 * (1 / 19))))
    even = 1 / 5 + z2 * (1 / 9 + z2 * (1 / 13 + z2 * (1 / 17 + z2 * (1 / 21))))
    result: float = k * _LN2_HIGH + (2.0 * s + (2.0 * s * z * (odd + z * even) + k * _LN2_LOW))
    return result


@inline
def softplus(x: float) -> float:
    """`log(1 + exp(x))`, accurate in both tails."""
    tail = exp(-abs(x))
    rounded = 1.0 + tail
    log1p = tail if rounded == 1.0 else log(rounded) * (tail / (rounded - 1.0))
    return log1p + (x if x > 0.0 else 0.0)


@inline
def sigmoid(x: float) -> float:
    """`1 / (1 + exp(-x))`, without overflow."""
    tail = exp(-abs(x))
    return (1.0 if x >= 0.0 else tail) / (1.0 + tail)


@inline
def find_tops(scores: Floats2, start: int, count: int, tops: Pointer) -> None:
    """Write the largest of each of `count` columns of `scores`, from `start` on."""
    for k in range(len(scores)):
        row = pointer(scores[k], start)
        for i in range(count):
            tops[i] = max(tops[i], row[i]) if k else row[i]


@inline
def softmax(scores: Floats2, start: int, stop: int, out: Floats2) -> None:
    """Write the softmax of columns `start` to `stop` of `scores`, whose rows are classes."""
    tops, totals = stack_array(SOFTMAX_ROWS, np.float64), stack_array(SOFTMAX_ROWS, np.float64)
    for first in range(start, stop, SOFTMAX_ROWS):
        count = min(SOFTMAX_ROWS, stop - first)
        find_tops(scores, first, count, tops)
        for i in range(count):
            totals[i] = 0.0
        for k in range(len(scores)):
            row, powers = pointer(scores[k], first), pointer(out[k], first)
            for i in range(count):
                powers[i] = exp(row[i] - tops[i])
                totals[i] += powers[i]
        for k in range(len(scores)):
            powers = pointer(out[k], first)
            for i in range(count):
                powers[i] /= totals[i]


def to_probabilities(scores: Floats2) -> Floats2:
    """Turn scores of shape (1 or classes, rows) into probabilities of shape (classes, rows)."""
    out = np.empty((max(len(scores), 2), scores.shape[1]))
    _fill_probabilities(scores, out)
    return out


@kernel
def _fill_probabilities(scores: Floats2, out: Out[Floats2]) -> None:
    n_rows = scores.shape[1]
    if len(scores) > 1:
        softmax(scores, 0, n_rows, out)
        return
    for i in range(n_rows):
        out[0, i] = sigmoid(-scores[0, i])
        out[1, i] = sigmoid(scores[0, i])


def logs(values: Floats) -> Floats:
    """Return the `log` of each value."""
    out = np.empty(len(values))
    _fill_logs(values, out)
    return out


@kernel
def _fill_logs(values: Floats, out: Out[Floats]) -> None:
    for i in range(len(values)):
        out[i] = log(values[i])


def exps(values: Floats) -> Floats:
    """Return the `exp` of each value."""
    out = np.empty(len(values))
    _fill_exps(values, out)
    return out


@kernel
def _fill_exps(values: Floats, out: Out[Floats]) -> None:
    for i in range(len(values)):
        out[i] = exp(values[i])
