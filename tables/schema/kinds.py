"""What kind of values a column holds, decided from the stats of all its rows."""

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from ...core.errors import DataError

#: Among numbers, up to this many distinct words are slips, or stand for a missing value.
FEW_WORDS = 4
#: So are any words, if they are a smaller share of the values than this.
_STRAY_SHARE = 0.05


class Kind(enum.StrEnum):
    """The type of a column, as a model sees it."""

    NUMBER = "number"
    BOOLEAN = "boolean"
    #: Dates, times and durations, which are read as seconds.
    TIME = "time"
    TEXT = "text"
    #: Numbers that name categories.
    CODE = "code"
    #: Numbers in one shape for all rows: fixed-size lists, or Arrow's fixed-shape tensors.
    TENSOR = "tensor"
    #: Other nested or opaque values, which cannot be read.
    OTHER = "other"
    #: What looks like a number or a date and cannot be read as one, such as $5 or 13/13/2024.
    LOCAL = "local"

    @property
    def is_categorical(self) -> bool:
        return self in (Kind.TEXT, Kind.CODE)


class Notation(enum.Enum):
    """How a number or a date is written, as far as that bears on the other values of its column."""

    CLEAR = "1234, or 31 Jan 2024"
    POINT = "1.5"
    COMMA = "1,5"
    POINT_GROUPED = "1,234.5"
    COMMA_GROUPED = "1.234,5"
    POINT_OR_GROUP = "1.234"
    COMMA_OR_GROUP = "1,234"
    DAY_FIRST = "31/01/2024"
    MONTH_FIRST = "01/31/2024"
    DAY_OR_MONTH = "01/02/2024"
    SHORT_YEAR = "01/02/24"
    CLOCK = "13:05"
    MONTH = "2024-01"
    AS_TEXT = "numbers in a column whose type is text"
    AS_TEXT_WITH_SPACES = (
        "the same, and values that are only spaces, which kept it from being parsed"
    )


