"""Real actors on one private Ray, which the first cluster starts and the others share."""

import os
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import ray
from namespaces import read_events

import stampflow as sf
import stampflow.graph as sg
from stampflow.cluster.ray.worker_pool import RayWorkerPool
from stampflow.progress import ProgressLogger
from support import (
    BUSY_MLP,
    SAMPLED,
    fit,
    for_label,
    is_alive,
    list_open_files,
    make_rows,
    make_table,
    wait_until,
    write,
)

pytestmark = [pytest.mark.filterwarnings("ignore:.*so they share them"), pytest.mark.slow]

TABLE = for_label(make_table(), "grade", weighted=True)
VALID = for_label(make_table(500, seed=1), "grade", weighted=True)
ONES = np.arange(40), np.zeros((40, 2), int), np.ones(40), np.ones(40)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with sf.Cluster(workers=2, threads=1) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def wanted():
    return fit(TABLE, "grade", weight="w", valid=VALID)


def train_on(cluster, data=TABLE, settings=SAMPLED, **keywords):
    keywords = {"weight": "w", "valid": VALID, "quiet": True, **keywords}
    return sf.train(data, "grade", settings, cluster=cluster, **keywords)


def test_files_and_memory_give_the_model_of_one_process(cluster, wanted, tmp_path):
    write(TABLE[:2500], tmp_path / "1.csv")
    write(TABLE[2500:], tmp_path / "2.parquet")
    for data in (TABLE, tmp_path):
        model = train_on(cluster, data)
        assert (model.fingerprint, model.metrics) == (wanted.fingerprint, wanted.metrics)
    x = np.random.default_rng(0).normal(size=(50_000, 3))
    on_ray = sf.train(x, x[:, 0] > x[:, 1], SAMPLED, cluster=cluster, quiet=True)
    assert on_ray.fingerprint == fit(x, x[:, 0] > x[:, 1]).fingerprint


def test_a_network_on_replicas_and_stages(cluster):
    table = TABLE[:900]
    wanted = fit(table, "grade", BUSY_MLP, weight="w", valid=VALID)
    with sf.Cluster(3, 1, link="flight") as three, sf.Cluster(4, 1) as four:
        grids = [(cluster, 1, "1f1b"), (three, 1, "1f1b"), (four, 2, "1f1b")]
        for workers, stages, schedule in [*grids, (cluster, 2, "1f1b"), (cluster, 2, "gpipe")]:
            model = train_on(workers, table, replace(BUSY_MLP, stages=stages, schedule=schedule))
            assert (model.fingerprint, model.metrics) == (wanted.fingerprint, wanted.metrics)


def test_a_trainer_goes_on_when_a_worker_is_killed(cluster):
    def run(workers):
        with sf.Trainer(BUSY_MLP, "grade", cluster=workers, steps=4, quiet=True) as trainer:
            for start in range(0, 400, 100):
                trainer.step(TABLE[start : start + 100])
                if workers and start == 100:
                    os.kill(workers._workers.addresses[1].pid, signal.SIGKILL)
            return trainer.model()

    alone, shared = run(None), run(cluster)
    assert (shared.fingerprint, shared.recoveries) == (alone.fingerprint, 1)


def test_a_custom_op_with_only_a_kernel_runs_on_the_workers(cluster, tmp_path):
    @sg.register_op("test.signed")
    class Signed(sg.ElementwiseOp):
        folder: str

        def kernel(self, x):
            (Path(self.folder) / str(os.getpid())).touch()
            return 2 * x

        def partials(self, g, y, x):
            return 2 * g

    def build(inputs):
        return sg.apply(Signed(str(tmp_path)), sf.nets.dense(inputs.numbers, 3))

    settings = sf.Network(build, epochs=1, batch_size=2000)
    fingerprint = train_on(cluster, settings=settings).fingerprint
    assert len({path.name for path in tmp_path.iterdir()} - {str(os.getpid())}) == 2
    assert fingerprint == train_on(None, settings=settings).fingerprint


