import math
from fractions import Fraction

import numpy as np
import pytest

from stampflow.accumulators.exchange import Exchange
from stampflow.actors.group import LinkedGroup
from stampflow.core.cpu.intrinsics import pointer
from stampflow.core.cpu.jit import Ints2, kernel
from stampflow.core.cpu.threads import ThreadPool
from stampflow.objectives.base import Derivatives
from stampflow.trees.backends.base import MAX_PACKED_ROWS, HistogramLayout, Scale
from stampflow.trees.backends.cpu.bundles import BYTE
from stampflow.trees.backends.cpu.histograms import HistogramBuilder
from stampflow.trees.backends.cpu.partition import RowPartition
from stampflow.trees.backends.cpu.quantize import Quantizer
from stampflow.trees.backends.cpu.screening import bound_gain
from stampflow.trees.backends.cpu.two_byte_splitter import measure_noise
from stampflow.trees.binning.bins import BinMapper, _find_edges
from stampflow.trees.structure import MASK, SPLIT_SIZE


@pytest.fixture(params=[1, 3])
def pool(request):
    with ThreadPool(request.param) as pool:
        yield pool


def find_edges(values, max_bins):
    edges = np.full(256, np.nan)
    _find_edges(np.sort(values), max_bins, np.empty(len(values), np.int64), edges)
    return edges[~np.isnan(edges)]


def test_few_values_get_a_bin_each_even_neighbours_and_infinities():
    values = np.array([-np.inf, -1e308, 0, 5e-324, 1, np.nextafter(1, 2), 1.7e308, np.inf])
    assert np.searchsorted(find_edges(np.repeat(values, 3), 8), values).tolist() == list(range(8))
    assert len(find_edges(np.array([-0.0, 0.0]), 8)) == len(find_edges(np.empty(0), 8)) == 0


def test_a_frequent_value_takes_one_bin_and_leaves_the_rest_even():
    values = np.concatenate([np.zeros(90_000), np.random.default_rng(0).normal(size=9900)])
    sizes = np.sort(np.bincount(np.searchsorted(find_edges(values, 100), values)))
    assert 99 <= len(sizes) <= 100
    assert 90 <= sizes[2] <= sizes[-2] <= 110  # The bins before 0 and at the end may be short.
    assert sizes[-1] == 90_000


@pytest.mark.parametrize("n_edges", [0, 1, 2, 3, 4, 127, 128, 254])
def test_bins_are_those_of_searchsorted(n_edges):
    edges = np.arange(n_edges, dtype=float)
    values = np.concatenate([edges, edges + 0.5, [-np.inf, np.inf, np.nan]])
    out = np.zeros((1, len(values) + 2), np.uint8)
    BinMapper.from_edges({0: edges}, np.array([False])).transform(values[None], 2, out)
    wanted = np.where(np.isnan(values), 0, np.searchsorted(edges, values) + 1)
    np.testing.assert_array_equal(out[0], [0, 0, *wanted])


@pytest.mark.parametrize("seed", range(20))
def test_bins_are_those_of_searchsorted_however_the_edges_are_spread(seed):
    rng = np.random.default_rng(seed)
    extremes = rng.choice([-np.inf, -1.7e308, -5e-324, 0, 5e-324, 1.7e308], seed % 4)
    usual = rng.normal(size=rng.choice([0, 1, 9, 250])) ** rng.choice([1, 3, 31])
    edges = np.unique([*extremes, *usual])
    values = np.concatenate([edges, np.nextafter(edges, np.inf), [-np.inf, 0, np.inf]])
    out = np.zeros((1, len(values)), np.uint8)
    BinMapper.from_edges({0: edges}, np.array([False])).transform(values[None], 0, out)
    np.testing.assert_array_equal(out[0], np.searchsorted(edges, values) + 1)


@pytest.mark.parametrize("n_features", [1, 6, 16, 27, 69])
@pytest.mark.parametrize("packed", [True, False])
def test_histograms_equal_bincount_with_sums_at_their_limits(pool, n_features, packed):
    rng, n_rows = np.random.default_rng(0), 150_001
    n_bins = rng.choice([2, 7, 256], n_features + 1)
    columns = rng.integers(0, n_bins[:, None], (n_features + 1, n_rows)).astype(np.uint8)
    columns[0] = np.arange(n_rows) < MAX_PACKED_ROWS  # Node 1 has as many rows as packing allows,
    columns[1, :MAX_PACKED_ROWS] = 1  # all in one bin, and with the largest values.
    g, h = rng.integers(-(2**15), 2**15, n_rows), rng.integers(0, 2**15, n_rows)
    g[:MAX_PACKED_ROWS], h[:MAX_PACKED_ROWS] = -(2**15), 2**15
    rows = RowPartition(columns, np.zeros(len(columns), int), pool)
    rows.reset()
    splits = np.zeros((3, SPLIT_SIZE), np.int64)
    splits[0, MASK] = 0b10
    rows.split(np.array([0]), np.array([1, 0, 0]), splits)
    counts = rows.count(np.array([[0, -1], [1, 2]]))
    assert counts.tolist() == [[n_rows, 0], [MAX_PACKED_ROWS, n_rows - MAX_PACKED_ROWS]]

    features, builder = np.arange(1, n_features + 1), HistogramBuilder(rows, LinkedGroup(), pool)
    builder.set_layout(HistogramLayout.make(features, n_bins, n_ranks=3, counts_rows=False))
    quantized = ((g << 32) + h)[None] if packed else np.stack([g, h])
    first_slots = np.array([0, 1, 3] if packed else [0, 2, 4])
    for _ in range(2):  # The second build finds the first one's leftovers.
        histograms = np.concatenate(builder.build(quantized, np.array([1, 2]), first_slots), axis=1)
    if packed:
        histograms = [histograms[0] >> 32, histograms[0] & 0xFFFFFFFF, *histograms[1:]]
    wanted = [
        np.concatenate([np.bincount(columns[f, node], v[node], n_bins[f]) for f in features])
        for node in (columns[0] == 1, columns[0] == 0)
        for v in (g, h)
    ]
    np.testing.assert_array_equal(histograms, wanted)


