"""Asking for a GPU, and what happens when there is none, or it is small, wrong or failing."""

import gc
import json
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

import stampflow as sf
from stampflow.actors.devices import open_device
from stampflow.cli.app import app
from stampflow.sklearn import BoostedTreesClassifier
from stampflow.trees.backends.cuda.backend import CudaBackend
from stampflow.trees.backends.cuda.source import read_source
from support import InProcessCluster, fit, for_label, make_table, mix_devices, run_python, write

TABLE = for_label(make_table(500), "high")
TREES = sf.BoostedTrees(rounds=3, max_depth=2)

NO_GPU = """
import sys, pytest, stampflow as sf
from support import fit, for_label, make_table

model = fit(table := for_label(make_table(200), "high"), "high")
model.predict(table, device="cpu")
assert not [name for name in sys.modules if "cupy" in name or "backends.cuda" in name]
sys.modules["cupy"] = None
with pytest.raises(sf.SettingError, match=r"needs CuPy.*stampflow\\[cuda]"):
    sf.train("absent.csv", "y", device="cuda")
del sys.modules["cupy"]
for call, arguments in ((sf.train, ["absent.csv", "y"]), (model.predict, [table])):
    with pytest.raises(sf.SettingError, match="it has no NVIDIA driver|CUDA can use no GPU"):
        call(*arguments, device="cuda")

# What the simulator offers is there in CuPy too.
import cupy, runpy
simulated = runpy.run_path(sys.argv[1])["cuda"]
assert set(vars(simulated)) <= set(dir(cupy.cuda))
for name, value in vars(simulated.runtime).items():
    real = getattr(cupy.cuda.runtime, name)
    assert real == value if isinstance(value, int) else callable(real)
"""
SIMULATOR = Path(__file__).with_name("simulator")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="CuPy is installed on Linux only")
def test_without_cupy_or_a_gpu_nothing_changes_and_the_error_comes_before_the_data():
    run_python("-c", NO_GPU, SIMULATOR / "cupy.py", env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sf.train("absent", "y", device="gpu"), 'must be "cpu", "cuda" or such as'),
        (lambda: sf.train("absent", "y", device=0), 'must be "cpu", "cuda" or such as'),
        (lambda: sf.train("absent", "y", device="cuda:7"), r"sees 2 GPU\(s\), numbered from 0"),
        (lambda: sf.train("absent", "y", sf.MLP(), device="cuda"), "for BoostedTrees, not MLP"),
        (lambda: sf.train("absent", "y", sf.Auto(), device="cuda"), "for BoostedTrees, not Auto"),
        (lambda: sf.train("absent", "y", device="cuda", cluster=InProcessCluster(2)), "on Cluster"),
        (lambda: sf.train("absent", "y", task_type="GPU"), "ours is device"),
        (lambda: sf.BoostedTrees(device="cuda"), "ours is device.*in train"),
        (lambda: sf.Cluster(2, device="cuda:1"), "Ray chooses each worker's GPU"),
        (lambda: sf.Cluster(2, device=["cuda"]), r"1 device\(s\) for 2 worker"),
    ],
)
def test_a_wrong_device_is_refused_before_the_data_is_read(simulator, call, message):
    with pytest.raises(sf.SettingError, match=message):
        call()


def test_every_kernel_but_one_is_checked_at_the_first_use_of_a_device(simulator):
    open_device.cache_clear()
    assert (
        fit(TABLE, "high", TREES, device="cuda:1").fingerprint
        == fit(TABLE, "high", TREES).fingerprint
    )
    assert set(simulator.calls_by_device) == {1}
    assert set(re.findall(r"KERNEL (\w+)\(", read_source())) - set(simulator.calls) == {
        "add_two_byte_rows"
    }


def test_a_device_that_trains_another_model_is_refused(simulator, monkeypatch):
    sum_leaves = CudaBackend.sum_leaves

    def sum_wrongly(self, leaves):
        sums, scale = sum_leaves(self, leaves)
        return sums + 1024, scale

    monkeypatch.setattr(CudaBackend, "sum_leaves", sum_wrongly)
    with pytest.raises(sf.SettingError, match="does not give the CPU's model"):
        fit("absent", "y", device="cuda:0")


def test_a_level_is_four_launches_and_one_copy_back(simulator):
    counts = []
    for depth in (2, 3):
        simulator.calls.clear()
        fit(TABLE, "high", replace(TREES, rounds=1, max_depth=depth), device="cuda")
        counts.append(simulator.calls.copy())
    level = "add_rows", "search_pairs", "pick_splits", "partition_rows", "download"
    assert counts[1] - counts[0] == dict.fromkeys(level, 1)


def test_too_little_memory_is_told_in_bytes_and_all_is_given_back(simulator, monkeypatch):
    gc.collect()
    x, state, peaks = np.random.default_rng(0).random((20_000, 2)), simulator.state, []
    job, before = (x, x[:, 0] > 0.5, replace(TREES, rounds=1, max_depth=1)), state.used
    monkeypatch.setattr(state, "before_launch", lambda _: peaks.append(state.used - before))
    fit(*job, device="cuda")
    assert state.used == before

    monkeypatch.setattr(state, "memory", before + 10**6)
    with pytest.raises(
        sf.SettingError, match="20,000 rows.* on cuda, which has 1,000,000 "
    ) as caught:
        fit(*job, device="cuda")
    needed = int(re.search(r"need ([\d,]+) bytes", str(caught.value))[1].replace(",", ""))
    assert 0.95 * max(peaks) < needed <= max(peaks)
    monkeypatch.setattr(state, "memory", before + needed)
    with pytest.raises(sf.SettingError, match=r"the next buffer would need [\d,]+ bytes"):
        fit(*job, device="cuda")


