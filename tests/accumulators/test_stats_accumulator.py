import dataclasses
import math
import threading
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pytest

import stampflow as sf
from stampflow.accumulators import (
    AccumulatorRegistry,
    Stats,
    StatsAccumulator,
    add_many,
    exact,
    make_summary,
)
from stampflow.core.tensors import table_from_buffer, table_to_buffer
from support import in_threads, make_rows

ONE_ROW = [1], [[2, 0]], [0.5], [0.25]


def assert_sums(stats, partitions, features, gradients, hessians):
    """Compare with a dictionary of `math.fsum`, which is exact and rounds once."""
    groups = defaultdict(list)
    for row, (partition, (feature, dimension)) in enumerate(zip(partitions, features, strict=True)):
        groups[partition, dimension, feature].append(row)
    keys = sorted(groups)
    assert stats.partition_ids.tolist() == [key[0] for key in keys]
    assert stats.feature_ids.tolist() == [[key[2], key[1]] for key in keys]
    for found, values in ((stats.gradients, gradients), (stats.hessians, hessians)):
        wanted = [np.apply_along_axis(math.fsum, 0, values[groups[key]]) for key in keys]
        np.testing.assert_array_equal(found, wanted)
        assert found.dtype == np.float64


@pytest.mark.parametrize("shapes", [((), ()), ((3,), (3,)), ((2,), (2, 2))])
def test_a_flush_is_exact_in_any_order_and_grouping(make_accumulator, shapes):
    rows = make_rows(400, 0, *shapes)
    for seed in range(3):
        accumulator = make_accumulator(7, *shapes)
        for part in np.array_split(np.random.default_rng(seed).permutation(400), 1 + 3 * seed):
            assert accumulator.add(7, *(column[part] for column in rows)) is True
        stats = accumulator.flush(7, 8)
        assert (stats.stamp, stats.num_updates) == (7, 1 + 3 * seed)
        assert_sums(stats, *rows)


@pytest.mark.parametrize(
    "values",
    [
        [1e308, 1.0, -1e308],
        [5e-324, 5e-324, -1e-323, 5e-324],
        [2.0**53, 1.0],  # A tie, which rounds to even.
        [2.0**53, 1.0, 1e-300],  # Just above that tie.
        [2.0**53 + 2, 1.0],
        [-(2.0**53), -1.0, -1e-300],
        [0.0, -0.0],
        [0.1] * 10,
    ],
)
def test_hard_sums_round_as_fsum_does(values):
    stats = make_summary([0] * len(values), [[0, 0]] * len(values), values, values[::-1])
    assert stats.gradients[0] == stats.hessians[0] == math.fsum(values)


def test_carries_keep_sums_exact(monkeypatch):
    monkeypatch.setattr(exact, "_VALUES_BETWEEN_CARRIES", 40)
    rows, accumulator = make_rows(600, digits=300), StatsAccumulator(0)
    for part in np.array_split(np.arange(600), 40):
        accumulator.add(0, *(column[part] for column in rows))
    assert_sums(accumulator.flush(0, 1), *rows)


@pytest.mark.parametrize("spacing", [1, 50_000_000], ids=["dense", "sparse"])
def test_make_summary_on_many_rows_and_slots_matches_arrow(spacing):
    rng = np.random.default_rng(0)
    keys = rng.integers(-5, 35, (700_000, 3)).astype(np.int32) * spacing
    keys[-3000:] += rng.integers(-9, 9, (3000, 3), np.int32)  # Late keys, outside the usual ranges.
    values = rng.integers(-1000, 1000, (2, len(keys))).astype(np.float32)  # Their sums are exact.
    stats = make_summary(keys[:, 0], keys[:, 1:], *values)
    table = pa.table([*keys.T.copy(), *values], list("pfdgh"))
    sums = table.group_by(list("pfd")).aggregate([("g", "sum"), ("h", "sum")])
    sums = sums.sort_by([(key, "ascending") for key in "pdf"])
    np.testing.assert_array_equal(stats.feature_ids, np.column_stack([sums["f"], sums["d"]]))
    np.testing.assert_array_equal([stats.gradients, stats.hessians], [sums["g_sum"], sums["h_sum"]])


