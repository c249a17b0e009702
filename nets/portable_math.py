"""A cosine and a power from arithmetic alone. The system's differ in the last bit between CPUs."""

import math
from typing import Any


def cos_pi(x: Any) -> Any:
    """Return `cos(pi * x)` for a number or an array from 0 to 1."""
    angle = math.pi * (0.5 - x)
    total = 0.0
    for n in range(23, 1, -2):
        total = (total - 1) * -(angle * angle) / (n * (n - 1))
    return angle * (1 - total)


def power(base: float, exponent: int) -> float:
    result = 1.0
    while exponent:
        result *= base if exponent & 1 else 1.0
        base, exponent = base * base, exponent >> 1
    return result