def test_after_a_fault_in_one_process_a_cpu_finishes_the_job(simulator, monkeypatch, tmp_path):
    def fail_in_round_three(_kernel):
        if simulator.calls["add_leaf_values"] == 2 and simulator.calls["pack"] == 3:
            raise simulator.CUDARuntimeError("cudaErrorLaunchFailure")

    monkeypatch.setattr(simulator.state, "before_launch", fail_in_round_three)
    with pytest.raises(sf.WorkerLostError, match="the GPU cuda failed: cudaErrorLaunchFailure"):
        fit(TABLE, "high", TREES, device="cuda", checkpoint_dir=tmp_path / "run")
    model = fit(TABLE, "high", TREES, checkpoint_dir=tmp_path / "run", log=tmp_path / "log")
    assert '"resumed"' in (tmp_path / "log").read_text()
    assert model.fingerprint == fit(TABLE, "high", TREES).fingerprint


def test_other_models_use_the_cpus_of_a_cluster_with_gpus(simulator, capsys):
    model = sf.train(TABLE, "high", sf.MLP(hidden=(4,), epochs=1), cluster=mix_devices("cuda"))
    assert "runs on the workers' CPUs" in capsys.readouterr().err
    assert not simulator.calls
    with pytest.raises(sf.SettingError, match="for BoostedTrees, not MLP"):
        model.predict(TABLE, device="cuda")


def test_the_commands_the_estimators_and_the_folds_take_a_device(simulator, tmp_path, monkeypatch):
    def run(line):
        simulator.calls.clear()
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert (simulator.calls.total() > 0) == ("cuda" in line)
        return result.stdout

    monkeypatch.chdir(tmp_path)
    write(TABLE, tmp_path / "t.parquet")
    job, results = "t.parquet --label high --rounds 2 --max-depth 2 --json", []
    for name in ("cpu", "cuda"):
        trained = json.loads(run(f"train {job} --out model --device {name}"))
        run(f"predict model t.parquet --out out.parquet --device {name}")
        predictions = pyarrow.parquet.read_table("out.parquet")
        results.append(
            (trained["fingerprint"], predictions, run(f"cv {job} --folds 2 --device {name}"))
        )
    assert results[0] == results[1]

    simulator.calls.clear()
    estimator = BoostedTreesClassifier(rounds=2, max_depth=2, device="cuda")
    estimator.fit(TABLE.drop_columns("high"), TABLE["high"].to_numpy())
    assert simulator.calls["add_rows"]
    assert estimator.model_.fingerprint == results[0][0]


ON_RAY = """
import os, sys, pytest, ray, stampflow as sf
from pathlib import Path
from support import fit, for_label, make_table

ray.init(num_cpus=4, num_gpus=1, include_dashboard=False, _temp_dir=sys.argv[1])
with pytest.raises(sf.ClusterError, match=r"need 2 GPU\\(s\\), but the cluster has 1"):
    sf.Cluster(2, device="cuda")
table, trees = for_label(make_table(2000), "high"), sf.BoostedTrees(rounds=6, max_depth=3)

def break_the_gpu(step, _losses):
    # It first recovers by itself. From round 4 on, it stays broken.
    if step in (2, 4):
        Path(os.environ["SIMULATED_FAULT"]).write_text("for good" * (step == 4))

with sf.Cluster(2, device=["cpu", "cuda"]) as cluster:
    with pytest.raises(sf.ClusterError, match="only 0 were free"):
        sf.Cluster(1, device="cuda", timeout_s=0.5)
    with pytest.warns(sf.StampflowWarning, match="worker 1 goes on with its CPUs.*ECC"):
        options = {"cluster": cluster, "callbacks": break_the_gpu, "log": sys.argv[2]}
        model = sf.train(table, "high", trees, **options)
assert model.recoveries == 2
assert model.fingerprint == fit(table, "high", trees).fingerprint
"""


@pytest.mark.slow
def test_on_ray_a_worker_claims_a_gpu_and_is_lost_with_it(simulator, tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # The test's own Ray is quiet too.
    env = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_niceness": "0",
        "PYTHONPATH": f"{SIMULATOR}:{SIMULATOR.parents[1]}",
        "SIMULATED_FAULT": str(tmp_path / "fault"),
    }
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short_path:
        notices = run_python("-c", ON_RAY, short_path, tmp_path / "log", env=env).stderr
    assert "Worker 0 uses its CPUs.\nWorker 1 uses cuda (simulated, 1.0 GiB)." in notices
    events = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    lost = [(e["rank"], e["reason"]) for e in events if e["event"] == "worker_lost"]
    assert lost == [(1, "the GPU cuda failed: cudaErrorECCUncorrectable")] * 2
    assert len({e["pid"] for e in events if e["event"] == "worker_started"}) == 4
