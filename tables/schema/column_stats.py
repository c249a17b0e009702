"""Profiling a column's values: their kinds, and how they are written."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.cpu.jit import Array
from ..formats.arrays import decode
from . import dates, numerals
from .column_format import BLANKS, trim_and_nullify
from .kinds import FEW_WORDS, ColumnStats, Kind, Notation, is_binary, is_text, profile_type
from .stacking import group_columns, stack_columns

_HEAD = 64
_UNIT = r"(\p{Sc}|%|\p{Z}\pL{1,3})?"
_MONTH = "(jan|feb|mar|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*"
_LOCAL_FORMS = (
    rf"[-+(\x{{2212}}]?\p{{Sc}}?\p{{Z}}?-?\p{{Nd}}[\p{{Nd}}.,'\p{{Z}}]*{_UNIT}[-)]?",
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([T ]\d.*)?",
    rf"(\d\d?\W+{_MONTH}|{_MONTH}\W+\d\d?)\W+\d{{2,4}}( \d.*)?",
)
#: A value is of the first kind and form that it matches, or else text.
_PATTERNS = [
    *((Kind.NUMBER, notation, pattern) for notation, pattern in numerals.PATTERNS.items()),
    (Kind.BOOLEAN, Notation.CLEAR, "true|false"),
    *((Kind.TIME, notation, pattern) for notation, pattern in dates.PATTERNS.items()),
    (Kind.LOCAL, Notation.CLEAR, "|".join(_LOCAL_FORMS)),
]
#: Any value that matches a pattern matches this, which is much quicker to try.
_MAYBE = r"(?i)[0-9\x{660}-\x{669}\x{ff10}-\x{ff19}]|^[-+]?(inf|true|false)"
_MAYBE_DATE = re.compile(r"(?i)\d[-/.]\d\d?[-/.]\d|\d{4}|[a-z]\W+\d.*\d\d\b|^\s*\d\d?:\d\d")
_DATE = f"(?i)^({'|'.join(re.sub(r'[?]P<[a-z_]+>', '', p) for p in dates.PATTERNS.values())})$"
_PLAIN = re.compile(r" *[-+]?\d*\.?\d*([eE][-+]?\d+)? *")
#: A plain number that could not be a whole one with a point between its thousands.
_SURE_POINT = r"\.(\d{0,2}$|\d{4}|\d*[eE])|(^[-+]?(0\d*)?|\d{4})\."


def profile_fields(
    source: str, columns: Mapping[str, pa.Array], missing: Sequence[str] | None
) -> dict[str, list[ColumnStats]]:
    """`profile_strings` for each of a block's columns. Those of numbers are parsed together."""
    n_rows = max(map(len, columns.values()), default=0)
    names = [n for n, x in columns.items() if n_rows and _may_be_plain(x[0].as_py(), missing)]
    found: dict[str, list[ColumnStats]] = {}
    for group in group_columns(names, n_rows):
        if len(group) > 1:
            strings, numbers = _parse_plain(stack_columns([columns[n] for n in group]), missing)
            if numbers is not None:
                stats = _profile_plain_numbers(source, strings, numbers.reshape(-1, n_rows))
                found.update(zip(group, stats, strict=True))
    return {
        name: found[name] if name in found else profile_strings(source, strings, missing)
        for name, strings in columns.items()
    }


def _may_be_plain(field: str | None, missing: Sequence[str] | None) -> bool:
    is_blank = not field or field.lower() in BLANKS or field in (missing or ())
    return is_blank or bool(_PLAIN.fullmatch(field or ""))


def _parse_plain(strings: pa.Array, missing: Sequence[str] | None) -> tuple[pa.Array, Array | None]:
    """Return the strings, trimmed if need be, and their numbers if all are plain or missing."""
    with contextlib.suppress(pa.ArrowInvalid):
        return strings, numerals.parse_plain(strings).to_numpy(zero_copy_only=False)
    trimmed = trim_and_nullify(strings, missing)
    with contextlib.suppress(pa.ArrowInvalid):
        return trimmed, numerals.parse_plain(trimmed).to_numpy(zero_copy_only=False)
    return trimmed, None


def profile_strings(
    source: str, strings: pa.Array, missing: Sequence[str] | None
) -> list[ColumnStats]:
    """Return the stats of raw fields: the count and the first of each kind and form."""
    trimmed, numbers = _parse_plain(strings, missing)
    if numbers is not None:
        return next(_profile_plain_numbers(source, trimmed, numbers[None])) if len(numbers) else []
    encoded = trimmed.dictionary_encode()
    distinct, stats = encoded.dictionary, []

    def record(kind: Kind, notation: Notation, matches_form: pa.Array) -> None:
        if pc.any(matches_form).as_py():
            rows = matches_form.take(encoded.indices)
            row = pc.index(rows, True).as_py()
            value = trimmed[row].as_py()[:60]
            sole = value if len(distinct) == 1 else None
            seen = ColumnStats(kind, pc.sum(rows).as_py(), source, value, row, notation=notation)
            some = distinct.filter(matches_form)[: FEW_WORDS + 1] if kind is Kind.TEXT else ()
            words = frozenset(word.as_py()[:60] for word in some)
            stats.append(replace(seen, sole=sole, words=words))

    rest = pc.match_substring_regex(distinct, _MAYBE)
    is_word = pc.invert(rest)
    for kind, notation, pattern in _PATTERNS:
        if not pc.any(rest).as_py():
            break
        matches = pc.and_(rest, pc.match_substring_regex(distinct, f"(?i)^({pattern})$"))
        record(kind, notation, matches)
        rest = pc.and_not(rest, matches)
    record(Kind.TEXT, Notation.CLEAR, pc.or_(rest, is_word))
    return stats


