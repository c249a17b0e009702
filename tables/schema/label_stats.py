"""The counts of a table's labels and categories, and the columns that they are counted from."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa

from ...core.errors import DataError
from ...core.tensors import Parcel
from ..limits import MAX_CLASSES
from ..shards.row_split import RowSplit
from .schema import Column, Target

#: Several spellings of a class may be counted before they are found to be one.
MOST_LABELS = 4 * MAX_CLASSES


class LabelRange(NamedTuple):
    """The labels that an objective takes, with both ends, and how an error describes them."""

    low: float
    high: float
    description: str
    takes_infinity: bool = False


@dataclass(frozen=True)
class TargetColumns:
    """The columns that `Shard.scan_labels` reads, and the rules by which it keeps a row."""

    labels: tuple[Column, ...]
    weight: str | None = None
    offsets: tuple[str, ...] = ()
    query: str | None = None
    label_range: LabelRange | None = None
    drop_missing_labels: bool = False
    #: The columns whose values are counted for a vocabulary.
    categorical: tuple[Column, ...] = ()
    #: For a table other than the training one: the target that its labels must fit.
    target: Target | None = None
    rows: RowSplit | None = None

    def list_columns(self) -> list[str]:
        others = (name for name in (self.weight, *self.offsets, self.query) if name is not None)
        return [*(column.name for column in (*self.labels, *self.categorical)), *others]


@dataclass(frozen=True)
class LabelStats:
    """Counts over the rows that are used: those with a label, and a weight above 0."""

    n_rows: int = 0
    n_unlabelled: int = 0
    #: The rows of each distinct label, or None once there are more than `MOST_LABELS`. While the
    #: classes are being learned, held-out rows count here too.
    labels: Counter[str | float] | None = field(default_factory=Counter)
    #: For each categorical column, tables of `value` and `count`. A value may be in several.
    counts: dict[str, list[Parcel]] = field(default_factory=dict)
    #: By categorical column and word, the values such as NA that were taken for missing.
    blanks: Counter[tuple[str, str]] = field(default_factory=Counter)
    #: How the labels were written, if they are numbers in a text file and `labels` is not None.
    spellings: frozenset[str] = frozenset()

    def check(self, table: str) -> list[str]:
        """Refuse a table in which no row counts. Otherwise return what to warn of."""
        if not self.n_rows:
            raise DataError(f"{table} has no row with a label and a weight above 0")
        if self.n_unlabelled:
            return [f"dropped {self.n_unlabelled:,} rows of {table} that have no label"]
        return []


def merge_label_stats(parts: Iterable[LabelStats]) -> LabelStats:
    total = LabelStats()
    counts: dict[str, list[Parcel]] = defaultdict(list)
    for part in parts:
        labels = None if total.labels is None or part.labels is None else total.labels + part.labels
        is_few = labels is not None and len(labels) <= MOST_LABELS
        total = LabelStats(
            total.n_rows + part.n_rows,
            total.n_unlabelled + part.n_unlabelled,
            labels if is_few else None,
            blanks=total.blanks + part.blanks,
            spellings=total.spellings | part.spellings if is_few else frozenset(),
        )
        for name, tables in part.counts.items():
            counts[name] += tables
    return replace(total, counts={name: [_total(tables)] for name, tables in counts.items()})


def _total(parcels: Sequence[Parcel]) -> Parcel:
    table = pa.concat_tables(parcel.table for parcel in parcels)
    sums = table.group_by("value", use_threads=False).aggregate([("count", "sum")])
    return Parcel(pa.table({"value": sums["value"], "count": sums["count_sum"]}))
