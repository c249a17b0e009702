"""How numbers, booleans, times and missing values are spelled in text."""

import pyarrow as pa
import pyarrow.compute as pc

from .kinds import Kind, Sighting

#: Besides an empty field, these are missing values in every column of a CSV file.
MISSING_WORDS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")
#: "None" is often a real category, so it is missing only among numbers, booleans and times.
_BLANKS = pa.array(["", "None", *MISSING_WORDS])

_CLOCK = r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
_UNIT = r"(\p{Sc}|%|\p{Z}\pL{1,3})?"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_LOCAL_FORMS = (
    rf"[-+(−]?\p{{Sc}}?\p{{Z}}?\d[\d.,'\p{{Z}}]*{_UNIT}\)?",  # noqa: RUF001 - a real minus sign.
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([T ]\d.*)?",
    rf"(\d\d?\W+{_MONTH}|{_MONTH}\W+\d\d?)\W+\d{{2,4}}( \d.*)?",
)
#: A value is of the first kind that it matches, or else text.
_PATTERNS = {
    Kind.NUMBER: r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$",
    Kind.BOOLEAN: r"(?i)^(true|false)$",
    Kind.TIME: rf"^\d{{4}}-\d\d-\d\d({_CLOCK}(Z|[+-]\d\d(:?\d\d)?)?)?$",
    Kind.LOCAL: f"(?i)^({'|'.join(_LOCAL_FORMS)})$",
}


def _tidy(strings: pa.Array) -> pa.Array:
    """Trim spaces, and turn the spellings of a missing value into nulls."""
    trimmed = pc.utf8_trim_whitespace(strings)
    return pc.if_else(pc.is_in(trimmed, _BLANKS), None, trimmed)


def parse(strings: pa.Array, kind: Kind) -> pa.Array:
    """Return the strings as a typed array, or raise `ArrowInvalid` if one is not of this kind."""
    if kind is Kind.BOOLEAN:
        return _tidy(strings).cast(pa.bool_())
    if kind is Kind.TIME:
        text = pc.replace_substring_regex(_tidy(strings), r"(\.\d{6})\d+", r"\1")
        text = pc.replace_substring_regex(text, r"^(\d{4}-\d\d-\d\d)$", r"\1T00:00")
        text = pc.replace_substring_regex(text, rf"({_CLOCK})$", r"\1Z")  # No zone means UTC.
        return text.cast(pa.timestamp("us", "UTC"))
    try:
        return _parse_plain_numbers(strings)
    except pa.ArrowInvalid:
        return _tidy(strings).cast(pa.float64())


def _parse_plain_numbers(strings: pa.Array) -> pa.Array:
    # A failing cast builds an error for every bad value, so a column of text fails on its head.
    strings[:64].cast(pa.float64())
    return strings.cast(pa.float64())


def sight_strings(source: str, strings: pa.Array) -> list[Sighting]:
    """Return the evidence of a CSV column: how many values of each kind, and the first of each."""

    def sight(kind: Kind, found: pa.Array) -> list[Sighting]:
        count = pc.sum(found).as_py()
        if not count:
            return []
        row = pc.index(found, True).as_py()
        return [Sighting(kind, count, source, strings[row].as_py()[:60], row)]

    try:
        return sight(Kind.NUMBER, pc.invert(pc.is_nan(_parse_plain_numbers(strings))))
    except pa.ArrowInvalid:
        encoded = _tidy(strings).dictionary_encode()
    sightings = []
    rest = pc.is_valid(encoded.dictionary)
    for kind, pattern in _PATTERNS.items():
        matches = pc.and_(rest, pc.match_substring_regex(encoded.dictionary, pattern))
        sightings += sight(kind, matches.take(encoded.indices))
        rest = pc.and_not(rest, matches)
    return sightings + sight(Kind.TEXT, rest.take(encoded.indices))
