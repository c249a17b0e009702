"""The layout of a CSV file, found from its first lines: its delimiter, and where its names are."""

import codecs
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from ...core.errors import DataError
from ..limits import MAX_COLUMNS, MAX_LINE_BYTES, TOO_LONG, check_width
from ..schema.column_format import BLANKS, fold_name
from ..shards.batch import matrix_column_name
from . import csv_cuts
from .csv_cuts import Dialect
from .read_options import ReadOptions, name_option
from .text import ENCODING_HINT, HEAD_BYTES, TextFile

OPEN_QUOTE = "a quote opens here and is never closed"
#: In a tie the first wins, since commas are also found inside numbers and sentences.
_DELIMITERS = "\t;|,"
_ALIGNED = Dialect(" ", is_padded=True)
_MOST_RECORDS = 50
_VALUE = re.compile(r"(?i)[-+\u2212]?(\.?\d[-+\d.,'\s:/etz]*|inf)|true|false")
#: Each begins with the rarest character, which is the quickest to search for.
_LOCAL = re.compile(r"[-/.,](?<=\d.)((?<=,)\d|\d\d?[-/.]\d)")
_ISO_DATE = re.compile(r"-(?<=\d{4}-)\d\d-\d\d")
_POINT_OR_GROUP = re.compile(r"(?m)^[-+]?[1-9]\d{0,2}\.\d{3}$")
_LINE = re.compile(rb"[^\r\n]*(\r\n|\r|\n|\Z)")


class CsvLayout(NamedTuple):
    """A CSV file's dialect and column names, and where its rows start."""

    dialect: Dialect
    #: A name for each field, or "" for a field that is not a column.
    names: tuple[str, ...] = ()
    #: The offset of the first row.
    start: int = 0
    has_header: bool = True
    is_plain: bool = True
    notes: tuple[str, ...] = ()


class _Record(NamedTuple):
    fields: list[str]
    start: int
    stop: int


def find_layout(text: TextFile, wanted: Set[str]) -> CsvLayout:
    """Infer a file's layout. `wanted` has the folded names that a header would have."""
    options, n_bytes = text.file.options, HEAD_BYTES
    while True:
        head = text.head(n_bytes)
        start, delimiters = _skip_preamble(head, options)
        is_whole = len(head) < n_bytes
        parsed = {
            dialect: list(_read_records(text, head, start, dialect, is_whole))
            for dialect in _list_dialects(head[start:], delimiters)
        }
        if is_whole or max(map(len, parsed.values())) > 2 or n_bytes > MAX_LINE_BYTES:
            break
        n_bytes = min(8 * n_bytes, MAX_LINE_BYTES + 1)
    if len(parsed) > 1 and not _are_even(parsed.get(_ALIGNED, ())):
        parsed.pop(_ALIGNED, None)  # Spaces are as likely to stand between words.
    dialect, *others = parsed
    if others:
        dialect = max(parsed, key=lambda candidate: _rate(parsed[candidate], wanted))
    if records := parsed[dialect]:
        return _lay_out(text, dialect, records, wanted, is_given=len(delimiters) == 1)
    if head[start:].strip(f' \t\r\n"{dialect.delimiter}'.encode()):
        problem = OPEN_QUOTE if is_whole else f"it never ends: {TOO_LONG}"
        raise DataError(f"{text.file.name}, first line: {problem}")
    return CsvLayout(dialect)


def _skip_preamble(head: bytes, options: ReadOptions) -> tuple[int, str]:
    """Return where the table may begin, and the delimiters that it may have."""
    start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    for _, line in zip(range(options.skip_rows or 0), _LINE.finditer(head, start), strict=False):
        start = line.end()
    if excel := re.compile(rb'(?i)"?sep=([\t -!#-~])"?(\r\n|\r|\n)').match(head, start):
        return excel.end(), options.delimiter or excel[1].decode()
    return start, options.delimiter or _DELIMITERS


def _list_dialects(body: bytes, delimiters: str) -> list[Dialect]:
    present = [mark for mark in delimiters if mark.encode() in body] or [delimiters[-1]]
    dialects = [Dialect(mark, mark != " " and f'{mark} "'.encode() in body) for mark in present]
    if delimiters == " ":
        return [_ALIGNED, *dialects] if re.search(rb"(?m)^ |  |\t| \r?$", body) else dialects
    return [*dialects, _ALIGNED] if len(delimiters) > 1 and b" " in body else dialects


