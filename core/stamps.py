"""Stamps, which tell a current message from a stale one.

A stamp is an int64 that names a generation of the worker set and a round of aggregation.

    bit 63   62 ........ 40   39 ........ 0
       0       generation         round

So every stamp of a later generation is greater than every stamp of an earlier one.
"""

from .checks import check_integer

_ROUND_BITS = 40


def first_stamp(generation: int) -> int:
    """Return the stamp of a generation's round 0."""
    return check_stamp(generation << _ROUND_BITS)


def check_stamp(stamp: object, name: str = "stamp") -> int:
    """Return a stamp as an int, or raise if it is no integer that fits an int64."""
    if type(stamp) is int and 0 <= stamp < 2**63:  # A tree takes hundreds of these checks.
        return stamp
    return check_integer(name, stamp, -(2**63), 2**63 - 1)


def describe_stamp(stamp: int) -> str:
    generation, round_index = divmod(stamp, 1 << _ROUND_BITS)
    return f"generation {generation}, exchange {round_index}"
