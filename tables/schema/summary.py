"""The summary of how training read each column, and the warnings that follow from it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow.compute as pc

from ..index import TableIndex
from .column_format import ColumnFormat, fold_case
from .kinds import Kind, Notation
from .label_stats import LabelStats
from .schema import Column, Feature, Schema

#: The most columns in a log's event, names in a line, and lines of notes.
_MOST_LOGGED, _MOST_NAMED, _MOST_LINES = 1000, 8, 8
#: In a smaller table, every value may well be different.
_ROWS_FOR_IDS = 50
_ID_NAME = re.compile(r"(?i:(^|[ _.-])(id|uuid|key|index))$|[a-z]I[dD]$")
_WHOLE = re.compile(r"\s*[-+]?\d+(\.0*)?\s*")
_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_PLURALS = {Kind.TEXT: "categories", Kind.CODE: "categories"}


class Entry(NamedTuple):
    """One column's line of the summary."""

    name: str
    role: str
    #: None for a column that was not read.
    kind: Kind | None
    notes: list[str]


class SchemaSummary:
    """The summary of columns that is printed before training.

    `column_formats` are by source, and `unused` says why each of some columns is not read.
    """

    def __init__(
        self,
        schema: Schema,
        index: TableIndex,
        label_stats: LabelStats,
        column_formats: Mapping[str, Mapping[str, ColumnFormat]],
        unused: Mapping[str, str],
    ) -> None:
        self._schema, self._index, self._label_stats = schema, index, label_stats
        self._column_formats: dict[str, set[ColumnFormat]] = defaultdict(set)
        for by_column in column_formats.values():
            for name, column_format in by_column.items():
                self._column_formats[name].add(column_format)
        self._blanks: dict[str, dict[str, int]] = defaultdict(dict)
        for (name, word), count in sorted(label_stats.blanks.items()):
            self._blanks[name][word] = count
        self._n_rows = index.n_rows
        others = {"weight": [schema.weight], "offset": schema.offsets, "query": [schema.query]}
        self.entries = [self._enter(label, "label") for label in schema.target.labels]
        for role, names in others.items():
            kind = Kind.TEXT if role == "query" else Kind.NUMBER
            self.entries += [self._enter(Column(name, kind), role) for name in filter(None, names)]
        self.entries += [self._enter(feature, "feature") for feature in schema.features]
        self.entries += [Entry(n, "ignored", None, [why] * bool(why)) for n, why in unused.items()]

    def _enter(self, column: Column, role: str) -> Entry:
        name, notes, stats = column.name, list[str](), self._index.stats[column.name]
        for column_format in self._column_formats.get(name, ()):
            notes += _describe(column_format)
        if column.kind is Kind.TIME:
            notations = {seen.notation for seen in stats}
            notes += ["two-digit years, read as 1969 to 2068"] * (Notation.SHORT_YEAR in notations)
        blanks = dict(self._blanks.get(name, {}))
        if "NA" in blanks and isinstance(column, Feature) and "NA" in column.matcher.codes:
            notes.append(f"NA is a code like the others, in {blanks.pop('NA'):,} row(s)")
        if blanks:
            notes.append(f"{', '.join(blanks)} read as missing in {sum(blanks.values()):,} row(s)")
        if any(seen.notation is Notation.AS_TEXT_WITH_SPACES for seen in stats):
            notes += ["numbers, though its type is text"] * (column.kind is Kind.NUMBER)
        if column.kind is Kind.TEXT and {Kind.NUMBER, Kind.TEXT} <= {seen.kind for seen in stats}:
            notes += ["words and numbers, read as categories"] * (role in ("feature", "label"))
        if isinstance(column, Feature):
            if len(column.spellings) > len(set(column.spellings.values())):
                notes.append("some categories are written in several ways")
            notes += ["constant"] * self._is_constant(column) + ["id-like"] * self._is_id(column)
            words = [] if column.vocabulary is None else column.vocabulary[:1000].to_pylist()
            if len(set(map(fold_case, words))) < len(words):
                notes.append("some categories differ only in letter case or spaces, and stay apart")
        return Entry(name, role, column.kind, sorted(set(notes)) if notes else notes)

    def _is_constant(self, feature: Feature) -> bool:
        """Whether it has one value in every row. A model could learn from any gaps."""
        if feature.vocabulary is not None:
            counts = 0, self._label_stats.n_rows
            return len(feature.vocabulary) <= 1 and self._count(feature) in counts
        stats = self._index.stats[feature.name]
        if not stats or stats[0].sole is None:
            return not stats
        is_full = sum(seen.count for seen in stats) == self._n_rows
        return is_full and len({seen.sole for seen in stats}) == 1

    def _count(self, feature: Feature) -> int:
        (counts,) = self._label_stats.counts[feature.name]
        return int(pc.sum(counts.table["count"], min_count=0).as_py())

    def _is_id(self, feature: Feature) -> bool:
        if feature.vocabulary is not None:
            n_words = len(feature.vocabulary)
            return n_words >= _ROWS_FOR_IDS and n_words >= 0.95 * self._count(feature)
        stats = self._index.stats[feature.name]
        ends = [seen.ends for seen in stats if seen.ends]
        if self._n_rows < _ROWS_FOR_IDS or not ends or len(ends) < len(stats):
            return False
        # It numbers the rows, or it is named as an id and has room for one for each row.
        n_values = max(high for _, high in ends) - min(low for low, _ in ends) + 1
        is_named = bool(_ID_NAME.search(feature.name))
        return n_values == self._n_rows or (is_named and n_values > self._n_rows)

    def to_json(self) -> dict[str, Any]:
        """Return the log's event. Of a very wide table, it lists plain features last, or not."""
        entries = self.entries
        if len(entries) > _MOST_LOGGED:
            entries = sorted(entries, key=lambda entry: entry.role == "feature" and not entry.notes)
        columns = [
            {"name": e.name, "role": e.role, "kind": e.kind and str(e.kind), "notes": e.notes}
            for e in entries[:_MOST_LOGGED]
        ]
        return {"columns": columns, "total": len(self.entries), "files": self._note_files("notes")}

    def _note_files(self, attribute: str) -> list[str]:
        by_text = defaultdict(list)
        for source in self._index.sources:
            for text in getattr(source, attribute):
                by_text[text].append(source.name)
        return [
            f"{names[0]}{f' and {len(names) - 1:,} more' * (len(names) > 1)}: {text}"
            for text, names in by_text.items()
        ]

    def to_text(self) -> str:
        by_use, by_note = defaultdict(list), defaultdict(list)
        for entry in self.entries:
            plural = entry.kind and _PLURALS.get(entry.kind, f"{entry.kind}s")
            by_use[plural if entry.role == "feature" else entry.role].append(entry.name)
            for note in entry.notes:
                by_note[note].append(entry.name)
        notes = [f"{_list(names)}: {note}" for note, names in by_note.items()]
        notes = [*self._note_files("notes"), *notes]
        if len(notes) > _MOST_LINES:
            notes[_MOST_LINES:] = [f"and {len(notes) - _MOST_LINES:,} more notes, in the log"]
        uses = (f"{use:<12}{_list(names)}" for use, names in by_use.items())
        return "\n  ".join(["Columns:", *uses, *notes])

    def list_warnings(self) -> Iterator[str]:
        yield from self._note_files("warnings")
        for note, problem in (
            ("constant", "a constant column teaches a model nothing"),
            ("id-like", "an id-like column lets a model learn its rows by heart"),
        ):
            if names := [entry.name for entry in self.entries if note in entry.notes]:
                yield f"{problem}: {_list(names)}; ignore=[{names[0]!r}] (--ignore) leaves it out"
        for feature in self._schema.features:
            numbers = (pair for pair in feature.spellings.items() if _WHOLE.fullmatch(pair[0]))
            trimmed = {spelling.strip(): code for spelling, code in numbers}
            firsts = {code: spelling for spelling, code in reversed(trimmed.items())}
            if other := next((s for s, code in trimmed.items() if firsts[code] != s), None):
                yield (
                    f"column {feature.name!r} has only whole numbers, so spellings such as "
                    f"{firsts[trimmed[other]]!r} and {other!r} are one category"
                )


def _describe(column_format: ColumnFormat) -> Iterator[str]:
    if column_format.decimal == ",":
        yield "decimal comma"
    if column_format.is_grouped:
        yield f"{'points' if column_format.decimal == ',' else 'commas'} between thousands"
    if column_format.date_order:
        yield _ORDERS[column_format.date_order]
    if words := list(filter(None, column_format.missing or ())):
        yield f"{', '.join(words)} read as missing"


def _list(names: Sequence[str]) -> str:
    shown = (name[:40] if name.isprintable() else repr(name[:40]) for name in names[:_MOST_NAMED])
    more = len(names) - _MOST_NAMED
    return ", ".join(shown) + f" and {more:,} more" * (more > 0)
