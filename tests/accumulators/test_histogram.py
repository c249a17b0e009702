"""`HistogramAccumulator`, and the int64 sums that it shares with `Exchange`."""

import numpy as np
import pytest

import stampflow as sf
from stampflow.accumulators import HistogramAccumulator
from stampflow.accumulators.exchange import Exchange
from support import fit, in_threads, make_table


def test_stamps_and_senders():
    accumulator = HistogramAccumulator(3)
    adds = [(3, "a"), (3, "a"), (2, "b"), (4, "b"), (3, "b")]
    assert [accumulator.add(s, [[1, -2]], who) for s, who in adds] == [1, 0, 0, 0, 1]
    with pytest.raises(sf.StampError, match=r"senders \['c'\] have not added"):
        accumulator.flush(3, 4, expected="abc")
    with pytest.raises(sf.StampError, match="is 3"):
        accumulator.flush(2, 4)
    flushed = accumulator.flush(3, 4, expected="ab")
    assert (flushed.stamp, flushed.num_updates, flushed.values.tolist()) == (3, 2, [[2, -4]])
    assert accumulator.flush(4, 5).values is None


@pytest.mark.parametrize(
    ("values", "message"), [([1, 2**62], "overflow"), ([1], "shape"), ([1.0, 1.0], "integers")]
)
def test_a_rejected_add_changes_nothing(values, message):
    accumulator = HistogramAccumulator(0)
    accumulator.add(0, [5, 2**62])
    with pytest.raises(sf.DataError, match=message):
        accumulator.add(0, values)
    flushed = accumulator.flush(0, 1)
    assert (flushed.num_updates, flushed.values.tolist()) == (1, [5, 2**62])


@pytest.mark.parametrize("donate", [False, True])
def test_only_a_donated_array_is_written_to(donate):
    accumulator, mine = HistogramAccumulator(0), np.ones(4, np.int64)
    accumulator.add(0, mine, donate=donate)
    accumulator.add(0, [1, 1, 1, 1])
    assert mine.tolist() == [1 + donate] * 4


def test_restoring_and_concurrent_adds():
    first, second = HistogramAccumulator(1), HistogramAccumulator(0)
    first.add(1, np.arange(5000), sender=0)
    second.deserialize(first.serialize())
    in_threads(lambda _: [second.add(1, np.arange(5000), k) for k in range(100)], range(4))
    np.testing.assert_array_equal(second.flush(1, 2).values, 100 * np.arange(5000))
    np.testing.assert_array_equal(first.flush(1, 2).values, np.arange(5000))


def test_the_trainer_sees_only_what_the_exchange_sums(monkeypatch):
    table = make_table(500).select(["a", "b", "high"])
    reduce_scatter = Exchange.reduce_scatter

    def blank_histograms(self, parts, **keywords):
        sums = reduce_scatter(self, parts, **keywords)
        if sums.ndim == 2 and sums.shape[1] > 200:  # Rows of bins.
            sums[:] = 0
        return sums

    assert fit(table, "high", workers=2).inspect()["depth"] == 5
    monkeypatch.setattr(Exchange, "reduce_scatter", blank_histograms)
    assert fit(table, "high", workers=2).inspect()["depth"] == 0
