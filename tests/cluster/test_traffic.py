"""The benchmarks of communication, and the bound on what a worker sends."""

import runpy
from dataclasses import replace

import numpy as np
import pytest

import stampflow as sf
from stampflow.accumulators.exchange import Exchange
from stampflow.nets.planning import strategy
from stampflow.nets.planning.replicas import Speeds, count_paying_replicas
from support import REPOSITORY, InProcessCluster, fit, for_label, make_table, run_ranks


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

    tree = traffic["measure_trees"](size, x[:, :15], y, sf.BoostedTrees(rounds=1, max_depth=4))
    assert tree["histograms"] == pytest.approx(elsewhere, abs=0.07)
    assert 0 < tree["splits"] < 0.07

    network = sf.MLP(hidden=(256, 256), epochs=1, batch_size=512, micro_batches=16)
    assert traffic["measure_network"](size, x, y, network) == pytest.approx(2 * elsewhere, abs=0.1)


def test_three_replicas_send_whole_subtrees(load_benchmark):
    traffic = load_benchmark("traffic")
    network = sf.MLP(hidden=(256, 256), epochs=1, batch_size=512, micro_batches=64)
    sent = traffic["measure_network"](3, *traffic["make_binary"](1024, 32), network)
    assert sent == pytest.approx(2, abs=0.1)


def test_a_network_leaves_out_the_workers_that_would_slow_it(capsys, monkeypatch):
    monkeypatch.setattr(strategy, "count_paying_replicas", count_paying_replicas)
    x, small = (
        np.random.default_rng(0).normal(size=(512, 8)),
        sf.MLP(hidden=(32,), epochs=1, batch_size=256),
    )
    fingerprints = set()
    for settings, said in (
        (small, "uses 1 of the 2 workers"),
        (replace(small, micro_batches=2), "2 replica(s)"),
    ):
        fingerprints.add(sf.train(x, x[:, 0], settings, cluster=InProcessCluster(2)).fingerprint)
        assert said in capsys.readouterr().err
    assert len(fingerprints) == 1
    sf.train(x, x[:, 0], replace(small, hidden=(512, 512)), cluster=InProcessCluster(2))
    assert "2 replica(s)" in capsys.readouterr().err
    monkeypatch.setattr(strategy, "measure_speeds", lambda _: Speeds(8e-9, 1e-3, 2.5e-10))
    sf.train(x, x[:, 0], replace(small, hidden=(512, 512)), cluster=InProcessCluster(2))
    assert "uses 1 of the 2 workers" in capsys.readouterr().err


def test_histograms_that_are_sent_while_others_are_built_give_the_same_trees(monkeypatch):
    calls, stream = [], Exchange.reduce_scatter_stream
    monkeypatch.setattr(Exchange, "reduce_scatter_stream", lambda *a: calls.append(1) or stream(*a))
    table = for_label(make_table(), "high")
    assert fit(table, "high", workers=3, link="tcp").fingerprint == fit(table, "high").fingerprint
    assert calls