def _profile_plain_numbers(
    source: str, strings: pa.Array, numbers: Array
) -> Iterator[list[ColumnStats]]:
    """Yield the stats of each of (columns, rows) numbers, whose strings lie end to end.

    It is one `ColumnStats`, with the value that best shows the decimal mark.
    """
    is_number, n_rows = numbers == numbers, numbers.shape[1]
    counts, rows = np.count_nonzero(is_number, 1).tolist(), is_number.argmax(1).tolist()
    with np.errstate(all="ignore"):
        totals = np.where(is_number, numbers, 0).sum(1).tolist()
    lows, highs = np.fmin.reduce(numbers, 1).tolist(), np.fmax.reduce(numbers, 1).tolist()
    for i, (count, row) in enumerate(zip(counts, rows, strict=True)):
        if not count:
            yield []
            continue
        notation, value = Notation.POINT, strings[i * n_rows + row].as_py()
        if not re.search(_SURE_POINT, value):
            column = strings[i * n_rows : (i + 1) * n_rows]
            notation, row = _find_point(column) or (Notation.CLEAR, row)
            value = column[row].as_py()
        stats = ColumnStats(
            Kind.NUMBER, count, source, value[:60], row, notation=notation, total=totals[i]
        )
        is_whole = notation is Notation.CLEAR
        has_range = is_whole or lows[i] == highs[i]
        yield [stats.with_range(lows[i], highs[i], is_whole=is_whole) if has_range else stats]


def _find_point(strings: pa.Array) -> tuple[Notation, int] | None:
    """Return the form and the row of the first sure decimal point, or else of any point."""
    _, offsets, data = strings.buffers()
    ends = np.frombuffer(offsets, np.int32 if strings.type == pa.string() else np.int64)
    start, stop = ends[strings.offset], ends[strings.offset + len(strings)]
    if b"." not in data[start:stop].to_pybytes():
        return None
    for row, value in enumerate(strings[:_HEAD]):  # Arrow compiles a pattern anew for each call.
        if re.search(_SURE_POINT, value.as_py() or ""):
            return Notation.POINT, row
    for notation, pattern in (Notation.POINT, _SURE_POINT), (Notation.POINT_OR_GROUP, r"\."):
        if (row := _find(strings, pattern)) >= 0:
            return notation, row
    return None


def _find(strings: pa.Array, pattern: str) -> int:
    return int(pc.index(pc.match_substring_regex(strings, pattern), True).as_py())


def _with_range(stats: ColumnStats, values: pa.Array, *, is_whole: bool) -> ColumnStats:
    """Add the least and the greatest value, unless the first rows show varied fractions."""
    if not is_whole and len(set(values[:4].drop_null().to_pylist())) > 1:
        return stats
    return stats.with_range(*pc.min_max(values).as_py().values(), is_whole=is_whole)


def looks_like_dates(strings: pa.Array) -> bool:
    """Whether any of a few values is a date or a time."""
    words = [word for word in strings.to_pylist() if word and _MAYBE_DATE.search(word[:60])]
    return bool(words) and _find(pc.utf8_trim_whitespace(pa.array(words)), _DATE) >= 0


def are_quantities(strings: pa.Array) -> bool:
    """Whether every value is blank or a number. One with a leading zero is a code."""
    try:
        numerals.parse_plain(trimmed := trim_and_nullify(strings, None))
    except pa.ArrowInvalid:
        return False
    return _find(trimmed, r"^0\d") < 0


def _profile_typed_text(like: ColumnStats, column: pa.ChunkedArray) -> list[ColumnStats]:
    first = pc.index(column.is_valid(), True).as_py() if column.null_count else 0
    head = decode(column[first : first + _HEAD].combine_chunks())
    if looks_like_dates(head):
        parsed = profile_strings(like.source, decode(column.combine_chunks()), None)
        return [s if s.kind is Kind.TIME else replace(s, kind=Kind.TEXT) for s in parsed]
    if are_quantities(head) and are_quantities(strings := decode(column.combine_chunks())):
        has_spaces = _find(strings, r"^[\s\pZ]+$") >= 0
        notation = Notation.AS_TEXT_WITH_SPACES if has_spaces else Notation.AS_TEXT
        return [replace(like, notation=notation)]
    return [like]


def profile_typed(source: str, column: pa.Array | pa.ChunkedArray) -> list[ColumnStats]:
    """Return the stats of a typed column. Its strings may spell dates or numbers."""
    stats = profile_type(source, column.type, len(column) - column.null_count)
    if not stats:
        return []
    if is_text(column.type) or is_binary(column.type):
        with contextlib.suppress(pa.ArrowInvalid):  # Reading it names the row that is not text.
            return _profile_typed_text(stats[0], pa.chunked_array(column))
    is_whole = pa.types.is_integer(column.type)
    if is_whole or column.type in (pa.float32(), pa.float64(), pa.bool_()):
        return [_with_range(stats[0], column, is_whole=is_whole)]
    return stats


def shift_rows(stats: Sequence[ColumnStats], n_rows: int) -> list[ColumnStats]:
    """Return stats whose rows count from `n_rows` earlier."""
    return [s if s.row is None or not n_rows else replace(s, row=n_rows + s.row) for s in stats]