def is_text(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def is_binary(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def kind_of_type(arrow_type: pa.DataType) -> Kind:
    types = pa.types
    if types.is_dictionary(arrow_type):
        kind = kind_of_type(arrow_type.value_type)
        return Kind.CODE if kind is Kind.NUMBER else kind
    if any(test(arrow_type) for test in (types.is_integer, types.is_floating, types.is_decimal)):
        return Kind.NUMBER
    if types.is_boolean(arrow_type):
        return Kind.BOOLEAN
    if types.is_temporal(arrow_type) and not types.is_interval(arrow_type):
        return Kind.TIME
    if is_text(arrow_type) or is_binary(arrow_type) or arrow_type == pa.uuid():
        return Kind.TEXT
    if isinstance(arrow_type, pa.ExtensionType) and arrow_type.extension_name.startswith("pandas."):
        return Kind.TIME if arrow_type.extension_name == "pandas.period" else Kind.TEXT
    return Kind.TENSOR if find_shape(arrow_type) else Kind.OTHER


def find_shape(arrow_type: pa.DataType) -> tuple[int, ...]:
    """Return the shape of a tensor column's values, or () for any other type."""
    shape: list[int] = []
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        order = arrow_type.permutation or []
        shape = arrow_type.shape if order == sorted(order) else []
        arrow_type = arrow_type.value_type
    while pa.types.is_fixed_size_list(arrow_type):
        shape, arrow_type = [*shape, arrow_type.list_size], arrow_type.value_type
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    return tuple(shape) if all(shape) and any(test(arrow_type) for test in tests) else ()


@dataclass(frozen=True)
class ColumnStats:
    """What is known of the `count` values of one kind in one column of a chunk.

    In a CSV file, `row` and `value` give the first of them. In a typed file, `value` names the
    column's type and `row` is None.
    """

    kind: Kind
    count: int
    source: str
    value: str
    row: int | None = None
    #: Whether the type is a floating-point one. Class labels are given back as floats if so.
    floats: bool = False
    shape: tuple[int, ...] = ()
    notation: Notation = Notation.CLEAR
    #: The one value that they all have, if that is known.
    sole: str | None = None
    #: The least and the greatest, if they are known to be whole numbers.
    ends: tuple[float, float] | None = None
    #: Their sum, if they are plain numbers in a text file.
    total: float = 0.0
    #: Some distinct ones, if they are words in a text file: all, or one more than `FEW_WORDS`.
    words: frozenset[str] = frozenset()

    def with_range(self, low: float | None, high: float | None, *, is_whole: bool) -> "ColumnStats":
        if low is None or high is None:
            return self
        sole = repr(float(low)).removesuffix(".0") if low == high else None
        return replace(self, sole=sole, ends=(low, high) if is_whole else None)

    def locate(self, column: str) -> str:
        return f"{self.source}, column {column!r}, row {(self.row or 0) + 1}: {self.value!r}"

    def describe(self) -> str:
        if self.row is None:
            return f"{self.value} in {self.source}"
        return f"{self.kind} in {self.source} (row {self.row + 1}: {self.value!r})"


def profile_type(source: str, arrow_type: pa.DataType, count: int) -> list[ColumnStats]:
    """Return the stats of a typed column that has `count` values."""
    if count == 0 or pa.types.is_null(arrow_type):
        return []
    floats = pa.types.is_floating(getattr(arrow_type, "value_type", arrow_type))
    kind, shape = kind_of_type(arrow_type), find_shape(arrow_type)
    return [ColumnStats(kind, count, source, str(arrow_type), floats=floats, shape=shape)]


def infer_kind(
    name: str, stats: Sequence[ColumnStats], *, categorical: bool, is_label: bool = False
) -> Kind:
    """Return the column's kind, or raise an error that shows the values that disagree.

    `categorical` says that the user declared it so. A column with no values holds numbers.
    """
    if len(stats) == 1 and stats[0].kind is Kind.NUMBER and not categorical:
        return Kind.NUMBER  # A sparse table may have millions of these.
    stats = stats if categorical else _reread_by_neighbours(stats)
    counts: Counter[Kind] = Counter()
    firsts: dict[Kind, ColumnStats] = {}
    for seen in stats:
        counts[seen.kind] += seen.count
        firsts.setdefault(seen.kind, seen)
    if other := firsts.get(Kind.OTHER):
        advice = ", or for a network make it a fixed-size list of numbers, or name it in raw" * (
            "list" in other.value
        )
        raise DataError(
            f"column {name!r} is {other.describe()}, which cannot be read; "
            f"leave it out with ignore=[{name!r}] (--ignore){advice}"
        )
    if tensor := firsts.get(Kind.TENSOR):
        if other := next((s for s in stats if s.shape != tensor.shape), None):
            raise DataError(f"column {name!r} is {tensor.describe()} but {other.describe()}")
        if categorical or is_label:
            role = "the label" if is_label else "categorical"
            raise DataError(f"column {name!r} is {tensor.describe()}, so it cannot be {role}")
    if categorical and counts.keys() != {Kind.BOOLEAN}:
        # Codes in CSV are text, since 250.1 and 250.10 may be two diagnoses.
        is_raw_text = not is_label and all(seen.row is not None for seen in stats)
        is_numeric = counts.keys() <= {Kind.NUMBER, Kind.CODE}
        return Kind.CODE if is_numeric and not is_raw_text else Kind.TEXT
    remedy = f"correct that, or read it as categories with categorical=[{name!r}] (--categorical)"
    text_share, words = (
        counts[Kind.TEXT] / (counts.total() or 1),
        {w for s in stats for w in s.words},
    )
    has_many_words = len(words) > FEW_WORDS and text_share >= _STRAY_SHARE
    are_codes = text_share > 0.5 or (has_many_words and counts[Kind.TEXT] > counts[Kind.LOCAL])
    if Kind.LOCAL in counts and not are_codes:
        raise DataError(
            f"{firsts[Kind.LOCAL].locate(name)} looks like a number or a date that cannot be "
            "read: a number takes no unit, currency, brackets or sign after it, and a date needs a "
            f"day, a month and a year; {remedy}"
        )
    if len(counts) <= 1:
        return next(iter(counts), Kind.NUMBER)
    if are_codes and not any(s.row is None and s.kind is not Kind.TEXT for s in stats):
        return Kind.TEXT  # Codes such as A1, B2 and 33 are all text, however the files are cut.
    if disagreement := _find_disagreeing_files(stats):
        one, other = disagreement
        raise DataError(f"column {name!r} is {one.describe()} but {other.describe()}; {remedy}")
    if are_codes:
        return Kind.TEXT
    usual = max((kind for kind in counts if kind is not Kind.TEXT), key=counts.__getitem__)
    stray = next(seen for kind, seen in firsts.items() if kind is not usual)
    raise DataError(
        f"{stray.locate(name)} is not a {usual}, unlike {counts[usual]:,} of the column's "
        f"{counts.total():,} values; {remedy}{advise_missing(stray.value)}"
    )


def advise_missing(value: str) -> str:
    return f"; if it means that the value is missing, pass Files(missing=[{value!r}]) (--missing)"


def _reread_by_neighbours(stats: Sequence[ColumnStats]) -> Sequence[ColumnStats]:
    """Return the stats with those kinds changed that only the whole column can settle."""
    notations = {seen.notation for seen in stats}
    as_text = Notation.AS_TEXT, Notation.AS_TEXT_WITH_SPACES
    if Notation.AS_TEXT_WITH_SPACES in notations and all(
        seen.notation in as_text or seen.kind is Kind.NUMBER for seen in stats
    ):
        return [replace(seen, kind=Kind.NUMBER) for seen in stats]
    if Notation.MONTH in notations and any(word[0].isdigit() for s in stats for word in s.words):
        # Beside 2012-13, 2011-12 is no month.
        return [replace(s, kind=Kind.TEXT) if s.notation is Notation.MONTH else s for s in stats]
    return stats


def _find_disagreeing_files(stats: Sequence[ColumnStats]) -> tuple[ColumnStats, ColumnStats] | None:
    """Return the stats of two files that each hold one kind, but not the same one."""
    by_source: dict[str, dict[Kind, ColumnStats]] = {}
    for seen in stats:
        by_source.setdefault(seen.source, {}).setdefault(seen.kind, seen)
    pure = [next(iter(kinds.values())) for kinds in by_source.values() if len(kinds) == 1]
    return next(((pure[0], other) for other in pure if other.kind is not pure[0].kind), None)
