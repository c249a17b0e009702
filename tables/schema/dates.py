"""Dates and times in text. The order of day and month is given, or else shown by the value."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.cpu.jit import Array, Ints
from .kinds import Form

_MONTHS = pa.array("jan feb mar apr may jun jul aug sep oct nov dec".split())  # noqa: SIM905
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

#: A value has the first form that it matches.
PATTERNS = {
    form: f"{_WEEKDAY}(?:{pattern}){_TIME}"
    for form, pattern in {
        Form.CLEAR: rf"\d{{4}}{_MARK}(?:{_LOW}|{_NAME}){_MARK}\d\d?"
        rf"|(?:\d\d?{_NTH}{_GAP}{_NAME}|{_NAME}{_GAP}\d\d?{_NTH}){_GAP}\d{{4}}",
        Form.DAY_FIRST: rf"{_HIGH}{_MARK}{_LOW}{_MARK}\d{{4}}",
        Form.MONTH_FIRST: rf"{_LOW}{_MARK}{_HIGH}{_MARK}\d{{4}}",
        Form.DAY_OR_MONTH: rf"{_LOW}{_MARK}{_LOW}{_MARK}\d{{4}}",
        Form.SHORT_YEAR: rf"\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d|\d\d?{_GAP}{_NAME}{_GAP}\d\d",
    }.items()
} | {Form.CLOCK: _CLOCK}

_FIELDS = (
    rf"(?i)^{_WEEKDAY}(?P<a>\d{{1,4}}|{_NAME}){_NTH}{_GAP}(?P<b>\d\d?|{_NAME}){_NTH}{_GAP}"
    rf"(?P<c>\d{{1,4}}){_TIME}$"
)
_ISO_CLOCK = r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
#: As in POSIX, a year of two digits is 1969 to 2068.
_FIRST_SHORT_YEAR = 69


def parse(strings: pa.Array, order: str | None) -> pa.Array:
    """Read trimmed text as timestamps, or raise `ArrowInvalid`. No zone means UTC."""
    with contextlib.suppress(pa.ArrowInvalid):
        _parse_iso(strings[:64])
        return _parse_iso(strings)
    encoded = strings.dictionary_encode()
    distinct = encoded.dictionary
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
    found: Array = pc.equal(pc.ascii_lower(fields.field(name)), text).to_numpy(False)
    return found


def _integers(fields: pa.StructArray, name: str) -> Ints:
    """A field that is absent is 0."""
    numbers: Ints = pc.utf8_lpad(fields.field(name), 1, "0").cast(pa.int64()).to_numpy()
    return numbers


def _require(is_good: Array) -> None:
    if not is_good.all():
        raise pa.ArrowInvalid("not a date")


def _read_clock(fields: pa.StructArray) -> Ints:
    hour, is_am, is_pm = _integers(fields, "hour"), *(_is(fields, "half", h) for h in ("am", "pm"))
    _require(~(is_am | is_pm) | (hour <= 12))
    hour = np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour)
    seconds = (hour * 60 + _integers(fields, "minute")) * 60 + _integers(fields, "second")
    fraction: Ints = pc.utf8_rpad(fields.field("fraction"), 6, "0").cast(pa.int64()).to_numpy()
    return seconds * 1_000_000 + fraction


def _read_part(text: pa.Array) -> tuple[Ints, Ints]:
    """Return a day, month or year, and its number of digits, which is 0 for a month's name."""
    month = pc.index_in(pc.ascii_lower(pc.utf8_slice_codeunits(text, 0, 3)), _MONTHS)
    digits = pc.if_else(month.is_null(), text, "")
    number = pc.utf8_lpad(digits, 1, "0").cast(pa.int64()).to_numpy()
    return number + month.fill_null(-1).to_numpy() + 1, pc.binary_length(digits).to_numpy()


def _read_days(fields: pa.StructArray, order: str | None) -> Ints:
    """Return the days since 1970."""
    (a, n_a), (b, n_b), (c, n_c) = (_read_part(fields.field(name)) for name in "abc")
    # The order speaks only for the values that do not show their own.
    is_open = (n_a != 4) & (n_a != 0) & ((n_b != 0) | (n_c != 4))
    is_ymd = (n_a == 4) | (is_open & (order == "ymd"))
    is_mdy = (n_a == 0) | (is_open & (order == "mdy") & (n_b != 0))
    year, n_year = np.where(is_ymd, a, c), np.where(is_ymd, n_a, n_c)
    month, day = np.where(is_mdy, a, b), np.where(is_ymd, c, np.where(is_mdy, b, a))
    year = np.where(n_year == 2, year + np.where(year < _FIRST_SHORT_YEAR, 2000, 1900), year)
    first = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    start, stop = (own.astype("datetime64[D]").astype(np.int64) for own in (first, first + 1))
    _require((~is_open | (order is not None)) & ((n_year == 2) | (n_year == 4)) & (n_a + n_b > 0))
    _require((month >= 1) & (month <= 12) & (day >= 1) & (day <= stop - start))
    days: Ints = start + day - 1
    return days
