"""What several test modules share: tables, and ways to run ranks in this process."""

import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import stampflow as sf
from stampflow.accumulators.sharded import Coordinator, Owner, ShardedAccumulator
from stampflow.actors.calls import LocalActorGroup
from stampflow.actors.mesh import Mesh, Topology, WorkerAddress
from stampflow.actors.worker import Worker
from stampflow.cluster.worker_group import LocalWorkerPool, WorkerGroup

LINKS = ["in_process", "shared_memory", "tcp", "flight"]
REPOSITORY = Path(__file__).parent.parent
#: Settings that bring every random choice into play.
SAMPLED = sf.BoostedTrees(rounds=8, max_depth=5, subsample=0.7, colsample=0.7, seed=3)
BUSY_MLP = sf.MLP(
    hidden=(16, 8),
    dropout=0.1,
    batch_norm=True,
    clip_norm=0.5,
    epochs=2,
    batch_size=100,
    micro_batches=5,
    optimizer=sf.nets.AdamW(sf.nets.Cosine(0.01, warmup_steps=3)),
)


def make_table(n_rows=6000, seed=0):
    """Return numbers with gaps, categories with gaps, weights, and a label for each objective."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, n_rows))
    count, city = rng.poisson(3, n_rows), rng.integers(0, 12, n_rows)
    a_missing, city_missing = rng.random((2, n_rows)) < 0.1
    signal = np.where(a_missing, 1.5, a) * b + np.sin(city * 2.0) + 0.2 * count
    value = signal + 0.3 * rng.normal(size=n_rows)
    return pa.table(
        {
            "a": pa.array(a, mask=a_missing),
            "b": b,
            "c": c,
            "count": count,
            "flag": c > 1,
            "city": pa.array([f'town "{k}",\nold' for k in city], pa.string(), mask=city_missing),
            "w": rng.uniform(0.5, 3, n_rows),
            "value": value,
            "high": value > 0.6,
            "grade": np.array(["low", "mid", "top"])[np.digitize(value, [0, 1.2])],
        }
    )


def for_label(table, label, *, weighted=False):
    """Return the table without its other labels, and without its weights unless `weighted`."""
    spare = {"value", "high", "grade", *(() if weighted else ("w",))} - {label}
    return table.drop_columns(sorted(spare))


def write(table, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, **options)
    else:
        pyarrow.csv.write_csv(table, path)
    return path


class InProcessCluster(sf.Cluster):
    """A cluster whose workers are threads. It runs the same driver and workers, without Ray."""

    def __init__(self, workers, threads=1, link="in_process"):
        self._n_workers, self._devices = workers, ["cpu"] * workers
        self._workers = WorkerGroup(LocalWorkerPool(workers, threads), threads, link)

    def _borrow_workers(self, announce):
        return self._workers


def mix_devices(*devices):
    """Return a cluster of threads, with a worker on each of these devices."""
    cluster = InProcessCluster(len(devices))
    pool, cluster._devices = cluster._workers.pool, devices
    pool.workers, pool.has_gpus = [Worker(1, device=name) for name in devices], True
    cluster._workers.assign_ranks()
    return cluster


def fit(data, label, settings=SAMPLED, *, workers=None, link="in_process", **keywords):
    cluster = None if workers is None else InProcessCluster(workers, link=link)
    return sf.train(data, label, settings, cluster=cluster, quiet=True, **keywords)


def in_threads(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return [call.result(120) for call in [threads.submit(function, item) for item in items]]


def run_ranks(size, function, link="in_process", timeout_s=60):
    """Call `function(group)` on each of `size` linked ranks, and return the results."""
    addresses = [WorkerAddress("127.0.0.1", "local", 0)] * size
    meshes = [
        Mesh(rank, Topology(addresses, link, b"s" * 32, 30, timeout_s)) for rank in range(size)
    ]

    def run(mesh):
        mesh.connect([other.addresses for other in meshes])
        try:
            return function(mesh.group)
        except BaseException:
            mesh.group.close()
            raise

    try:
        return in_threads(run, meshes)
    finally:
        in_threads(Mesh.close, meshes)


def run_python(*arguments, env=None, check=True, **options):
    """Run this interpreter, with `support` importable."""
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **(env or {})}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=280, **options)
    assert not check or done.returncode == 0, done.stderr
    return done


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def list_open_files(pid="self"):
    """Return the paths that a process has open. A file that it closes meanwhile is left out."""
    paths = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            paths.append(os.readlink(descriptor))
    return paths


def make_sharded(n_owners, stamp, gradient_shape=(), hessian_shape=()):
    """Return a sharded accumulator in this process, its coordinator and its owners."""
    empty = sf.accumulators.StatsAccumulator(stamp, gradient_shape, hessian_shape)
    owners = [Owner() for _ in range(n_owners)]
    coordinator = Coordinator(LocalActorGroup(owners))
    shapes = empty.gradient_shape, empty.hessian_shape
    handle = ShardedAccumulator(
        "sums", shapes, LocalActorGroup([coordinator]), LocalActorGroup(owners)
    )
    handle.deserialize(empty.serialize())
    return handle, coordinator, owners


def make_rows(n_rows, seed=0, gradient_shape=(), hessian_shape=(), digits=12):
    """Return the arguments of an add, with values so unlike in size that order would matter."""
    rng = np.random.default_rng(seed)
    values = [
        rng.normal(size=(n_rows, *shape)) * 10.0 ** rng.integers(-digits, digits, (n_rows, *shape))
        for shape in (gradient_shape, hessian_shape)
    ]
    return rng.integers(-2, 4, n_rows), rng.integers(-1, 3, (n_rows, 2)), *values


def list_pids():
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def read_proc(pid, name):
    """Return the bytes of a process's file in /proc, or none if the process has ended."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def is_alive(pid):
    return read_proc(pid, "stat").rpartition(b") ")[2][:1] not in (b"", b"Z", b"X")
