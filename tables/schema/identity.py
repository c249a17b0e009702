"""When two values are one category, class or query, whichever way each of them came.

A value is known by its text, less the spaces around it. But libraries respell what they can parse:
pandas reads 007 as 7, and writes 7.0 if the column has a gap. So a number, a boolean or a time is
also known by its value, as long as that tells the column's spellings apart: 1.1 and 1.10 are two.
"""

import contextlib
import functools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_WHOLE = re.compile(r"([-+]?\d{1,99})(?:\.0*)?", re.ASCII)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d.*)?", re.ASCII)
#: No-break spaces, and the NUL with which fixed-width fields are filled.
_ODD_SPACE = re.compile("[\u00a0\u202f\\x00]")
#: Zeros that no writer of numbers adds unasked, so that they may mean something: 007, or 1.10.
_MEANT_ZEROS = re.compile(r"[-+]?(0\d[\d.]*|\d*\.\d*[1-9]0+)")


def spell(values: pa.Array) -> pa.Array:
    """Return typed values as text. A whole number has no point, and NaN is null."""
    if pa.types.is_decimal(values.type):
        return pa.array(map(_spell_value, values.cast(pa.string()).to_pylist()), pa.string())
    if pa.types.is_floating(values.type):
        return pa.array(map(spell_float, values.cast(pa.float64()).to_pylist()), pa.string())
    if pa.types.is_timestamp(values.type):  # One instant has one text in every unit.
        values = values.cast(pa.timestamp("us"), safe=False)
    return _compose_all_accents(values.cast(pa.string()))


def compose_accents(text: str) -> str:
    """Return text in Unicode's composed form, NFC, so that an accent has one spelling."""
    return unicodedata.normalize("NFC", text)


def _compose_all_accents(strings: pa.Array) -> pa.Array:
    if not pc.any(is_other := pc.invert(pc.string_is_ascii(strings))).as_py():
        return strings
    is_other = is_other.fill_null(False)
    composed = list(map(compose_accents, strings.filter(is_other).to_pylist()))
    return pc.replace_with_mask(strings, is_other, pa.array(composed, strings.type))


def drop_zero_fractions(strings: pa.Array) -> pa.Array:
    """Write 7.0 as 7, where that is all of the text."""
    return pc.replace_substring_regex(strings, r"^(?:-(0)|\+?(-?\d+))(?:\.0*)?$", r"\1\2")


def name_spellings(spellings: pa.Array) -> pa.Array:
    """Return the name of each of a column's spellings. Those that are one value get one name."""
    names = pc.utf8_trim_whitespace(pc.replace_substring_regex(spellings, _ODD_SPACE.pattern, " "))
    if _all_match(names, r"[-+]?\d+(\.0*)?"):
        names = drop_zero_fractions(names)
    if _all_match(names, r"0|-?[1-9]\d*") or not _all_match(names, r"[-+.\d].*|(?i:true|false)"):
        return names
    values = {name: _spell_value(name) for name in names.to_pylist()}
    counts = Counter(values.values())
    if None in counts:
        return names
    shown = (values[name] if counts[values[name]] == 1 else name for name in names.to_pylist())
    return pa.array(shown, pa.string())


class Matcher:
    """Finds the code of a later value, from the `codes` of the spellings that training knew."""

    def __init__(self, codes: Mapping[str, int]) -> None:
        self.codes = codes

    def find(self, text: str, *, is_number: bool = False) -> int | None:
        """Return a value's code, or None if it is new.

        `is_number` says that it or the known values were typed numbers, whose zeros are lost.
        """
        if (code := self.codes.get(text)) is not None:
            return code
        if (code := self.trimmed_codes.get(text := _tidy(text))) is not None:
            return code
        if (value := _spell_value(text)) is None:
            return None
        known = self._by_value.get(value, [])
        if not is_number:
            if None in self._by_value:  # No library has respelled a column that has words.
                known = [name for name in known if name == value]
            known = [name for name in known if not any(map(_MEANT_ZEROS.fullmatch, (name, text)))]
        codes = {self.trimmed_codes[name] for name in known}
        return codes.pop() if len(codes) == 1 else None

    @functools.cached_property
    def trimmed_codes(self) -> dict[str, int]:
        return {_tidy(spelling): code for spelling, code in self.codes.items()}

    @functools.cached_property
    def _by_value(self) -> dict[str | None, list[str]]:
        """The known spellings of each number, boolean or time. Words are under None."""
        names: dict[str | None, list[str]] = {}
        for name in self.trimmed_codes:
            names.setdefault(_spell_value(name), []).append(name)
        return names


def _tidy(text: str) -> str:
    return _ODD_SPACE.sub(" ", text).strip()


def _all_match(strings: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(strings, f"^({pattern})$")).as_py())


def _spell_value(text: str) -> str | None:
    """Return the one spelling of the number, boolean or time that this is, or None for a word."""
    if whole := _WHOLE.fullmatch(text):
        return str(int(whole[1]))
    if _NUMBER.fullmatch(text):
        number = float(text)
        if not number.is_integer() and abs(number) < 2**23 and float(np.float32(number)) == number:
            number = float(str(np.float32(number)))  # As a float32 is written in a text file.
        return spell_float(number)
    if text.lower() in ("true", "false"):
        return text.lower()
    if _ISO_TIME.fullmatch(text):
        with contextlib.suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(text)
            time = time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
            return str(time).removesuffix(" 00:00:00")
    return None


def spell_float(number: float) -> str | None:
    """Return a number as text, with no point if it is whole. NaN is None."""
    if math.isnan(number):
        return None
    return str(int(number)) if number.is_integer() else repr(number)
