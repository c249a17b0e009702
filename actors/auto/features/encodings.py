"""The features that are made from one column: parts of a time, and statistics of a category."""

from collections.abc import Sequence

import numpy as np

from ....tables.schema.kinds import Kind
from ....tables.schema.schema import Schema
from .formulas import CALENDAR_OPS, Formula
from .rows import Rows

#: Trees do well enough on a column with fewer categories than the first. With more than the second,
#: they would overfit the categories themselves if they had their means too.
_FEW_CATEGORIES, _MANY_CATEGORIES = 8, 64
#: Only so many outputs get means.
MOST_OUTPUTS = 8


def list_calendar_parts(rows: Rows) -> list[Formula]:
    """Return those parts of the times that vary."""
    times = [i for i, feature in enumerate(rows.schema.features) if feature.kind is Kind.TIME]
    parts = [Formula(op, (Formula.column(i),)) for i in times for op in CALENDAR_OPS]
    values = rows.read(parts, None) if parts else np.empty((0, 0))
    return [f for f, x in zip(parts, values, strict=True) if np.fmin.reduce(x) < np.fmax.reduce(x)]


def encode_categories(
    formulas: Sequence[Formula], schema: Schema, *, replaces_all: bool
) -> list[Formula]:
    """Return these with means and counts of their categories, which replace those with many."""
    kept, added, most_kept = [], [], _FEW_CATEGORIES - 1 if replaces_all else _MANY_CATEGORIES
    for formula in formulas:
        n_categories = formula.count_categories(schema.features)
        kept += [formula] * (n_categories <= most_kept)
        added += describe_key([formula], schema) * (n_categories >= _FEW_CATEGORIES)
    return kept + added


def describe_key(parts: Sequence[Formula], schema: Schema) -> list[Formula]:
    """Return the count and the means of the rows that agree in all these parts."""
    key, n_outputs = Formula("key", tuple(parts)), min(schema.target.n_outputs, MOST_OUTPUTS)
    return [Formula("count", (key,)), *(Formula("mean", (key,), k) for k in range(n_outputs))]