def _are_even(records: Sequence[_Record]) -> bool:
    """Whether there are records, and all have one number of fields, which is above 1."""
    widths = {len(record.fields) for record in records}
    return len(widths) == 1 and widths != {1}


def _read_records(
    text: TextFile, head: bytes, start: int, dialect: Dialect, is_whole: bool
) -> Iterator[_Record]:
    """Yield the first records that are not blank."""
    view, n_records = memoryview(head), 0
    while n_records < _MOST_RECORDS and start < len(head):
        length, state = csv_cuts.whole_records(view[start:], dialect, first=True)
        if not length and (state == csv_cuts.QUOTED or not is_whole):
            return
        stop = start + length if length else len(head)
        if raw := head[start:stop].rstrip(b"\r\n"):
            fields = split_fields(_decode(text, raw, is_first=not n_records), dialect)
            if any(fields):
                n_records += 1
                yield _Record(fields, start, stop)
        start = stop


def _decode(text: TextFile, line: bytes, *, is_first: bool) -> str:
    """Return a line as text. A later fault is left to the pass that can number its row."""
    if is_first and re.search(rb"[\0-\x08]", line) and not text.file.options.delimiter:
        raise DataError(f"{text.file.name} is not a table: it holds binary data of no known format")
    try:
        return text.decode(line)[0].decode()
    except UnicodeDecodeError as error:
        if is_first:
            raise DataError(
                f"{text.file.name} is not {error.encoding} text; {ENCODING_HINT}"
            ) from None
        return line.decode(errors="replace")


def split_fields(line: str, dialect: Dialect) -> list[str]:
    """Return a record's fields, trimmed. It stops at one more than a table may have."""
    if dialect.is_aligned:
        field = re.compile(r'(?=[^ \t])(?:"((?:[^"]++|"")*+)")?([^ \t]*)')
    elif '"' in line:
        mark, padding = re.escape(dialect.delimiter), " *" * dialect.is_padded
        field = re.compile(rf'(?:{padding}"((?:[^"]++|"")*+)")?([^{mark}]*){mark}')
        line += dialect.delimiter
    else:
        return [text.strip() for text in line.split(dialect.delimiter, MAX_COLUMNS)]
    pairs = (match.groups("") for match in itertools.islice(field.finditer(line), MAX_COLUMNS + 1))
    return [(quoted.replace('""', '"') + rest).strip() for quoted, rest in pairs]


def _count_wanted(record: _Record, wanted: Set[str]) -> int:
    """Count the wanted names in a record, but for numbers, which any row might have."""
    words = [field for field in record.fields if field.strip("0123456789.,-")] if wanted else ()
    return len(wanted & set(map(fold_name, words)))


