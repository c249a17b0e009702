"""Settling how each file spells each column: from the user's word, a model's, and the evidence.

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
from .kinds import ColumnStats, Form, Kind

#: By source, then by column. A column that is not listed is `PLAIN`.
Spellings: TypeAlias = dict[str, dict[str, ColumnFormat]]
_Value = TypeVar("_Value")

_MARKS = {Form.POINT: ".", Form.POINT_GROUPED: ".", Form.COMMA: ",", Form.COMMA_GROUPED: ","}
#: The decimal mark that each doubtful form has, if it has any.
_DOUBTS = {Form.POINT_OR_GROUP: ".", Form.COMMA_OR_GROUP: ","}
_ORDERS = {Form.DAY_FIRST: "dmy", Form.MONTH_FIRST: "mdy"}
_OTHER = {".": ",", ",": "."}


def settle(
    sources: Sequence[Source],
    sightings: Mapping[str, Sequence[ColumnStats]],
    kinds: Mapping[str, Kind],
    trained: Mapping[str, ColumnFormat],
) -> Spellings:
    evidence = _Evidence(sightings, kinds, trained)
    settled: Spellings = {}
    for source in sources:
        reading, own = source.reading, {}
        names = {*trained, *evidence.forms[source.name]} if reading == ReadOptions() else kinds
        for name in filter(kinds.__contains__, sorted(names)):
            spelling = trained.get(name, PLAIN)
            if reading.missing is not None:
                spelling = replace(spelling, missing=tuple(reading.missing))
            if kinds[name] is Kind.NUMBER and not spelling.is_empty:
                spelling = evidence.settle_number(source, name, spelling)
            elif kinds[name] is Kind.TIME:
                spelling = evidence.settle_time(source, name, spelling)
            if spelling != PLAIN:
                own[name] = spelling
        settled[source.name] = own
    return settled


def summarize(settled: Spellings) -> dict[str, ColumnFormat]:
    """Return what a model keeps: for each column, that on which the files agree."""
    by_column: dict[str, list[ColumnFormat]] = defaultdict(list)
    for own in settled.values():
        for name, spelling in own.items():
            by_column[name].append(spelling)
    summary = {}
    for name, all_own in by_column.items():
        decimal = _agreed(s.decimal for s in all_own)
        is_grouped = decimal is not None and any(s.is_grouped for s in all_own)
        lists = [s.missing for s in all_own if s.missing is not None]
        missing = tuple(dict.fromkeys(word for words in lists for word in words)) if lists else None
        summary[name] = ColumnFormat(
            decimal, is_grouped, _agreed(s.date_order for s in all_own), missing
        )
    return summary


def _agreed(values: Iterable[_Value | None]) -> _Value | None:
    distinct = {value for value in values if value is not None}
    return distinct.pop() if len(distinct) == 1 else None


class _Evidence:
    def __init__(
        self,
        sightings: Mapping[str, Sequence[ColumnStats]],
        kinds: Mapping[str, Kind],
        trained: Mapping[str, ColumnFormat],
    ) -> None:
        #: By source and column, the first value of each form that says something.
        self.forms: dict[str, dict[str, dict[Form, ColumnStats]]] = defaultdict(dict)
        #: The decimal marks and date orders that are proved in each column, in any file.
        self._of_column: dict[str, set[str]] = defaultdict(set)
        #: The decimal marks that are proved in each file, in any column.
        self._of_source: dict[str, set[str]] = defaultdict(set)
        #: The files that prove another mark than training had, so were saved in another way.
        self._foreign: set[str] = set()
        for name, own in sightings.items():
            for seen in own:
                is_mute = seen.form is Form.CLEAR and seen.kind is not Kind.TIME
                if is_mute or seen.row is None or seen.kind is not kinds.get(name):
                    continue
                self.forms[seen.source].setdefault(name, {}).setdefault(seen.form, seen)
                if order := _ORDERS.get(seen.form):
                    self._of_column[name].add(order)
                if mark := _MARKS.get(seen.form):
                    self._of_column[name].add(mark)
                    self._of_source[seen.source].add(mark)
                    if trained.get(name, PLAIN).decimal == _OTHER[mark]:
                        self._foreign.add(seen.source)
        self._of_table = set[str]().union(*self._of_source.values())

    def settle_number(self, source: Source, name: str, trained: ColumnFormat) -> ColumnFormat:
        reading, forms = source.reading, self.forms[source.name].get(name, {})
        if mark := reading.decimal or _OTHER.get(reading.thousands or ""):
            return replace(trained, decimal=mark, is_grouped=reading.thousands not in (" ", "'"))
        # With spaces between thousands, a point or a comma can only be the decimal mark.
        proofs = _MARKS | _DOUBTS if reading.thousands else _MARKS
        proved = {proofs[form]: seen for form, seen in forms.items() if form in proofs}
        doubts = {_DOUBTS[form]: seen for form, seen in forms.items() if form in _DOUBTS}
        if len(proved) > 1:
            _refuse_both(name, proved["."], "a decimal point", proved[","], "a decimal comma")
        if not proved and not doubts:
            return trained
        mark = next(iter(proved), None) or self._infer_mark(source, name, doubts, trained)
        is_grouped = _OTHER[mark] in doubts or bool(
            forms.keys() & {Form.POINT_GROUPED, Form.COMMA_GROUPED}
        )
        return replace(trained, decimal=mark, is_grouped=is_grouped)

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
        if (mark := _agreed(marks)) and not (
            mark == "," and only_points and source.delimiter == ","
        ):
            return mark
        mark, seen = next(iter(doubts.items()))
        raise DataError(
            f"{seen.locate(name)} can have a decimal mark or a mark between thousands, and no "
            f"other value shows which; pass {name_option('decimal', mark)} or "
            f"{name_option('thousands', mark)}"
        )

    def settle_time(self, source: Source, name: str, trained: ColumnFormat) -> ColumnFormat:
        forms = self.forms[source.name].get(name, {})
        if Form.CLOCK in forms and len(forms) > 1:
            date = next(seen for form, seen in forms.items() if form is not Form.CLOCK)
            _refuse_both(name, forms[Form.CLOCK], "only a time of day", date, "a date")
        if order := source.reading.date_order or trained.date_order:
            return replace(trained, date_order=order)
        if seen := forms.get(Form.SHORT_YEAR):
            _refuse_order(source, name, seen, "which part is the year", "mdy or ymd")
        proved = {_ORDERS[form]: seen for form, seen in forms.items() if form in _ORDERS}
        if len(proved) > 1:
            _refuse_both(name, proved["dmy"], "the day first", proved["mdy"], "the month first")
        order = _agreed(proved or self._of_column[name])
        if order is None and (seen := forms.get(Form.DAY_OR_MONTH)):
            _refuse_order(source, name, seen, "whether the day or the month comes first", "mdy")
        return replace(trained, date_order=order)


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
