"""The benchmarks of communication, and the bound on what a worker sends."""

import runpy

import pytest

import stampflow as sf
from stampflow.accumulators.exchange import Exchange
from support import REPOSITORY, run_ranks


@pytest.fixture
def load_benchmark(monkeypatch):
    folder = REPOSITORY / "scripts" / "benchmarks"
    monkeypatch.syspath_prepend(folder)
    return lambda name: runpy.run_path(folder / f"{name}.py")


@pytest.mark.parametrize("name", ["reduce_gradients", "reduce_histograms"])
def test_the_all_reduce_benchmark_sums_both_ranks(load_benchmark, name):
    reduction = load_benchmark("all_reduce")[name]
    for sums in run_ranks(2, lambda group: reduction(Exchange(group, 0), 1 << 22)()):
        assert set(sums) == {3}


@pytest.mark.parametrize("size", [2, 16])
def test_under_a_histogram_per_node_and_twice_the_gradient_per_step(load_benchmark, size):
    traffic = load_benchmark("traffic")
    x, y = traffic["make_binary"](1024, 32)
    elsewhere = 1 - 1 / size

    tree = traffic["measure_trees"](size, x, y, sf.BoostedTrees(rounds=1, max_depth=4))
    assert tree["histograms"] == pytest.approx(elsewhere, abs=0.01)
    assert 0 < tree["splits"] < 0.05

    network = sf.MLP(hidden=(256, 256), epochs=1, batch_size=512, micro_batches=16)
    assert traffic["measure_network"](size, x, y, network) == pytest.approx(2 * elsewhere, abs=0.1)