def test_an_accumulator_on_one_actor_takes_adds_from_parts_on_another(cluster):
    sums, x = sg.AccumulatorHandle("from parts"), sg.variable("x", (2,))
    with sg.attr_scope(ctx_group="server"):
        created = sg.accumulator_create(sums, 1)
    adds = []
    for scale, group in enumerate(["server", "other"], 1):
        with sg.attr_scope(ctx_group=group), sg.control_dependencies(created):
            adds.append(sg.accumulator_add(sums, 1, [0, 0], [[5, 0]] * 2, x * scale, x, scale))
    places = {"server": cluster.context(1), "other": cluster.context(0)}
    keywords = {"grad_req": "null", "backend": "numpy", "group2ctx": places}
    executor = sg.group(adds).simple_bind(x=[1, 2], **keywords)
    assert [np.concatenate(executor.forward()).tolist() for _ in "12"] == [[1, 1], [0, 0]]
    assert sorted(executor._last.parts) == [0, 1]

    with sg.attr_scope(ctx_group="other"):
        assert sg.accumulator_is_initialized(sums).simple_bind(**keywords).forward() == [False]
    with sg.attr_scope(ctx_group="server"):
        flushed = sg.accumulator_flush(sums, 1, 2).simple_bind(**keywords).forward()
    assert [part.tolist() for part in flushed] == [2, [0], [[5, 0]], [9], [6]]


@pytest.mark.parametrize(
    ("workers", "threads", "link"), [(1, 2, "auto"), (3, 1, "shared_memory"), (3, 2, "flight")]
)
def test_other_workers_threads_and_links(wanted, workers, threads, link):
    with sf.Cluster(workers, threads, link=link) as other:
        assert train_on(other).fingerprint == wanted.fingerprint
        pids = [place.pid for place in other._workers.addresses]
    assert len(set(pids) - {os.getpid()}) == workers
    wait_until(lambda: not any(map(is_alive, pids)))
    with pytest.raises(sf.ClusterError, match="closed"):
        train_on(other)


def test_the_driver_reads_no_file(cluster, wanted, tmp_path, monkeypatch):
    path = write(TABLE, tmp_path / "t.csv")
    monkeypatch.setattr("stampflow.tables.formats.files.File.open", lambda _: pytest.fail("it did"))
    assert train_on(cluster, path).fingerprint == wanted.fingerprint


def test_bad_data_is_reported_as_itself_and_the_workers_go_on(cluster, wanted, tmp_path):
    weights = np.where(np.arange(len(TABLE)) == 5000, -2, 1)
    path = write(TABLE.set_column(6, "w", [weights]), tmp_path / "t.csv")
    with pytest.raises(sf.DataError, match=r"^\S*t.csv, column 'w', row 5001: the weight is -2"):
        train_on(cluster, path)
    assert train_on(cluster).fingerprint == wanted.fingerprint


def test_a_worker_has_one_thread_in_each_library_and_the_users_home(cluster):
    def look(_item):
        import numba
        import pyarrow
        import threadpoolctl

        blas = {library["num_threads"] for library in threadpoolctl.threadpool_info()}
        return numba.config.NUMBA_NUM_THREADS, pyarrow.cpu_count(), blas, os.path.expanduser("~")

    with cluster._workers.job() as job:
        assert job.map(look, [0, 1]) == [(1, 1, {1}, os.path.expanduser("~"))] * 2


def test_a_worker_keeps_no_buffer_of_a_finished_job(cluster):
    train_on(cluster, TABLE[:900], BUSY_MLP)
    maps = [Path(f"/proc/{place.pid}/maps") for place in cluster._workers.addresses]
    wait_until(lambda: not any("memfd:stampflow" in path.read_text() for path in maps), 10)


def test_a_private_ray_shares_the_cores_and_says_so(monkeypatch):
    monkeypatch.setattr("stampflow.cluster.cluster.available_cpus", lambda: 2)
    with pytest.warns(sf.StampflowWarning, match="ask for 5 CPUs and this machine has 2"):
        sf.Cluster(1, threads=5).close()