def test_stamps(make_accumulator):
    accumulator = make_accumulator(5)
    assert accumulator.add(4, *ONE_ROW) is False
    assert accumulator.add(6, *ONE_ROW) is False
    assert accumulator.add(5, [], [], [], [])  # An empty add counts.
    assert accumulator.add(5, *ONE_ROW)
    with pytest.raises(sf.StampError, match="stamp 4.*is 5"):
        accumulator.flush(4, 6)
    with pytest.raises(sf.StampError, match="must differ"):
        accumulator.flush(5, 5)
    stats = accumulator.flush(5, -3)  # The next stamp need not be greater.
    assert (stats.num_updates, stats.gradients.tolist(), accumulator.stamp) == (2, [0.5], -3)
    assert not accumulator.add(5, *ONE_ROW)
    empty = accumulator.flush(-3, 0)
    assert (empty.num_updates, empty.feature_ids.shape, empty.gradients.shape) == (0, (0, 2), (0,))


def test_a_sender_counts_once_per_stamp(make_accumulator):
    accumulator = make_accumulator(0)
    senders = [(0, "a"), (np.int64(0), "a"), (1, "a"), "1", 1, None, None]
    accepted = [accumulator.add(0, *ONE_ROW, sender=sender) for sender in senders]
    assert accepted == [True, False, True, True, True, True, True]
    assert accumulator.flush(0, 1).gradients.tolist() == [3.0]
    assert accumulator.add(1, *ONE_ROW, sender=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1]], [[2, 0]], [1.0], [1.0]), "partition_ids must have one axis"),
        (([1.5], [[2, 0]], [1.0], [1.0]), "partition_ids must hold integers"),
        (([1], [2], [1.0], [1.0]), r"feature_ids has shape \(1,\).*\(1, 2\)"),
        (([1], [[2, 0, 0]], [1.0], [1.0]), "feature_ids has shape"),
        (([1, 1], [[2, 0], [3]], [1, 1], [1, 1]), "feature_ids is not a rectangular"),
        (([1], [[2, 0]], [1.0, 2.0], [1.0]), "gradients has shape"),
        (([1], [[2, 0]], [1.0], [[1.0]]), "hessians has shape"),
        (([1], [[2, 0]], ["x"], [1.0]), "gradients must hold numbers"),
        (([1, 1], [[2, 0]] * 2, [1, 1], [1, np.nan]), r"hessians\[1\] holds nan"),
        (([1], [[2, 0]], [np.inf], [1.0]), r"gradients\[0\] holds inf"),
    ],
)
def test_a_rejected_call_changes_nothing(make_accumulator, arguments, message):
    accumulator = make_accumulator(0)
    accumulator.add(0, *ONE_ROW)
    before = accumulator.serialize()
    with pytest.raises(sf.DataError, match=message):
        accumulator.add(0, *arguments, sender="retried")
    with pytest.raises(sf.DataError, match=message):
        accumulator.deserialize(Stats(9, 1, *arguments))
    assert accumulator.serialize() == before
    assert accumulator.add(0, *ONE_ROW, sender="retried")


def test_bad_shapes_and_stamps_are_refused():
    with pytest.raises(sf.SettingError, match="both scalars or both tensors"):
        StatsAccumulator(0, (3,), ())
    with pytest.raises(sf.SettingError, match="gradient_shape"):
        StatsAccumulator(0, 3, 3)
    with pytest.raises(sf.SettingError, match="stamp"):
        StatsAccumulator(2**63)


def test_a_restored_accumulator_goes_on_as_the_first_would_have(make_accumulator):
    shapes = (2,), (2, 2)
    first, second = make_rows(200, 0, *shapes, digits=40), make_rows(200, 1, *shapes)
    original = make_accumulator(3, *shapes)
    original.add(3, *first, sender="first")
    saved = table_to_buffer(original.serialize().to_arrow())
    restored = make_accumulator(99, *shapes)
    restored.add(99, *second)
    restored.deserialize(Stats.from_arrow(table_from_buffer(saved)))
    assert restored.serialize() == original.serialize()
    assert not restored.add(3, *first, sender="first")
    # Taking the first rows out again leaves the second only if no rounding was saved.
    restored.add(3, first[0], first[1], -first[2], -first[3])
    restored.add(3, *second)
    zeros = first[0], first[1], 0 * first[2], 0 * first[3]
    assert_sums(restored.flush(3, 4), *map(np.concatenate, zip(second, zeros, strict=True)))


