"""Formulas: the features that `Auto` derives from a table's columns.

Each is written once, in ops that NumPy and ONNX both have and that round alike in both.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....core.cpu.jit import Array, Floats
from ....tables.schema.kinds import Kind
from ....tables.schema.schema import Feature

PAIR_OPS = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div"}
CALENDAR_OPS = "hour", "weekday", "day", "month", "yearday"
#: These look a statistic of the training rows up by their input, which is a "key".
STATISTIC_OPS = "count", "mean"
#: A key is a hash below this prime. Its products with `_MULTIPLIER` are exact in float64.
_N_KEYS, _MULTIPLIER = 67_108_859.0, 41_475_557.0
#: Values that agree to this many parts of 1 have one key.
_KEY_RESOLUTION = 1000.0
_UFUNCS: dict[str, Callable[..., Array]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Floor": np.floor,
    "Less": np.less, "Abs": np.abs, "Where": np.where,
}  # fmt: skip


class Formula(NamedTuple):
    """A column of the table, or an op on other formulas."""

    op: str
    inputs: tuple["Formula", ...] = ()
    #: A column's position, a factor for a pair's second input, or the output that a mean is of.
    number: float = 0

    @classmethod
    def column(cls, position: int) -> "Formula":
        return cls("column", (), position)

    @classmethod
    def restore(cls, stored: Sequence[Any]) -> "Formula":
        """Undo JSON's turning it into lists. Raises `ValueError` if it is no formula."""
        op, inputs, number = stored
        formula = cls(op, tuple(map(cls.restore, inputs)), number + 0)
        n_inputs = {"column": 0, "key": max(len(inputs), 1)}
        n_inputs |= dict.fromkeys(PAIR_OPS, 2) | dict.fromkeys(CALENDAR_OPS + STATISTIC_OPS, 1)
        if n_inputs.get(op) != len(inputs):
            raise ValueError("its formulas are not valid")
        return formula

    def list_columns(self) -> list[int]:
        """Return the positions of the columns that it is made from."""
        if self.op == "column":
            return [int(self.number)]
        return sorted({i for formula in self.inputs for i in formula.list_columns()})

    def count_categories(self, features: Sequence[Feature]) -> int:
        """Return the size of its vocabulary, if it is a column of categories, and else 0."""
        return len(features[int(self.number)].vocabulary or ()) if self.op == "column" else 0

    def describe(self, features: Sequence[Feature]) -> str:
        inputs = [formula.describe(features) for formula in self.inputs]
        if self.op == "column":
            return features[int(self.number)].name
        if self.op in PAIR_OPS:
            factor = "" if self.number == 1 else f"{self.number:.3g} * "
            return f"{inputs[0]} {self.op} {factor}{inputs[1]}"
        if self.op == "key":
            return ", ".join(inputs)
        output = f"[{self.number}]" if self.number else ""
        return f"{self.op}{output}({inputs[0]})"


def list_features(formulas: Sequence[Formula], columns: Sequence[Feature]) -> tuple[Feature, ...]:
    """Return what a model is told of each formula. Their names differ."""
    features, names = [], {column.name for column in columns}
    for formula in formulas:
        if formula.op == "column":
            features.append(columns[int(formula.number)])
            continue
        name = formula.describe(columns)
        while name in names:
            name += "'"
        names.add(name)
        features.append(Feature(name, Kind.NUMBER))
    return tuple(features)


class Evaluator:
    """Computes formulas, each once, for one block of rows.

    `apply(op, *inputs)` does an ONNX op, `read(position)` gives a column with NaN for missing and
    codes for categories, and `look_up(formula, keys)` gives a statistic.
    """

    def __init__(
        self,
        apply: Callable[..., Any],
        read: Callable[[int], Any],
        look_up: Callable[[Formula, Any], Any],
    ) -> None:
        self._apply, self._read, self._look_up = apply, read, look_up
        self._known: dict[Formula, Any] = {}

    @classmethod
    def on_arrays(
        cls, columns: Mapping[int, Floats] | Array, look_up: Callable[[Formula, Floats], Floats]
    ) -> "Evaluator":
        return cls(lambda op, *inputs: _UFUNCS[op](*inputs), columns.__getitem__, look_up)

    def compute(self, formula: Formula) -> Any:
        return self.compute_all([formula])[0]

    def compute_all(self, formulas: Sequence[Formula]) -> list[Any]:
        with np.errstate(all="ignore"):
            return list(map(self._recall, formulas))

    def _recall(self, formula: Formula) -> Any:
        if (value := self._known.get(formula)) is None:
            value = self._compute(formula, *map(self._recall, formula.inputs))
            self._known[formula] = value
        return value

    def _compute(self, formula: Formula, *inputs: Any) -> Any:
        op, _, number = formula
        if op == "column":
            return self._read(int(number))
        if op in PAIR_OPS:
            second = inputs[1] if number == 1 else self._apply("Mul", inputs[1], float(number))
            return self._apply(PAIR_OPS[op], inputs[0], second)
        if op == "key":
            return functools.reduce(self._extend_key, inputs, 1.0)
        if op in STATISTIC_OPS:
            return self._look_up(formula, inputs[0])
        return self._find_calendar_part(op, inputs[0])

    def _extend_key(self, key: Any, value: Any) -> Any:
        """Hash one more value into a key. A missing or enormous one counts as one value."""
        apply = self._apply
        whole = apply("Floor", apply("Add", apply("Mul", value, _KEY_RESOLUTION), 0.5))
        whole = apply("Where", apply("Less", apply("Abs", whole), 2.0**52), whole, -_MULTIPLIER)
        return self._remainder(apply("Add", apply("Mul", key, _MULTIPLIER), whole), _N_KEYS)

    def _find_calendar_part(self, part: str, seconds: Any) -> Any:
        """Return a part of a time in UTC. Hours have fractions, and all the parts count from 0.

        Years are counted from 1 March, which puts the leap day last.
        """
        apply = self._apply
        if part == "hour":
            return apply("Div", self._remainder(seconds, 86400), 3600.0)
        days = self._quotient(seconds, 86400)
        if part == "weekday":  # 1 January 1970 was a Thursday.
            return self._remainder(apply("Add", days, 3.0), 7)
        days = apply("Add", days, 719_468.0)  # Since 1 March of the year 0.
        for days_in_four in (146_097, 1461):  # Take off the whole centuries, and then the years.
            days = self._quotient(self._remainder(self._line(days, 4, 3), days_in_four), 4)
        if part == "yearday":
            return self._remainder(apply("Add", days, 60.0), 366)
        fifths = self._line(days, 5, 2)  # Any five months from March on have 153 days.
        if part == "day":
            return self._quotient(self._remainder(fifths, 153), 5)
        return self._remainder(apply("Add", self._quotient(fifths, 153), 2.0), 12)

    def _line(self, x: Any, slope: float, intercept: float) -> Any:
        return self._apply("Add", self._apply("Mul", x, float(slope)), float(intercept))

    def _quotient(self, x: Any, divisor: float) -> Any:
        return self._apply("Floor", self._apply("Div", x, float(divisor)))

    def _remainder(self, x: Any, divisor: float) -> Any:
        return self._apply("Sub", x, self._apply("Mul", self._quotient(x, divisor), float(divisor)))