@pytest.mark.parametrize(
    ("link", "blow", "message"),
    [
        ("shared_memory", signal.SIGKILL, "died"),
        ("tcp", signal.SIGKILL, "died"),
        ("shared_memory", signal.SIGSTOP, "has not answered for 4 s"),
    ],
)
def test_a_lost_worker_is_named(tmp_path, link, blow, message):
    log, struck = tmp_path / "log", []

    def strike():
        wait_until(lambda: read_events("committed", log), 200)
        struck.append(read_events("worker_started", log)[1]["pid"])
        os.kill(struck[0], blow)

    with sf.Cluster(2, 1, link=link, timeout_s=4, max_retries=0) as doomed:
        threading.Thread(target=strike).start()
        try:
            with pytest.raises(sf.WorkerLostError, match=message) as caught:
                train_on(doomed, settings=sf.BoostedTrees(rounds=10**6), log=log)
            assert f"worker 1 (pid {struck[0]} on 127.0.0.1)" in str(caught.value)
            assert [entry["rank"] for entry in read_events("worker_lost", log)] == [1]
        except BaseException:
            for pid in filter(is_alive, struck if blow == signal.SIGSTOP else ()):
                os.kill(pid, signal.SIGCONT)
            raise
    wait_until(lambda: not is_alive(struck[0]))


@pytest.mark.parametrize(
    ("settings", "link", "blow"),
    [
        (replace(SAMPLED, rounds=150), "shared_memory", signal.SIGKILL),
        (replace(SAMPLED, rounds=150), "tcp", signal.SIGSTOP),
        (replace(BUSY_MLP, epochs=4, stages=2), "shared_memory", signal.SIGKILL),
    ],
)
def test_a_lost_worker_is_replaced_and_the_model_is_the_same(monkeypatch, settings, link, blow):
    events, write_event = [], ProgressLogger.event

    def strike(reporter, name, **fields):
        events.append({"event": name, **fields})
        if name == "committed" and [e["event"] for e in events].count(name) == 2:
            os.kill(events[1]["pid"], blow)
        write_event(reporter, name, **fields)

    wanted = train_on(None, settings=settings)
    monkeypatch.setattr(ProgressLogger, "event", strike)
    with sf.Cluster(2, 1, link=link, timeout_s=4, min_workers=2) as mortal:
        model = train_on(mortal, settings=settings)
        wait_until(lambda: not is_alive(events[1]["pid"]))
    assert (model.fingerprint, model.metrics) == (wanted.fingerprint, wanted.metrics)
    story = [(e["event"], e.get("rank")) for e in events if e["event"] != "committed"][4:]
    assert story == [
        ("worker_lost", 1),
        ("worker_started", 1),
        ("recovered", None),
        ("finished", None),
    ]
    assert model.recoveries == 1


