"""Functions of one number for generated loops, which vectorise.

They work in float64, but for those whose names end in 32.
"""

import math
from typing import Any

import numpy as np

from ...core.cpu.intrinsics import select
from ...core.cpu.jit import inline
from ...core.cpu.portable import exp, sigmoid, softplus
from ...core.cpu.portable import log as log_of_positive
from .vectors import multiply_add, power_of_low_bits


@inline
def log(x: float) -> float:
    """The natural logarithm, with IEEE's results for 0, negative numbers, infinity and NaN."""
    special = select(x == 0.0, -math.inf, select(x < 0.0, math.nan, x))
    result: float = select((x > 0.0) & (x < math.inf), log_of_positive(x), special)
    return result


@inline
def log1p(x: float) -> float:
    """`log(1 + x)`. The ratio undoes the rounding of `1 + x`."""
    rounded = 1.0 + x
    scaled = log(rounded) * (x / (rounded - 1.0))
    result: float = select((rounded == 1.0) | (x == math.inf), x, scaled)
    return result


@inline
def tanh(x: float) -> float:
    """The hyperbolic tangent."""
    tail, square = exp(-2.0 * abs(x)), x * x
    far = math.copysign((1.0 - tail) / (1.0 + tail), x)
    # Near 0 that subtraction cancels, and a few terms of the series are exact enough.
    series = 1 / 3 - square * (2 / 15 - square * (17 / 315 - square * (62 / 2835)))
    result: float = select(square < 2.0**-10, x - x * square * series, far)
    return result


#: `erfc(z) * exp(z * z) * (z + 3)` as a polynomial in `(z - 3) / (z + 3)`, highest power first: its
#: interpolant at 21 Chebyshev points.
_ERFC = (
    -4.962166221627641e-09, 1.867581142545636e-08, 5.685862945238804e-08,
    -1.71077538320308e-07, -4.2602120102344086e-07, 9.268174568903869e-07,
    2.7841339079583217e-06, -4.697055878849702e-06, -1.748282367677243e-05,
    3.0374038150146414e-05, 0.00010756652238166652, -0.00027677080413342946,
    -0.0005483109554187843, 0.003034060759462458, -0.0012124164454608802,
    -0.026827234503671037, 0.1195277612740674, -0.31046726190596163,
    0.5902283571044714, -0.8833944531698137, 1.0740069070883385,
)  # fmt: skip


@inline
def normal_cdf(x: float) -> float:
    """The standard normal distribution function."""
    z = select(abs(x) > 40.0, 40.0, abs(x)) * 0.7071067811865476
    inverse = 1.0 / (z + 3.0)
    t, series = (z - 3.0) * inverse, 0.0
    for coefficient in _ERFC:
        series = series * t + coefficient
    tail = 0.5 * series * inverse * exp(-0.5 * x * x)
    result: float = select(x < 0.0, tail, 1.0 - tail)
    return result


#: Pi in two parts. The first has 30 significant bits, so its product with a count is exact.
_PI_HIGH, _PI_LOW = 3.141592651605606, 1.984187159361081e-09
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(12)))


@inline
def _shifted_sine(x: float, shift: float) -> float:
    """`sin(x + shift * pi)`."""
    turns = np.rint(x * (1 / math.pi) + shift)
    r = (x - (turns - shift) * _PI_HIGH) - (turns - shift) * _PI_LOW
    r, series = select(abs(r) > 2.0, 0.0, r), 0.0  # Only where `x` is too coarse to have a phase.
    for coefficient in _SINE:
        series = series * (r * r) + coefficient
    result: float = select(turns == 2.0 * np.rint(0.5 * turns), r, -r) * series
    return result


@inline
def sin(x: float) -> float:
    return _shifted_sine(x, 0.0)


@inline
def cos(x: float) -> float:
    return _shifted_sine(x, 0.5)


_EXP32 = tuple(1 / math.factorial(n) for n in reversed(range(7)))


@inline
def decay32(x: Any) -> Any:
    """`exp(x)` for an `x` of at most 0. A result below the normal numbers is 0."""
    rounder = np.float32(1.5 * 2**23)
    rounded = multiply_add(x, np.float32(1.4426950408889634), rounder)
    k, series = rounded - rounder, np.float32(1 / 5040)
    r = multiply_add(k, np.float32(2.12194440e-4), multiply_add(k, np.float32(-0.693359375), x))
    for coefficient in _EXP32:
        series = multiply_add(series, r, np.float32(coefficient))
    return select(x < np.float32(-87), np.float32(0), series * power_of_low_bits(rounded))


@inline
def sigmoid32(x: Any) -> Any:
    tail, one = decay32(-abs(x)), np.float32(1)
    return select(x >= np.float32(0), one, tail) / (one + tail)


#: The normal tail beyond `a`, times `exp(a * a / 2) * (a + 4)`, as a polynomial in
#: `(a - 4) / (a + 4)`: its interpolant at 10 Chebyshev points, for `a` up to 14.
_TAIL32 = (
    -0.000120184403, 0.000201261728, 0.00157231788, -0.0035261837, -0.0075292507, 0.0604066887,
    -0.186522685, 0.387136684, -0.607896618, 0.755285138,
)  # fmt: skip


@inline
def _normal32(x: Any) -> tuple[Any, Any]:
    """Return the normal distribution function, and `exp(-x * x / 2)`."""
    a, four = select(abs(x) > np.float32(14), np.float32(14), abs(x)), np.float32(4)
    inverse, series = np.float32(1) / (a + four), np.float32(0)
    t, bell = (a - four) * inverse, decay32(np.float32(-0.5) * a * a)
    for coefficient in _TAIL32:
        series = multiply_add(series, t, np.float32(coefficient))
    tail = series * inverse * bell
    return select(x < np.float32(0), tail, np.float32(1) - tail), bell


@inline
def gelu32(x: Any) -> Any:
    return x * _normal32(x)[0]


@inline
def gelu_slope32(x: Any) -> Any:
    gate, bell = _normal32(x)
    return multiply_add(x * np.float32(0.3989422804014327), bell, gate)


#: What the `source` of an elementwise op can call.
FUNCTIONS = {f.__name__: f for f in (exp, log, log1p, tanh, sigmoid, softplus, normal_cdf)}
FUNCTIONS |= {f.__name__: f for f in (sin, cos, sigmoid32, gelu32, gelu_slope32)}
