"""Restarting a driver that dies, and naming a worker that is slow."""

import signal
import sys
import time
from dataclasses import replace

import pytest

import stampflow as sf
from stampflow.cluster import stragglers
from stampflow.cluster.launch import restarts
from stampflow.trees.boosting_loop import BoostingLoop
from support import SAMPLED, InProcessCluster, for_label, make_table


@pytest.mark.parametrize(
    ("ending", "status", "n_runs"),
    [
        ("n > 2 or os.kill(os.getpid(), 9)", 0, 3),
        ("os.kill(os.getpid(), 9)", 137, 6),
        ("sys.exit(2)", 2, 1),
        ("os.kill(os.getppid(), 15); os.kill(os.getpid(), 15)", 143, 1),
    ],
)
def test_only_a_death_is_retried_and_not_for_ever(tmp_path, monkeypatch, ending, status, n_runs):
    monkeypatch.setattr(restarts, "_PAUSE_S", 0)
    program = f"import os, sys; f = open(sys.argv[1], 'a'); f.write('x'); n = f.tell(); {ending}"
    handler = signal.getsignal(signal.SIGTERM)
    try:
        command = [sys.executable, "-S", "-c", program, str(tmp_path / "runs")]
        assert restarts.run_with_restarts(command) == status
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert len((tmp_path / "runs").read_text()) == n_runs


def test_a_slow_worker_is_named_once(monkeypatch, capsys):
    boost = BoostingLoop.boost

    def boost_late(loop, round_index):
        time.sleep(0.02 + 0.2 * (loop._exchange.rank == 1))
        return boost(loop, round_index)

    monkeypatch.setattr(BoostingLoop, "boost", boost_late)
    monkeypatch.setattr(stragglers, "_SPAN_S", 0.1)
    table, settings = for_label(make_table(300), "high"), replace(SAMPLED, rounds=5, max_depth=1)
    sf.train(table, "high", settings, cluster=InProcessCluster(3), callbacks=lambda *_: None)
    named = [line for line in capsys.readouterr().err.splitlines() if "as long as" in line]
    assert [line.partition(" (pid")[0] for line in named] == ["Worker 1"]
