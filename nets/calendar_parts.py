"""The parts of a date and a time, in graph ops, so that a model and its export agree on them."""

from .. import graph
from ..graph import Symbol

_HOUR_S, _DAY_S = 3600.0, 86_400.0
#: The calendar repeats after 400 years. One such era began this many days before 1970, on 1 March.
_ERA_DAYS, _DAYS_TO_1970 = 146_097.0, 719_468.0


def _divide(x: Symbol, divisor: float) -> Symbol:
    """Divide, and round down."""
    return (x - graph.mod(x, divisor)) / divisor


def split_time(seconds: Symbol) -> list[tuple[Symbol, int]]:
    """Return the parts of float64 seconds since 1970, each from 0 to below the count beside it.

    They are the hour with its fraction, the weekday from Monday, the day of the month, and the days
    since 1 March. That puts a leap day last, so a date has one number in every year.
    """
    days = _divide(seconds, _DAY_S)
    of_era = graph.mod(days + _DAYS_TO_1970, _ERA_DAYS)
    leap_days = _divide(of_era, 1460.0) - _divide(of_era, 36_524.0) + _divide(of_era, _ERA_DAYS - 1)
    year = _divide(of_era - leap_days, 365.0)
    of_year = of_era - (365 * year + _divide(year, 4.0) - _divide(year, 100.0))
    # From March on, every five months have 153 days.
    of_month = _divide(graph.mod(5 * of_year + 2, 153.0), 5.0)
    hour = graph.mod(seconds, _DAY_S) / _HOUR_S
    return [(hour, 24), (graph.mod(days + 3, 7.0), 7), (of_month, 31), (of_year, 366)]