def test_rounding_has_no_bias_and_follows_the_rows_id(pool):
    def pack(rows):
        quantizer = Quantizer(rows, 10**6, None, False, Exchange(LinkedGroup(), 0), pool)
        g, h = np.full(len(rows), -3.3 / 2**14), np.full(len(rows), 0.01 / 2**14)
        return quantizer.quantize(Derivatives(g[None], h[None], np.ones((1, 2))), 12345)[0][0]

    quantized = pack(range(200_000))
    assert set(quantized >> 32) == {-4, -3}
    assert np.mean(quantized >> 32) == pytest.approx(-3.3, abs=0.004)
    assert np.mean(quantized & 0xFFFFFFFF) == pytest.approx(0.01, abs=0.001)
    np.testing.assert_array_equal(pack(range(777, 800)), quantized[777:800])


@pytest.mark.parametrize("n_features", [2, 150])
def test_bundled_features_have_the_histograms_of_bincount(pool, n_features):
    rng, n_rows = np.random.default_rng(1), 40_000
    n_bins = rng.choice([2, 3, 7, 17, 100, 256], n_features) if n_features > 2 else np.array([3, 3])
    lowest = rng.integers(0, 2, (n_features, 1))  # Some have no missing values.
    columns = rng.integers(lowest, n_bins[:, None], (n_features, n_rows)).astype(np.uint8)
    rows, values = RowPartition(columns, 0 * n_bins, pool), rng.integers(0, 2**15, (1, n_rows))
    rows.reset()
    builder = HistogramBuilder(rows, LinkedGroup(), pool)
    for features in np.arange(n_features), np.arange(n_features)[1::2], np.arange(n_features):
        builder.set_layout(HistogramLayout.make(features, n_bins, n_ranks=2, counts_rows=False))
        histograms = np.hstack(builder.build(values, np.array([0]), np.array([0, 1])))
        wanted = [np.bincount(columns[f], values[0], n_bins[f]) for f in features]
        np.testing.assert_array_equal(histograms[0], np.concatenate(wanted))
    assert builder.list_buffers()[1][-1, BYTE] + 1 < 0.8 * n_features


@pytest.mark.parametrize("spread", [0, 30, 1100])
def test_the_noise_is_from_exact_sums(pool, spread):
    rng = np.random.default_rng(0)
    g, h = np.ldexp(rng.random((2, 1, 2500)), -rng.integers(0, spread + 1, (2, 1, 2500)))
    derivatives, exchange = Derivatives(g, h, np.ones((1, 2))), Exchange(LinkedGroup(), 0)
    noise = measure_noise(derivatives, Scale(8.0, 2.0**20), exchange, pool)
    assert noise.tolist() == [math.fsum((8 * g[0]) ** 2) / (math.fsum(h[0]) * 2.0**20)]


@kernel
def bound_one_gain(bins: Ints2, gradient: int, hessian: int, l2: float, least: float) -> float:
    channels = pointer(bins[0], 0), pointer(bins[len(bins) - 1], 0)
    totals = gradient, hessian
    return bound_gain(channels[0], channels[1], len(bins) == 1, bins.shape[1], totals, l2, least)


@pytest.mark.parametrize("is_packed", [True, False])
def test_the_bound_on_a_gain_holds_and_is_close(is_packed):
    rng, excesses = np.random.default_rng(0), []
    for _ in range(1500):
        n_bins = int(rng.choice([2, 3, 4, 5, 9, 17, 100, 255, 256]))
        most = 2 ** rng.uniform(3, 21 if is_packed else 36)
        h = (most * rng.random(n_bins) ** 8 * (rng.random(n_bins) < rng.random())).astype(int)
        means = rng.choice([0, 0.9]) + rng.normal(size=n_bins) * rng.choice([0.1, 1e-5])
        g = (h * means).astype(int)
        l2, least = float(rng.choice([0, 1, most, 2**39])), float(rng.choice([1, 1 + most / 8]))
        total_g, total_h, best = int(g.sum()), int(h.sum()), Fraction(0)
        for skipped in 0, 1:  # Exactly, with the missing values of bin 0 on each side.
            for left_g, left_h in np.stack([g, h], axis=1)[skipped:].cumsum(axis=0).tolist():
                if min(left_h, total_h - left_h) >= least:
                    sides = (left_g, left_h), (total_g - left_g, total_h - left_h)
                    score = sum(a * a / (b + Fraction(l2)) for a, b in sides)
                    best = max(best, score - total_g**2 / (total_h + Fraction(l2)))
        bins = np.array([(g << 32) + h] if is_packed else [g, h])
        bound = bound_one_gain(bins, total_g, total_h, l2, least)
        assert max(bound, 0) >= best
        excesses += [bound / best - 1] if best else []
    assert len(excesses) > 300
    assert np.median(excesses) < 1e-3
