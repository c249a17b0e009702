"""Whatever goes wrong, a job ends on the model of one process or on a clear error."""

import collections
import functools
import json
from dataclasses import replace

import numpy as np
import pytest

import stampflow as sf
from simulation import CALL_FAULTS, LINK_FAULTS, Schedule, SimulatedCluster
from stampflow.actors.group import LinkedGroup
from stampflow.trees.binning.dataset import bin_shard
from stampflow.trees.boosting_loop import BoostingLoop
from support import BUSY_MLP, SAMPLED, fit, for_label, make_table

pytestmark = pytest.mark.filterwarnings("ignore:.* workers idle")

TABLE, VALID = (
    for_label(make_table(120, seed), "high").select(["a", "city", "high"]) for seed in (0, 1)
)
VALID = VALID.filter(np.isin(VALID["city"].to_pylist(), TABLE["city"].to_pylist()))
TREES = replace(SAMPLED, rounds=3, max_depth=2, early_stopping=9)
NETWORK = replace(BUSY_MLP, hidden=(4,), batch_size=40, micro_batches=2, stages=2, early_stopping=9)


@pytest.fixture(autouse=True)
def untimed_windows(monkeypatch):
    """So that every run makes the calls of the calm one, however busy the machine is."""
    monkeypatch.setattr("stampflow.cluster.driver._WINDOW_S", 1e6)


def simulate(settings, size, schedule, **keywords):
    cluster = SimulatedCluster(size, schedule, **keywords.pop("pool", {}))
    return sf.train(TABLE, "high", settings, valid=VALID, cluster=cluster, quiet=True, **keywords)


def count_points(settings, size):
    calm = Schedule(0, {}, 0)
    simulate(settings, size, calm)
    return calm.seen


def run_schedules(settings, size, seeds):
    wanted, counts = fit(TABLE, "high", settings, valid=VALID), count_points(settings, size)
    outcomes = collections.Counter()
    for seed in seeds:
        schedule = Schedule(seed, counts, 1 + seed % 4)
        try:
            model = simulate(settings, size, schedule)
        except sf.ClusterError as error:
            if "no progress" not in str(error) and "no worker is left" not in str(error):
                pytest.fail(f"seed {seed}: {error}")
            outcomes["gave up"] += 1
        else:
            assert (model.fingerprint, model.metrics) == (wanted.fingerprint, wanted.metrics), seed
            outcomes["recovered"] += model.recoveries > 0
        assert schedule.fired, seed
        outcomes.update(schedule.fired)
    return outcomes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "size", "seeds"),
    [
        *((TREES, 2 + i % 2, range(i * 235, (i + 1) * 235)) for i in range(4)),
        (NETWORK, 4, range(60)),
    ],
)
def test_a_thousand_schedules_of_faults(settings, size, seeds):
    outcomes = run_schedules(settings, size, seeds)
    assert all(outcomes[fault] for fault in (*LINK_FAULTS, *CALL_FAULTS))
    assert outcomes["recovered"] > len(seeds) / 2 > 4 * outcomes["gave up"]


def test_the_simulation_fails_without_the_stamp_check(monkeypatch):
    def receive_any_stamp(group, peer, stamp, tag=0):
        try:
            return group._channels[peer].receive(30).unwrap()[2]
        except OSError as error:
            raise group._failure("receive from", peer, stamp, error) from None

    monkeypatch.setattr(LinkedGroup, "receive", receive_any_stamp)
    run_schedules(TREES, 2, [])
    with pytest.raises((AssertionError, sf.DataError, ValueError, TypeError, IndexError)):
        run_schedules(TREES, 2, range(50))


def crash_at_call(settings, slot, number, size):
    schedule = Schedule(0, {}, 0)
    schedule._faults[("call", slot), count_points(settings, size)["call", slot] - number] = (
        "crash before"
    )
    return schedule


def test_survivors_keep_their_data_and_a_job_shrinks_and_grows_again(monkeypatch, tmp_path):
    settings, loads = replace(TREES, rounds=40, early_stopping=None), []
    wanted = fit(TABLE, "high", settings).fingerprint
    monkeypatch.setattr("stampflow.cluster.driver._WINDOW_GROWTH", 1)
    monkeypatch.setattr(
        "stampflow.trees.binning.dataset.bin_shard", lambda *a: loads.append(1) or bin_shard(*a)
    )
    for wait, sizes, n_loads in [(0, [3], 3 + 1), (5, [2], 3 + 2 + 3)]:
        schedule, log = crash_at_call(settings, 1, 20, 3), tmp_path / str(wait)
        loads.clear()
        model = simulate(settings, 3, schedule, log=log, pool={"waits": [wait]})
        events = list(map(json.loads, log.read_text().splitlines()))
        assert [e["workers"] for e in events if e["event"] == "recovered"] == sizes
        assert [e["step"] for e in events if e["event"] == "committed"] == list(range(1, 41))
        assert (model.fingerprint, len(loads)) == (wanted, 2 * n_loads)


def test_retries_are_bounded_and_an_error_of_the_users_is_not_retried(monkeypatch):
    calls = []

    def fail_with(error):
        def boost(rounds, round_index):
            calls.append(round_index)
            raise error

        calls.clear()
        monkeypatch.setattr(BoostingLoop, "boost", boost)
        simulate(TREES, 1, Schedule(0, {}, 0), pool={"waits": [0]})

    with pytest.raises(sf.WorkerLostError, match="died; that is 4 failures with no progress"):
        fail_with(sf.WorkerLostError("it died", 0))
    assert len(calls) == 4
    with pytest.raises(ZeroDivisionError):
        fail_with(ZeroDivisionError())
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("version", r"node 10.0.0.1 has Stampflow 0.0, .* install the same"),
        ("file", "node 10.0.0.1 cannot read .*t.csv; put"),
    ],
)
def test_a_node_that_is_not_fit_is_named_before_training(monkeypatch, tmp_path, fault, message):
    from stampflow.actors.job import Job
    from stampflow.actors.mesh import WorkerAddress
    from support import InProcessCluster, write

    method = "describe_version" if fault == "version" else "map"
    look, cluster = getattr(Job, method), InProcessCluster(2)
    addresses = [WorkerAddress(f"10.0.0.{rank}", f"node {rank}", 0) for rank in range(2)]
    workers = cluster._workers.actors
    monkeypatch.setattr(cluster._workers.pool, "assign_ranks", lambda: (workers, addresses))

    @functools.wraps(look)
    def look_badly(job, *arguments):
        if job.mesh.group.rank == 0:
            return look(job, *arguments)
        return "0.0" if fault == "version" else [[None]]

    monkeypatch.setattr(Job, method, look_badly)
    with pytest.raises(sf.StampflowError, match=message):
        sf.train(write(TABLE, tmp_path / "t.csv"), "high", cluster=cluster)
