"""Dates and times in text. The order of day and month is given, or else shown by the value."""

import contextlib
import functools
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.cpu.jit import Array, Ints
from .kinds import Notation

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_NAME = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_NTH, _MARK, _GAP = "(?:st|nd|rd|th)?", "[-/.]", "[-/., ]{1,2}"
_LOW, _HIGH = r"(?:0?[1-9]|1[0-2])", r"(?:1[3-9]|2\d|3[01])"
_CLOCK = (
    r"(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)"
    r"(?:[.,](?P<fraction>\d{1,6})\d*)?)?[ \x{202f}]?(?P<half>[ap]m)?"
)
_ZONE = r" ?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<zone_hour>[01]\d):?(?P<zone_minute>[0-5]\d)?)?"
_TIME = f"(?:(?:t|,? +){_CLOCK}{_ZONE})?"
_YEAR = r"(?:1[6-9]|2[01])\d\d"
#: A month or a quarter stands for its first day. These rewrite it as that.
_PERIODS = {
    rf"({_YEAR})[-/m](0[1-9]|1[0-2]|{_NAME})": r"\1-\2-01",
    rf"({_LOW})/({_YEAR})": r"\2-\1-01",
    rf"({_NAME}){_GAP}({_YEAR})": r"\2-\1-01",
    **{rf"({_YEAR})[- ]?q{n + 1}": rf"\1-{3 * n + 1}-01" for n in range(4)},
}

#: A value has the first notation that it matches.
PATTERNS = {
    notation: f"{_WEEKDAY}(?:{pattern}){_TIME}"
    for notation, pattern in {
        Notation.CLEAR: rf"\d{{4}}{_MARK}(?:{_LOW}|{_NAME}){_MARK}\d\d?"
        rf"|(?:\d\d?{_NTH}{_GAP}{_NAME}|{_NAME}{_GAP}\d\d?{_NTH}){_GAP}\d{{4}}",
        Notation.DAY_FIRST: rf"{_HIGH}{_MARK}{_LOW}{_MARK}\d{{4}}",
        Notation.MONTH_FIRST: rf"{_LOW}{_MARK}{_HIGH}{_MARK}\d{{4}}",
        Notation.DAY_OR_MONTH: rf"{_LOW}{_MARK}{_LOW}{_MARK}\d{{4}}",
        Notation.SHORT_YEAR: r"\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
        rf"|\d\d?{_GAP}{_NAME}{_GAP}\d\d",
    }.items()
} | {Notation.CLOCK: _CLOCK, Notation.MONTH: "|".join(_PERIODS)}

_FIELDS = (
    rf"(?i)^{_WEEKDAY}(?P<a>\d{{1,4}}|{_NAME}){_NTH}{_GAP}(?P<b>\d\d?|{_NAME}){_NTH}{_GAP}"
    rf"(?P<c>\d{{1,4}}){_TIME}$"
)
_ISO_CLOCK = r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"


def parse(strings: pa.Array, order: str | None) -> pa.Array:
    """Read trimmed text as timestamps, or raise `ArrowInvalid`. No zone means UTC."""
    with contextlib.suppress(pa.ArrowInvalid):
        _parse_iso(strings[:64])
        return _parse_iso(strings)
    encoded = strings.dictionary_encode()
    distinct = encoded.dictionary
    if pc.any(pc.match_substring_regex(distinct, f"(?i)^({PATTERNS[Notation.MONTH]})$")).as_py():
        for pattern, first_day in _PERIODS.items():
            distinct = pc.replace_substring_regex(distinct, f"(?i)^{pattern}$", first_day)
    if not (fields := pc.extract_regex(distinct, f"(?i)^{_CLOCK}$")).null_count:
        microseconds = _read_clock(fields)
    elif not (fields := pc.extract_regex(distinct, _FIELDS)).null_count:
        zone = _integers(fields, "zone_hour") * 60 + _integers(fields, "zone_minute")
        minutes = _read_days(fields, order) * 1440 + np.where(_is(fields, "sign", "-"), zone, -zone)
        microseconds = minutes * 60_000_000 + _read_clock(fields)
    else:
        raise pa.ArrowInvalid("not a date")
    return pa.array(microseconds, pa.timestamp("us", "UTC")).take(encoded.indices)


def _parse_iso(strings: pa.Array) -> pa.Array:
    text = pc.replace_substring_regex(strings, r"(\.\d{6})\d+", r"\1")
    text = pc.replace_substring_regex(text, r"^(\d{4}-\d\d-\d\d)$", r"\1T00:00")
    text = pc.replace_substring_regex(text, rf"({_ISO_CLOCK})$", r"\1Z")
    return text.cast(pa.timestamp("us", "UTC"))


def _is(fields: pa.StructArray, name: str, text: str) -> Array:
    return np.asarray(pc.equal(pc.ascii_lower(fields.field(name)), text))


def _integers(fields: pa.StructArray, name: str) -> Ints:
    """Return a field's numbers, with 0 where it is absent."""
    return np.asarray(pc.utf8_lpad(fields.field(name), 1, "0").cast(pa.int64()))


def _read_clock(fields: pa.StructArray) -> Ints:
    """Return the microseconds since midnight."""
    hour, is_am, is_pm = _integers(fields, "hour"), *(_is(fields, "half", h) for h in ("am", "pm"))
    if ((is_am | is_pm) & (hour > 12)).any():
        raise pa.ArrowInvalid("not a time")
    hour = np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour)
    seconds = (hour * 60 + _integers(fields, "minute")) * 60 + _integers(fields, "second")
    fraction: Ints = pc.utf8_rpad(fields.field("fraction"), 6, "0").cast(pa.int64()).to_numpy()
    return seconds * 1_000_000 + fraction


def _read_days(fields: pa.StructArray, order: str | None) -> Ints:
    """Return the days since 1970. Times are many and dates few, so each date is read once."""
    dates = pc.binary_join_element_wise(*(fields.field(n).cast(pa.string()) for n in "abc"), " ")
    dates = dates.dictionary_encode()
    days = [_read_date(text.lower(), order) for text in dates.dictionary.to_pylist()]
    return np.asarray(np.array(days, np.int64)[dates.indices.to_numpy()])


@functools.lru_cache(1 << 16)
def _read_date(text: str, order: str | None) -> int:
    """Read a date's three parts. `order` speaks only for a date that does not show its own."""
    a, b, c = parts = text.split()
    if a.isalpha():
        order = "mdy"
    elif len(a) == 4:
        order = "ymd"
    elif b.isalpha() and (len(c) == 4 or order == "mdy"):
        order = "dmy"
    try:
        day, month, year = (parts[(order or "").index(letter)] for letter in "dmy")
        month = str(_MONTHS.index(month[:3]) + 1) if month.isalpha() else month
        # As in POSIX, a year of two digits is 1969 to 2068.
        layout = "%d %m %y" if len(year) == 2 else "%d %m %Y"
        date = datetime.strptime(f"{day} {month} {year}", layout)
    except ValueError:
        raise pa.ArrowInvalid("not a date") from None
    return (date - datetime(1970, 1, 1)).days
