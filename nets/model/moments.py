"""The exact sums of a table's columns and of their squares, from which a `Scaling` is computed."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ...accumulators.exact import ExactSums
from ...core.cpu.intrinsics import Pointer, bits_to_float, float_to_bits, pointer, select
from ...core.cpu.jit import Array, Floats2, Indices, Ints, Ints2, Out, inline, kernel
from ...objectives import find_objective
from ...tables.limits import LARGEST
from ...tables.schema.schema import Feature, Schema
from ...tables.shards.shard import ShardCache

#: Values are summed in runs of this many, and 42 bits of each at a time, so a total has 52 bits.
_RUN, _TAKEN_BITS = 1 << 10, 42
#: The terms that one call of the kernel can write, and the most that one run adds to them.
_TERMS, _TERMS_OF_RUN = 1 << 13, 3 * (2100 // _TAKEN_BITS + 1)
#: A larger value counts as 0, as an infinite label does. Its square could not be summed.
_LARGEST_SUMMED = 2.0**500
_MAGNITUDE_MASK = (1 << 63) - 1


@dataclass(frozen=True)
class Moments:
    """One shard's exact sums for each feature, and then for each label and for the weight."""

    n_present: Ints
    n_missing: Ints
    #: Terms whose exact total is each column's sum of values and of squares: (terms, columns, 2).
    sums: Array


def list_row_features(features: Sequence[Feature]) -> Ints:
    """Return the feature of each row of a streamed block. A tensor has a row per element."""
    return np.repeat(np.arange(len(features)), [feature.size for feature in features])


def measure_moments(data: ShardCache, schema: Schema) -> Moments:
    """Sum the columns of one rank's training rows. Refuse a feature's value that is too large."""
    shard = data.shards["train"]
    targets = shard.read_targets(schema.target)
    labels, weights = targets.labels, targets.weights
    if (offsets := targets.offsets) is not None:
        offsets = offsets if len(offsets) == len(labels) else offsets[:1]
        link_function = find_objective(schema.target.objective).link_function
        labels = link_function.remove_offsets(labels, offsets)
    n_columns = len(schema.features) + len(labels) + 1
    # Of each column's values: all, the missing ones, and those that are too large.
    counts, sums = np.zeros((3, n_columns), np.int64), ExactSums(2)
    lock = threading.Lock()

    def add(row_features: Ints, values: Floats2) -> None:
        scratch, block_counts = np.empty((3, _RUN)), np.zeros((3, len(values)), np.int64)
        rows, terms = np.empty(_TERMS, np.uint32), np.empty((_TERMS, 2))
        values, slots, run = np.ascontiguousarray(values), row_features.astype(np.uint32), 0
        while run < len(values) * -(-values.shape[1] // _RUN):
            run, count = _list_terms(values, run, scratch, block_counts, rows, terms)
            with lock:
                sums.add(n_columns, slots[rows[:count]], terms[:count])
        with lock:
            np.add.at(counts.T, row_features, block_counts.T)

    positions = np.flatnonzero([f.vocabulary is None and not f.dtype for f in schema.features])
    if numeric := [schema.features[i] for i in positions]:
        row_features = positions[list_row_features(numeric)]
        shard.stream(numeric, lambda _, values: add(row_features, values))
        if counts[2].any():  # A second pass finds the first, and says where it is.
            shard.stream(numeric, lambda _, values: None, finite=True)
    for column, values in enumerate((*labels, weights), len(schema.features)):
        if values is not None and len(values):
            add(np.array([column]), values[None])
    terms = sums.expand(n_columns) if counts.any() else [np.zeros((n_columns, 2))]
    return Moments(counts[0] - counts[1], counts[1], np.array(terms))


def compute_mean_and_deviation(count: int, terms: Array) -> tuple[float, float]:
    """Return the mean and the standard deviation, which is taken as 1 for equal values."""
    total, squares = (sum(map(Fraction, column.tolist()), Fraction()) for column in terms.T)
    mean = total / max(count, 1)
    return float(mean), math.sqrt(max(squares / max(count, 1) - mean * mean, Fraction())) or 1.0


def find_mean_weight(shards: Sequence[Moments]) -> float | None:
    """Return the mean of the rows' weights, or None if they have none."""
    count = sum(int(shard.n_present[-1]) for shard in shards)
    terms = np.concatenate([shard.sums[:, -1] for shard in shards])
    return compute_mean_and_deviation(count, terms)[0] if count else None


@kernel
def _list_terms(
    values: Floats2, start: int, scratch: Out[Floats2], counts: Out[Ints2],
    rows: Out[Indices], terms: Out[Floats2],
) -> tuple[int, int]:  # fmt: skip
    """Write a few terms for each run, whose exact total is its sum of values and of squares.

    Runs are numbered row by row. Begin at the run `start`, and stop when `terms` is nearly full.
    Return the next run and the number of terms. `rows` gets the row of each term.
    """
    per_row, count = (values.shape[1] + _RUN - 1) // _RUN, 0
    plain, squares, lost = pointer(scratch, 0), pointer(scratch, _RUN), pointer(scratch, 2 * _RUN)
    while start < len(values) * per_row and count + _TERMS_OF_RUN <= len(terms):
        row, first = start // per_row, start % per_row * _RUN
        run, n = pointer(values, row * values.shape[1] + first), min(_RUN, values.shape[1] - first)
        n_missing = n_large = top = square_top = lost_top = 0
        for i in range(n):
            n_missing += run[i] != run[i]
            n_large += abs(run[i]) > LARGEST
            x = select(abs(run[i]) < _LARGEST_SUMMED, run[i], 0.0)
            scaled = x * (2.0**27 + 1)
            high = scaled - (scaled - x)  # The first 26 bits, whose products are exact.
            square, low = x * x, x - high
            rounding = ((high * high - square) + 2 * high * low) + low * low
            plain[i], squares[i], lost[i] = x, square, rounding
            top, square_top = max(top, _magnitude(x)), max(square_top, _magnitude(square))
            lost_top = max(lost_top, _magnitude(rounding))
        counts[0, row] += n
        counts[1, row] += n_missing
        counts[2, row] += n_large
        for rest, left, column in (plain, top, 0), (squares, square_top, 1), (lost, lost_top, 1):
            while left:
                rows[count], terms[count, 1 - column] = row, 0.0
                terms[count, column], left = _take_leading_bits(rest, n, left)
                count += 1
        start += 1
    return start, count


@inline
def _magnitude(x: float) -> int:
    """The bits of `abs(x)`, which compare as it does."""
    bits: int = float_to_bits(x)
    return bits & _MAGNITUDE_MASK


@inline
def _take_leading_bits(values: Pointer, n: int, top: int) -> tuple[float, int]:
    """Round the values to a grid below the largest, and leave in them what that rounding lost.

    Return the exact sum of the rounded values, and the largest magnitude that is left.
    """
    unit = max(math.frexp(bits_to_float(top))[1] - _TAKEN_BITS, -1074)
    rounder, total, top = math.ldexp(1.5, unit + 52), 0, 0
    for i in range(n):
        shifted = values[i] + rounder  # Its last bit is worth `2**unit`.
        total += float_to_bits(shifted) - float_to_bits(rounder)
        values[i] -= shifted - rounder
        top = max(top, _magnitude(values[i]))
    return math.ldexp(float(total), unit), top