def _usual_width(records: Sequence[_Record]) -> tuple[int, int]:
    """Return how many records have the most common number of fields above 1, and that number."""
    widths = Counter(len(record.fields) for record in records if len(record.fields) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _rate(records: Sequence[_Record], wanted: Set[str]) -> tuple[int, int]:
    """Score a delimiter's records. The right one finds the wanted names, in rows of one width."""
    n_wanted = max((_count_wanted(record, wanted) for record in records), default=-1)
    return n_wanted, _usual_width(records)[0]


def _is_value(field: str) -> bool:
    return bool(_VALUE.fullmatch(field))


def _has_word_above_values(record: _Record, later: Sequence[_Record]) -> bool:
    for position, field in enumerate(record.fields):
        if not _is_value(field) and field.lower() not in BLANKS:
            cells = (cell for r in later for cell in r.fields[position : position + 1])
            below = [cell for cell in cells if cell.lower() not in BLANKS]
            if 2 * sum(map(_is_value, below)) > len(below):
                return True
    return False


def _looks_like_data(record: _Record, later: Sequence[_Record]) -> bool:
    return any(map(_is_value, record.fields)) and not _has_word_above_values(record, later)


def _find_header(records: Sequence[_Record], wanted: Set[str]) -> int:
    """Return the position of the header. A title above it fills few of the rows' fields."""
    n_usual, width = _usual_width(records)
    rows = [record for record in records if len(record.fields) == width]
    n_used = sum(map(any, zip(*(record.fields for record in rows), strict=True)))

    def is_full(fields: list[str]) -> bool:
        is_filled = 2 * sum(map(bool, fields)) > n_used or not fields[0]
        return n_used <= len(fields) <= width and is_filled

    first = next((i for i, record in enumerate(records) if is_full(record.fields)), 0)
    if 2 * n_usual < len(records) - first:  # One column, whose text has the odd comma.
        first = 0
    elif first and _looks_like_data(records[first], records[first + 1 :]):
        first -= 1
    choices, has_all = [first, *range(first)], _count_wanted(records[first], wanted) == len(wanted)
    # A line further down may be the header, as long as none that is passed over could be a row.
    for i in range(first + 1, len(records)):
        if has_all or _looks_like_data(records[i - 1], records[i:]):
            break
        if _has_word_above_values(records[i], records[i + 1 :]):
            choices += [i] * (not any(map(_is_value, records[i].fields)))
    return max(choices, key=lambda i: _count_wanted(records[i], wanted))


def _has_header(text: TextFile, records: Sequence[_Record], wanted: Set[str]) -> bool:
    """Whether the first record names the columns. If that cannot be told, refuse the file."""
    first, folded = records[0], set(map(fold_name, records[0].fields))
    are_positions = len(first.fields) > 2 and first.fields == list(map(str, range(len(folded))))
    has_word = any(not _is_value(name) for name in wanted & folded)
    has_wanted = has_word or (len(wanted) > 1 and wanted <= folded)
    if has_wanted or are_positions or not _looks_like_data(first, records[1:]):
        return True
    if wanted and all(re.fullmatch(r"f\d+", name) for name in wanted):
        return False
    raise DataError(
        f"{text.file.name} seems to have no header: its first line has values such as "
        f"{next(filter(_is_value, first.fields))[:40]!r}. Pass {name_option('header', False)} to "
        "call the columns f0, f1 and so on, Files(names=[...]) (--names) to name them, "
        f"{name_option('header', True)} if those are names, or Files(skip_rows=N) (--skip-rows) if "
        "the names are further down"
    )


def _lay_out(
    text: TextFile,
    dialect: Dialect,
    records: Sequence[_Record],
    wanted: Set[str],
    *,
    is_given: bool,
) -> CsvLayout:
    """Return the layout of a file whose first records, in this dialect, are these."""
    file, options, notes = text.file.name, text.file.options, []
    blanks = {"?", *(options.missing or ())} - {""}
    masked = [r._replace(fields=["NA" if x in blanks else x for x in r.fields]) for r in records]
    has_header = False if options.header is None and options.names else options.header
    if has_header is not False and options.skip_rows is None:
        at = _find_header(masked, wanted)
        if has_header := has_header or _has_header(text, masked[at:], wanted):
            if at:
                title = next(filter(None, records[0].fields))[:40]
                notes.append(f"{at} line(s) above the header are passed over, from {title!r}")
            records = records[at:]
    elif has_header is None:
        has_header = _has_header(text, masked, wanted)
    first, rows = records[0], records[bool(has_header) :]
    if len(first.fields) > MAX_COLUMNS:  # Those with no name count too.
        check_width(
            file, text.head(first.stop)[first.start :].count(dialect.delimiter.encode()) + 1
        )
    names = first.fields if has_header else list(map(matrix_column_name, range(len(first.fields))))
    if options.names:
        if len(options.names) != len(names):
            raise DataError(f"{file} has {len(names)} columns, but {len(options.names)} names")
        names = list(options.names)
    elif not has_header:
        notes.append("it has no header, so its columns are called f0, f1 and so on")
    fields = [field for row in rows for field in row.fields]
    if len(names) == 1 and not is_given:
        dialect, fields = _for_one_column(dialect, rows)
    elif rows and all(len(r.fields) == len(names) + 1 and not r.fields[-1] for r in rows):
        names = [*names, ""]  # Each row ends with a delimiter.
    values = "\n".join(fields)
    is_doubtful = dialect.delimiter == ";" and _POINT_OR_GROUP.search(values)
    is_plain = not is_doubtful and not _LOCAL.search(_ISO_DATE.sub("", values))
    start = first.stop if has_header else first.start
    return CsvLayout(dialect, tuple(names), start, bool(has_header), is_plain, tuple(notes))


def _for_one_column(dialect: Dialect, rows: Sequence[_Record]) -> tuple[Dialect, list[str]]:
    """Return the dialect and values of a one-column file. Only a number may hold a comma."""
    lines = [dialect.delimiter.join(row.fields) for row in rows]
    numbers = [line for line in lines if re.fullmatch(r"[-+]?[\d.]*\d,\d+", line)]
    has_decimal_commas = numbers and len(numbers) == sum("," in line for line in lines)
    return Dialect(";" if has_decimal_commas else ",", dialect.is_padded), lines
