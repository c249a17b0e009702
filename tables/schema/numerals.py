"""Numbers in text, with either decimal mark and with marks between thousands."""

import pyarrow as pa
import pyarrow.compute as pc

from .kinds import Notation

#: These stand between thousands whichever the decimal mark is: spaces of any width, apostrophes.
GAPS = " \u00a0\u202f\u2009'\u2019"
_MINUS = "\u2212"
_SIGN, _POWER, _LEAD = f"[-+{_MINUS}]?", r"(e[+-]?\d+)?", r"[1-9]\d{0,2}"
_SPACED = rf"{_LEAD}([{GAPS}]\d{{3}})+"


def _fraction(mark: str) -> str:
    return rf"(\d+[{mark}]\d*|[{mark}]\d+){_POWER}|{_SPACED}[{mark}]\d*"


#: A value has the first notation that it matches.
PATTERNS = {
    notation: f"{_SIGN}({pattern})"
    for notation, pattern in {
        Notation.CLEAR: rf"\d+{_POWER}|inf|infinity|{_SPACED}",
        Notation.POINT_OR_GROUP: rf"{_LEAD}\.\d{{3}}",
        Notation.COMMA_OR_GROUP: rf"{_LEAD},\d{{3}}",
        Notation.POINT: _fraction("."),
        Notation.COMMA: _fraction(","),
        # The second way to group is India's: 12,34,567.
        Notation.POINT_GROUPED: rf"({_LEAD}(,\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})(\.\d*)?",
        Notation.COMMA_GROUPED: rf"{_LEAD}(\.\d{{3}})+(,\d*)?",
    }.items()
}


def parse_plain(strings: pa.Array) -> pa.Array:
    """Read numbers as programs write them. This is the fast way."""
    # A failing cast builds an error for every bad value, so a column of text fails on its head.
    strings[:64].cast(pa.float64())
    return strings.cast(pa.float64())


def parse(strings: pa.Array, decimal: str, is_grouped: bool) -> pa.Array:
    """Read trimmed text, or raise `ArrowInvalid`. `is_grouped` allows the other mark in 1,234."""
    other, fraction, grouped = ",", Notation.POINT, Notation.POINT_GROUPED
    if decimal != ".":
        other, fraction, grouped = ".", Notation.COMMA, Notation.COMMA_GROUPED
    notations = [Notation.CLEAR, fraction, *[grouped] * is_grouped]
    allowed = f"(?i)^({'|'.join(PATTERNS[notation] for notation in notations)})$"
    if not pc.all(pc.match_substring_regex(strings, allowed), min_count=0).as_py():
        raise pa.ArrowInvalid("not a number")
    bare = pc.replace_substring_regex(strings, f"[{GAPS}{other}]", "")
    plain = pc.replace_substring(pc.replace_substring(bare, ",", "."), _MINUS, "-")
    return plain.cast(pa.float64())
