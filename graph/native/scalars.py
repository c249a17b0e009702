"""Functions of one number for generated loops. They work in float64, and their loops vectorise."""

import math

from ...core.cpu.intrinsics import select
from ...core.cpu.jit import inline
from ...core.cpu.portable import exp, sigmoid, softplus
from ...core.cpu.portable import log as log_of_positive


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


#: What the `source` of an elementwise op can call.
FUNCTIONS = {f.__name__: f for f in (exp, log, log1p, tanh, sigmoid, softplus, normal_cdf)}
