"""What a worker sends is bounded, however many workers there are."""

import runpy

import pytest

import stampflow as sf
from support import REPOSITORY


@pytest.mark.parametrize("size", [2, 16])
def test_under_a_histogram_per_node_and_twice_the_gradient_per_step(monkeypatch, size):
    monkeypatch.syspath_prepend(REPOSITORY / "scripts" / "benchmarks")
    traffic = runpy.run_path(REPOSITORY / "scripts" / "benchmarks" / "traffic.py")
    x, y = traffic["make_binary"](1024, 32)
    elsewhere = 1 - 1 / size

    tree = traffic["measure_trees"](size, x, y, sf.BoostedTrees(rounds=1, max_depth=4))
    assert tree["histograms"] == pytest.approx(elsewhere, abs=0.01)
    assert 0 < tree["splits"] < 0.05

    network = sf.MLP(hidden=(256, 256), epochs=1, batch_size=512, micro_batches=16)
    assert traffic["measure_network"](size, x, y, network) == pytest.approx(2 * elsewhere, abs=0.1)
