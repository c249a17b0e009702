"""Functions of one number for generated loops. They work in float64, and their loops vectorise."""

import math

from ...core import portable
from ...core.jit import inline
from .intrinsics import select

exp, sigmoid, softplus = portable.exp, portable.sigmoid, portable.softplus


@inline
def log(x: float) -> float:
    special = select(x == 0.0, -math.inf, select(x < 0.0, math.nan, x))
    result: float = select((x > 0.0) & (x < math.inf), portable.log(x), special)
    return result


@inline
def log1p(x: float) -> float:
    """The ratio undoes the rounding of `1 + x`."""
    rounded = 1.0 + x
    scaled = log(rounded) * (x / (rounded - 1.0))
    result: float = select((rounded == 1.0) | (x == math.inf), x, scaled)
    return result


@inline
def tanh(x: float) -> float:
    tail, square = portable.exp(-2.0 * abs(x)), x * x
    far = math.copysign((1.0 - tail) / (1.0 + tail), x)
    # Near 0 that subtraction cancels, and a few terms of the series are exact enough.
    series = 1 / 3 - square * (2 / 15 - square * (17 / 315 - square * (62 / 2835)))
    result: float = select(square < 2.0**-10, x - x * square * series, far)
    return result


@inline
def normal_cdf(x: float) -> float:
    return 0.5 * math.erfc(x * -0.7071067811865476)