def test_a_spare_takes_the_place_of_each_lost_worker(monkeypatch):
    monkeypatch.setattr("stampflow.cluster.recovery._SPARES_AFTER_S", 0)
    monkeypatch.setattr("stampflow.cluster.ray.spares._ANSWER_S", 60)  # It may still be warming up.
    spares, settings = [], replace(SAMPLED, rounds=6)

    def strike(step, _losses):
        if step in (2, 4):
            (spare,) = mortal._pool._spares.values()
            spares.append(wait_until(spare.find_address))
            os.kill(mortal._workers.addresses[step // 4].pid, signal.SIGKILL)

    with sf.Cluster(2, 1) as mortal:
        model = train_on(mortal, settings=settings, callbacks=strike)
        assert mortal._workers.addresses == spares
        spares += [wait_until(spare.find_address) for spare in mortal._pool._spares.values()]
    assert (model.recoveries, len(spares)) == (2, 3)
    assert model.fingerprint == train_on(None, settings=settings).fingerprint
    wait_until(lambda: not any(is_alive(spare.pid) for spare in spares))


def test_a_worker_that_dies_as_it_starts_is_asked_for_again_but_not_for_ever(monkeypatch):
    start, doomed = RayWorkerPool._start_worker, [1, 2]

    def start_and_kill(pool, *arguments):
        actor = start(pool, *arguments)
        if doomed and doomed.pop():
            ray.kill(actor)
        return actor

    monkeypatch.setattr(RayWorkerPool, "_start_worker", start_and_kill)
    with sf.Cluster(1, 1) as cluster:
        assert is_alive(cluster._workers.addresses[0].pid)
    assert not doomed
    doomed += range(1, 100)
    with pytest.raises(sf.ClusterError, match="a worker could not start"):
        sf.Cluster(1, 1)


def test_a_slow_worker_is_not_lost():
    with sf.Cluster(1, 1, timeout_s=2) as patient, patient._workers.job() as job:
        assert job.map(time.sleep, [5]) == [None]


def test_tasks_add_straight_to_a_sharded_accumulator(cluster):
    @ray.remote
    def add(accumulator, rows, sender):
        return accumulator.add(1, *rows, sender=sender)

    shapes = (2,), (2, 2)
    sharded, local = cluster.accumulator(1, *shapes), sf.accumulators.StatsAccumulator(1, *shapes)
    batches = [make_rows(300, seed, *shapes) for seed in range(4)]
    accepted = ray.get([add.remote(sharded, batches[i % 4], i % 4) for i in range(8)], timeout=120)
    assert sum(accepted) == 4
    for sender, rows in enumerate(batches):
        local.add(1, *rows, sender=sender)
    assert sharded.serialize() == local.serialize()
    with pytest.raises(sf.StampError):
        sharded.flush(0, 2)
    assert sharded.flush(1, 2) == local.flush(1, 2)
    assert not sharded.add(1, *batches[0])


def test_tasks_that_race_flushes_or_die_between_owners(cluster):
    @ray.remote
    def keep_adding(accumulator, rows):
        return sum(accumulator.add(accumulator.stamp, *rows) for _ in range(30))

    @ray.remote(max_retries=0)
    def die_after_one_owner(accumulator, rows):
        owners = accumulator._owners

        class Fatal:
            def __len__(self):
                return len(owners)

            def call(self, method, arguments):
                owners.call(method, {0: arguments[0]})
                os._exit(1)

        accumulator._owners = Fatal()
        accumulator.add(0, *rows)

    accumulator = cluster.accumulator(0)
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(die_after_one_owner.remote(accumulator, ONES), timeout=120)
    tasks, flushed = [keep_adding.remote(accumulator, ONES) for _ in range(2)], []
    while len(ray.wait(tasks, num_returns=2, timeout=0.01 * len(flushed))[0]) < 2:
        flushed.append(accumulator.flush(len(flushed), len(flushed) + 1))
    flushed.append(accumulator.serialize())
    assert 0 < sum(stats.num_updates for stats in flushed) == sum(ray.get(tasks))
    for stats in flushed:
        assert stats.gradients.tolist() == [stats.num_updates] * (40 if stats.num_updates else 0)


def test_an_accumulator_that_lost_an_owner_raises_until_it_is_restored():
    with sf.Cluster(2, 1) as doomed:
        accumulator = doomed.accumulator(0)
        accumulator.add(0, *ONES)
        saved = accumulator.serialize()
        os.kill(doomed._workers.addresses[0].pid, signal.SIGKILL)
        with pytest.raises(sf.WorkerLostError, match="worker 0"):
            accumulator.flush(0, 1)
        assert train_on(doomed).recoveries == 1
        with pytest.raises(sf.ClusterError):
            accumulator.serialize()
        accumulator.deserialize(saved)
        accumulator.add(0, *ONES)
        assert accumulator.flush(0, 1).gradients.tolist() == [2] * 40


def test_a_dataset_stays_on_its_workers_and_outlives_one(tmp_path):
    path, wanted = write(TABLE, tmp_path / "data" / "t.csv"), fit(TABLE, "grade")
    with sf.Cluster(2, 1, min_workers=2) as mortal:
        data = sf.Dataset(path, "grade", cluster=mortal)
        path.parent.rename(tmp_path / "moved")
        model = sf.train(data, model=SAMPLED, quiet=True)
        assert (model.fingerprint, model.evaluate(data)) == (wanted.fingerprint, wanted.metrics)
        (tmp_path / "moved").rename(path.parent)
        os.kill(mortal._workers.addresses[0].pid, signal.SIGKILL)
        model = sf.train(data, model=SAMPLED, quiet=True)
        assert (model.fingerprint, model.recoveries) == (wanted.fingerprint, 1)

        def count_spools():
            links = list_open_files(mortal._workers.addresses[1].pid)
            return sum(
                link.startswith(os.environ.get("TMPDIR", "/var/tmp") + "/") and "/ray/" not in link
                for link in links
            )

        assert count_spools() == 1
        other = sf.Dataset(path, "grade", cluster=mortal)
        data.close()
        wait_until(lambda: count_spools() == 1, 20)
    with pytest.raises(sf.ClusterError, match="closed"):
        sf.train(other)
    other.close()