def test_deserialize_sums_duplicates(make_accumulator):
    accumulator = make_accumulator(0)
    accumulator.deserialize(Stats(4, 9, [1, 1], [[2, 0], [2, 0]], [1.0, 2.0], [3.0, 4.0]))
    assert accumulator.flush(4, 5) == Stats(4, 9, [1], [[2, 0]], [3.0], [7.0])


@pytest.mark.parametrize("n_rows", [0, 50])
def test_arrow_round_trip(n_rows):
    stats = dataclasses.replace(make_summary(*make_rows(n_rows, 0, (2,), (2, 2))), stamp=-(2**62))
    restored = Stats.from_arrow(stats.to_arrow())
    assert restored == stats
    assert restored.hessians.shape[1:] == (2, 2)
    with pytest.raises(sf.DataError, match="not one from Stats.to_arrow"):
        Stats.from_arrow(pa.table({"x": [1]}))


def test_adds_racing_flushes_are_counted_whole_or_not_at_all(make_accumulator):
    accumulator, done = make_accumulator(0), threading.Event()
    ones = np.arange(30), np.zeros((30, 2), int), np.ones(30), np.ones(30)

    def work(role):
        if role == "flush":
            flushed = []
            while not done.wait(0.01):
                flushed.append(accumulator.flush(len(flushed), len(flushed) + 1))
            return flushed
        adds = in_threads(
            lambda _: [accumulator.add(accumulator.stamp, *ones) for _ in range(25)], range(3)
        )
        done.set()
        return np.sum(adds)

    flushed, n_accepted = in_threads(work, ["flush", "add"])
    flushed.append(accumulator.serialize())
    assert sum(stats.num_updates for stats in flushed) == n_accepted
    for stats in flushed:
        assert stats.gradients.tolist() == [stats.num_updates] * (30 if stats.num_updates else 0)


def test_add_many_checks_everything_first_and_a_stale_handle_skips_no_other(make_accumulator):
    accumulators = [make_accumulator(stamp) for stamp in (0, 1, 1)]
    lists = [[column] * 3 for column in ONE_ROW]
    with pytest.raises(sf.DataError, match="accumulator 2: hessians"):
        add_many(accumulators, 1, *lists[:3], [[1.0], [1.0], []])
    with pytest.raises(sf.SettingError, match="3 accumulators"):
        add_many(accumulators, 1, *lists[:3], [[1.0]])
    assert add_many(accumulators, 1, *lists) == [False, True, True]
    assert [accumulator.serialize().num_updates for accumulator in accumulators] == [0, 1, 1]


def test_creating_a_name_again_changes_nothing():
    registry = AccumulatorRegistry()
    assert not registry.is_initialized("leaves")
    registry.create("leaves", 1).add(1, *ONE_ROW)
    again = registry.create("leaves", 2, (3,), (3,))
    assert (again.stamp, again.gradient_shape, again.serialize().num_updates) == (1, (), 1)
    assert registry.is_initialized("leaves")
    with pytest.raises(sf.SettingError, match="did you mean 'leaves'"):
        registry["leafes"]


def test_a_sum_beyond_float64_is_refused_and_nothing_is_lost(make_accumulator):
    sums = make_accumulator(0)
    for gradient in (1e308, 1e308):
        sums.add(0, [1, 5], [[2, 0], [2, 0]], [gradient, 1.0], [1.0, 1.0])
    for read in (sums.serialize, lambda: sums.flush(0, 1)):
        with pytest.raises(sf.DataError, match="partition 1, feature 2, dimension 0 is beyond"):
            read()
    sums.add(0, [1], [[2, 0]], [-1e308], [0.0])
    assert sums.flush(0, 1).gradients.tolist() == [1e308, 2.0]
