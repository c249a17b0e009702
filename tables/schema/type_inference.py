"""Inferring each column's format in each file: from the options, a model, and the values.

Nothing is guessed. 1,234 and 01/02/2024 are read only if something else shows what they mean.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NoReturn, TypeAlias, TypeVar

from ...core.errors import DataError
from ..formats.chunks import Source
from ..formats.read_options import ReadOptions, name_option
from .column_format import PLAIN, ColumnFormat
from .kinds import ColumnStats, Kind, Notation

#: By source, then by column. A column that is not listed is `PLAIN`.
SourceFormats: TypeAlias = dict[str, dict[str, ColumnFormat]]
_Value = TypeVar("_Value")

_MARKS = {
    Notation.POINT: ".",
    Notation.POINT_GROUPED: ".",
    Notation.COMMA: ",",
    Notation.COMMA_GROUPED: ",",
}
#: The decimal mark that each doubtful form has, if it has any.
_DOUBTS = {Notation.POINT_OR_GROUP: ".", Notation.COMMA_OR_GROUP: ","}
_ORDERS = {Notation.DAY_FIRST: "dmy", Notation.MONTH_FIRST: "mdy"}
_OTHER = {".": ",", ",": "."}


def infer_formats(
    sources: Sequence[Source],
    stats: Mapping[str, Sequence[ColumnStats]],
    kinds: Mapping[str, Kind],
    trained: Mapping[str, ColumnFormat],
) -> SourceFormats:
    """Return the formats by source. `trained` has those of a model that reads the table."""
    evidence = _Evidence(stats, kinds, trained)
    inferred: SourceFormats = {}
    for source in sources:
        options, by_column = source.options, {}
        names = {*trained, *evidence.notations[source.name]} if options == ReadOptions() else kinds
        for name in filter(kinds.__contains__, sorted(names)):
            column_format = trained.get(name, PLAIN)
            if options.missing is not None:
                column_format = replace(column_format, missing=tuple(options.missing))
            if kinds[name] is Kind.NUMBER and not column_format.is_empty:
                column_format = evidence.infer_number_format(source, name, column_format)
            elif kinds[name] is Kind.TIME:
                column_format = evidence.infer_time_format(source, name, column_format)
            if column_format != PLAIN:
                by_column[name] = column_format
        inferred[source.name] = by_column
    return inferred


def merge_formats(inferred: SourceFormats) -> dict[str, ColumnFormat]:
    """Return what a model keeps: for each column, that on which the files agree."""
    by_column: dict[str, list[ColumnFormat]] = defaultdict(list)
    for of_source in inferred.values():
        for name, column_format in of_source.items():
            by_column[name].append(column_format)
    summary = {}
    for name, listed in by_column.items():
        decimal = _unanimous(s.decimal for s in listed)
        is_grouped = decimal is not None and any(s.is_grouped for s in listed)
        lists = [s.missing for s in listed if s.missing is not None]
        missing = tuple(dict.fromkeys(word for words in lists for word in words)) if lists else None
        order = _unanimous(s.date_order for s in listed)
        summary[name] = ColumnFormat(decimal, is_grouped, order, missing)
    return summary


def _unanimous(values: Iterable[_Value | None]) -> _Value | None:
    distinct = {value for value in values if value is not None}
    return distinct.pop() if len(distinct) == 1 else None


class _Evidence:
    """What the values of a table show of its decimal marks and date orders."""

    def __init__(
        self,
        stats: Mapping[str, Sequence[ColumnStats]],
        kinds: Mapping[str, Kind],
        trained: Mapping[str, ColumnFormat],
    ) -> None:
        #: By source and column, the first value of each form that says something.
        self.notations: dict[str, dict[str, dict[Notation, ColumnStats]]] = defaultdict(dict)
        #: The decimal marks and date orders that are proved in each column, in any file.
        self._of_column: dict[str, set[str]] = defaultdict(set)
        #: The decimal marks that are proved in each file, in any column.
        self._of_source: dict[str, set[str]] = defaultdict(set)
        #: The files that prove another mark than training had, so were saved in another way.
        self._foreign: set[str] = set()
        for name, listed in stats.items():
            for seen in listed:
                shows_nothing = seen.notation is Notation.CLEAR and seen.kind is not Kind.TIME
                if shows_nothing or seen.row is None or seen.kind is not kinds.get(name):
                    continue
                self.notations[seen.source].setdefault(name, {}).setdefault(seen.notation, seen)
                if order := _ORDERS.get(seen.notation):
                    self._of_column[name].add(order)
                if mark := _MARKS.get(seen.notation):
                    self._of_column[name].add(mark)
                    self._of_source[seen.source].add(mark)
                    if trained.get(name, PLAIN).decimal == _OTHER[mark]:
                        self._foreign.add(seen.source)
        self._of_table = set[str]().union(*self._of_source.values())

    def infer_number_format(self, source: Source, name: str, trained: ColumnFormat) -> ColumnFormat:
        """Return a column's decimal mark and grouping in one source, or refuse it."""
        options, notations = source.options, self.notations[source.name].get(name, {})
        if mark := options.decimal or _OTHER.get(options.thousands or ""):
            return replace(trained, decimal=mark, is_grouped=options.thousands not in (" ", "'"))
        # With spaces between thousands, a point or a comma can only be the decimal mark.
        proofs = _MARKS | _DOUBTS if options.thousands else _MARKS
        proved, doubts = _interpret(notations, proofs), _interpret(notations, _DOUBTS)
        if len(proved) > 1:
            _refuse_both(name, proved["."], "a decimal point", proved[","], "a decimal comma")
        if not proved and not doubts:
            return trained
        mark = next(iter(proved), None) or self._infer_mark(source, name, doubts, trained)
        has_groups = Notation.POINT_GROUPED in notations or Notation.COMMA_GROUPED in notations
        return replace(trained, decimal=mark, is_grouped=has_groups or _OTHER[mark] in doubts)

    def _infer_mark(
        self, source: Source, name: str, doubts: Mapping[str, ColumnStats], trained: ColumnFormat
    ) -> str:
        """Return the decimal mark of a column whose values all read either way."""
        is_explained = trained.is_grouped or doubts.keys() == {trained.decimal}
        if trained.decimal and is_explained and source.name not in self._foreign:
            return trained.decimal
        marks = (self._of_source[source.name] | self._of_column[name]) or self._of_table
        only_points = doubts.keys() == {"."}
        if only_points and not marks and source.delimiter != ";" and trained.decimal != ",":
            return "."  # Those who write 1.234 for a thousand put semicolons between fields.
        mark = _unanimous(marks)
        if mark and not (mark == "," and only_points and source.delimiter == ","):
            return mark
        mark, seen = next(iter(doubts.items()))
        raise DataError(
            f"{seen.locate(name)} can have a decimal mark or a mark between thousands, and no "
            f"other value shows which; pass {name_option('decimal', mark)} or "
            f"{name_option('thousands', mark)}"
        )

    def infer_time_format(self, source: Source, name: str, trained: ColumnFormat) -> ColumnFormat:
        """Return a column's order of day and month in one source, or refuse it."""
        notations = self.notations[source.name].get(name, {})
        if Notation.CLOCK in notations and len(notations) > 1:
            date = next(seen for form, seen in notations.items() if form is not Notation.CLOCK)
            _refuse_both(name, notations[Notation.CLOCK], "only a time of day", date, "a date")
        if order := source.options.date_order or trained.date_order:
            return replace(trained, date_order=order)
        if seen := notations.get(Notation.SHORT_YEAR):
            _refuse_order(source, name, seen, "which part is the year", "mdy or ymd")
        if len(proved := _interpret(notations, _ORDERS)) > 1:
            _refuse_both(name, proved["dmy"], "the day first", proved["mdy"], "the month first")
        order = _unanimous(proved or self._of_column[name])
        if order is None and (seen := notations.get(Notation.DAY_OR_MONTH)):
            _refuse_order(source, name, seen, "whether the day or the month comes first", "mdy")
        return replace(trained, date_order=order)


def _interpret(
    notations: Mapping[Notation, ColumnStats], meanings: Mapping[Notation, str]
) -> dict[str, ColumnStats]:
    """Return each mark or order that these notations mean, with a value that shows it."""
    return {meanings[form]: seen for form, seen in notations.items() if form in meanings}


def _refuse_both(
    name: str, one: ColumnStats, has: str, other: ColumnStats, other_has: str
) -> NoReturn:
    raise DataError(
        f"{one.locate(name)} has {has}, but {other.value!r} in row {(other.row or 0) + 1} has "
        f"{other_has}; correct one, or use categorical=[{name!r}] (--categorical)"
    )


def _refuse_order(
    source: Source, name: str, seen: ColumnStats, doubt: str, others: str
) -> NoReturn:
    remedy = f"pass {name_option('date_order', 'dmy')} or {others}"
    if source.format == "memory":
        remedy = "give the column a type for dates"
    raise DataError(
        f"{seen.locate(name)} looks like a date, but nothing shows {doubt}; {remedy}, or else use "
        f"categorical=[{name!r}] (--categorical)"
    )
