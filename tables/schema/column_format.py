"""How a column's values are written in text, and the parsing of them."""

import contextlib
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from . import dates, numerals
from .identity import compose_accents
from .kinds import Kind

#: Besides an empty field, these are missing values in every column of a text file.
MISSING_WORDS = (
    *("NA", "N/A", "n/a", "#N/A", "#NA", "#N/A N/A", "<NA>"),
    *("NaN", "nan", "NaT", "NULL", "null", "Null", "(null)", "\\N"),
)
#: Among numbers, booleans and times these too are missing, and all are in any letter case.
#: Elsewhere they are often real categories.
BLANKS = frozenset({"", "none", "n.a.", "-nan", "+nan", *map(str.lower, MISSING_WORDS)})


@dataclass(frozen=True)
class ColumnFormat:
    """How one column's text is parsed. A model keeps the formats of its training table."""

    decimal: str | None = None
    #: Whether the mark that is not the decimal one stands between thousands.
    is_grouped: bool = False
    date_order: str | None = None
    #: The user's words for a missing value, in place of `MISSING_WORDS`.
    missing: tuple[str, ...] | None = None
    #: Whether training saw no value in it, so that the model has no use for any.
    is_empty: bool = False

    @functools.cached_property
    def missing_numbers(self) -> list[float]:
        """The numbers that mean a missing value, such as -999, in a typed column too."""
        words = (word.replace(self.decimal or ".", ".") for word in self.missing or ())
        return [float(word) for word in words if re.fullmatch(r"[-+]?(\d+\.?\d*|inf)", word)]

    @property
    def hides_numbers(self) -> bool:
        return self.is_empty or bool(self.missing_numbers)


PLAIN = ColumnFormat()


def trim_and_nullify(strings: pa.Array, missing: Sequence[str] | None) -> pa.Array:
    """Trim spaces, and turn the spellings of a missing number, boolean or time into nulls."""
    trimmed = pc.utf8_trim_whitespace(strings)
    is_blank = pc.is_in(pc.ascii_lower(trimmed), pa.array(sorted(BLANKS)))
    if missing:
        is_blank = pc.or_(is_blank, pc.is_in(trimmed, pa.array(missing)))
    return pc.if_else(is_blank, None, trimmed)


def parse(strings: pa.Array, kind: Kind, column_format: ColumnFormat) -> pa.Array:
    """Return the strings as a typed array, or raise `ArrowInvalid` if one is not of this kind."""
    is_pointed = kind not in (Kind.BOOLEAN, Kind.TIME) and column_format.decimal != ","
    if is_pointed:
        with contextlib.suppress(pa.ArrowInvalid):
            return numerals.parse_plain(strings)
    strings = trim_and_nullify(strings, column_format.missing)
    if kind is Kind.BOOLEAN:
        return strings.cast(pa.bool_())
    if kind is Kind.TIME:
        return dates.parse(strings, column_format.date_order)
    if is_pointed:
        with contextlib.suppress(pa.ArrowInvalid):
            return numerals.parse_plain(strings)
    return numerals.parse(strings, column_format.decimal or ".", column_format.is_grouped)


def fold_case(text: str) -> str:
    """Return what two spellings of one name have in common: no case, and no stray spaces."""
    return " ".join(compose_accents(text).casefold().split())


def fold_name(name: str) -> str:
    """`fold_case` for the name of a column, in which an underscore is a space."""
    return fold_case(name.replace("_", " "))
