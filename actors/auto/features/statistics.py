"""Target means and counts: what the training rows say of a category, or of a cross of several.

A mean is the Newton step that a key's rows would take from the base score, shrunk towards 0. So it
suits every objective. A training row must not see its own label, so it gets the mean of the rows in
the other folds, and a count that leaves it out. Later rows get those of all the training rows.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from ....accumulators.exchange import Exchange
from ....core.cpu.jit import Array, Bytes, Floats, Floats2, Ints
from ....objectives.base import Derivatives
from ....tables.schema.schema import non_null_schema
from .formulas import STATISTIC_OPS, Formula

N_FOLDS = 8
#: A mean is shrunk as if its key had this many more rows with no gradient.
PRIOR_ROWS = 3
#: Only the most frequent keys are kept, which bounds the memory that a statistic takes.
_MOST_KEYS = 1 << 20
_SCHEMA = non_null_schema(keys=pa.list_(pa.int32()), values=pa.list_(pa.float32()))


class Statistic(NamedTuple):
    """A lookup table from keys to their counts or target means."""

    #: Ascending.
    keys: Array
    #: A column for each key. The first row is for later tables, and any others for the folds.
    values: Array


@dataclass(frozen=True, eq=False)
class Statistics:
    """The table of each "count" and "mean" among some formulas. An unknown key has 0."""

    tables: Mapping[Formula, Statistic]

    @classmethod
    def restore(cls, formulas: Iterable[Formula], table: pa.Table) -> Self:
        """Undo `store`. Raises `ValueError` unless the table fits the formulas."""
        tables = {}
        for formula, keys, values in zip(list_statistics(formulas), *table.columns, strict=True):
            known = tables[formula] = Statistic(
                keys.values.to_numpy(), values.values.to_numpy()[None]
            )
            is_sorted = len(keys) == len(values) > 0 and (np.diff(known.keys) > 0).all()
            if table.schema != _SCHEMA or not is_sorted:
                raise ValueError("its statistics are not valid")
        return cls(tables)

    def store(self, formulas: Iterable[Formula]) -> pa.Table:
        tables = [self.tables[formula] for formula in list_statistics(formulas)]
        return pa.table([[t.keys for t in tables], [t.values[0] for t in tables]], schema=_SCHEMA)

    def look_up(self, formula: Formula, keys: Floats, folds: Bytes | None = None) -> Floats:
        """Return each row's statistic. Training rows have `folds`."""
        known, values = self.tables[formula]
        at, is_known = _find(known, keys.astype(np.int32))
        rows = 0 if folds is None else np.minimum(folds + 1, len(values) - 1)
        return np.where(is_known, values[rows, at], 0).astype(np.float64)


def list_statistics(formulas: Iterable[Formula]) -> list[Formula]:
    return sorted({formula for formula in formulas if formula.op in STATISTIC_OPS})


def fit_statistics(
    formulas: Sequence[Formula],
    keys: Floats,
    folds: Bytes,
    derivatives: Derivatives,
    exchange: Exchange,
) -> Iterator[tuple[Formula, Statistic]]:
    """Yield the tables of formulas that have one key, alike on every rank.

    The arrays have this rank's training rows, and `derivatives` are those at the base scores.
    """
    own_keys, inverse, own_counts = np.unique(
        keys.astype(np.int32), return_inverse=True, return_counts=True
    )
    known, counts = _merge_counts(own_keys, own_counts, exchange)
    at, is_known = _find(known, own_keys)
    cells = np.where(is_known, at, len(known))[inverse] * N_FOLDS + folds
    for formula in formulas:
        if formula.op == "count":
            yield formula, Statistic(known, np.array([counts, counts - 1], np.float32))
            continue
        k = int(formula.number)
        terms = np.stack([derivatives.gradients[k], derivatives.hessians[k]])
        gradients, hessians = _sum_folds(terms, derivatives.peaks[k], cells, len(known), exchange)
        prior = PRIOR_ROWS * max(int(hessians[0].sum()), 1) / int(counts.sum())
        yield formula, Statistic(known, (-gradients / (hessians + prior)).astype(np.float32))


def _merge_counts(keys: Array, counts: Ints, exchange: Exchange) -> tuple[Array, Ints]:
    """Return the most frequent keys of all ranks, ascending, and their counts."""
    merged, inverse = np.unique(np.concatenate(exchange.all_gather(keys)), return_inverse=True)
    totals = np.bincount(inverse, np.concatenate(exchange.all_gather(counts))).astype(np.int64)
    kept = np.sort(np.argsort(-totals, kind="stable")[:_MOST_KEYS])
    return merged[kept], totals[kept]


def _sum_folds(
    terms: Floats2, peaks: Floats, cells: Ints, n_keys: int, exchange: Exchange
) -> Array:
    """Return (terms, 1 + folds, keys): the sums of all rows, and of all but each fold's.

    Each term has a unit of its own, in which a sum over 2**40 rows fits an int64.
    """
    rounded = np.rint(np.ldexp(terms, 22 - np.frexp(peaks)[1][:, None])).astype(np.int64)
    sums = np.zeros((len(terms), (n_keys + 1) * N_FOLDS), np.int64)
    for totals, column in zip(sums, rounded, strict=True):
        np.add.at(totals, cells, column)
    by_fold = exchange.sum(sums).reshape(len(terms), -1, N_FOLDS)[:, :-1].transpose(0, 2, 1)
    whole = by_fold.sum(axis=1, keepdims=True)
    return np.concatenate([whole, whole - by_fold], axis=1)


def _find(known: Array, keys: Array) -> tuple[Ints, Array]:
    """Return a position in `known` for each key, and whether the key is there."""
    at = np.minimum(known.searchsorted(keys), len(known) - 1)
    return at, known[at] == keys
