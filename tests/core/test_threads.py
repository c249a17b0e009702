"""The number of threads, and the thread pool."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import threadpoolctl

import stampflow as sf
from stampflow.core.cpu import threads
from stampflow.core.cpu.intrinsics import shared_range
from stampflow.core.cpu.jit import Ints, Out, compile_function, kernel
from support import fit, for_label, make_table


def read_quotas(folder, membership, files):
    (folder / "membership").write_text(membership)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return list(threads.cgroup_quotas(folder / "membership", folder))


def test_cgroup_v2_quotas_include_the_parents(tmp_path):
    files = {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}
    assert read_quotas(tmp_path, "0::/a/b\n", files) == [2]


def test_cgroup_v1_quota_at_a_containers_root(tmp_path):
    files = {"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}
    assert read_quotas(tmp_path, "3:memory:/x\n2:cpu,cpuacct:/docker/x\n", files) == [1]


@pytest.mark.parametrize("granted_by", ["ray", "affinity", "quota"])
def test_one_granted_cpu_of_16_means_one_thread_everywhere(granted_by, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    cpus = {0} if granted_by == "affinity" else set(range(16))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: cpus, raising=False)
    monkeypatch.setattr(threads, "cgroup_quotas", lambda *_: [1] if granted_by == "quota" else [])
    monkeypatch.setenv("OMP_NUM_THREADS", "1" if granted_by == "ray" else "16")
    seen, run, before = set(), threads.ThreadPool.run, pa.cpu_count()

    def watch(pool, *args, **keywords):
        libraries = {library["num_threads"] for library in threadpoolctl.threadpool_info()}
        seen.add((pool.threads, pa.cpu_count(), *libraries))
        run(pool, *args, **keywords)

    monkeypatch.setattr(threads.ThreadPool, "run", watch)
    fit(for_label(make_table(100), "high"), "high", sf.BoostedTrees(rounds=1))
    assert seen == {(1, 1, 1)}
    assert pa.cpu_count() == before


def test_map_keeps_order_and_raises_the_earliest_error():
    later_failed = threading.Event()

    def fail(item):
        if item == 1:
            later_failed.set()
        later_failed.wait(30)
        raise ValueError(f"item {item}")

    with threads.ThreadPool(3) as pool:
        assert pool.map(lambda item: item * item, range(50)) == [i * i for i in range(50)]
        with pytest.raises(ValueError, match="item 0"):
            pool.map(fail, range(2))


@kernel
def count_by_kernel(thread: int, counter: Out[Ints], counts: Out[Ints]) -> None:
    for i in shared_range(counter, len(counts), 1):
        counts[i] += 1


def count_by_function(table, scratch):
    for i in shared_range(table, table[1], 1):
        table[2 + i] += 1
    return 0


def test_kernels_and_c_functions_take_turns_on_one_pool_and_each_task_runs_once():
    table = np.array([0, 20_000, *[0] * 20_000])
    function = compile_function(count_by_function)
    with threads.ThreadPool(4) as pool:
        for repeat in range(300):
            pool.run(count_by_kernel, table[2:])
            table[0] = 0
            pool.run_function(function, table.ctypes.data, 1 + repeat % 4, scratch_bytes=repeat)
            assert (table[2:] == 2 * (repeat + 1)).all()
            if repeat % 50 == 0:
                time.sleep(0.01)  # The helpers fall asleep.


def describe_process():
    libraries = [library["num_threads"] for library in threadpoolctl.threadpool_info()]
    handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    return sys.stderr, sys.stdout, pa.cpu_count(), libraries, dict(os.environ), handlers


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_fits_that_overlap_leave_the_process_as_it_was(first_to_end, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # So that there is a progress bar.
    monkeypatch.setenv("TERM", "xterm")
    table, settings = for_label(make_table(100), "high"), sf.BoostedTrees(rounds=1)
    has_begun, may_end = ([threading.Event() for _ in range(2)] for _ in range(2))

    def train(i, n_threads):
        def pause(step, losses):
            has_begun[i].set()
            assert may_end[i].wait(60)

        sf.train(table, "high", settings, threads=n_threads, callbacks=pause)

    fit(table, "high", settings)  # It may load libraries.
    before = describe_process()
    with ThreadPoolExecutor(2) as pool:
        fits = []
        for i, n_threads in enumerate([1, 7]):
            fits.append(pool.submit(train, i, n_threads))
            assert has_begun[i].wait(60)
        during = pa.cpu_count(), sys.stderr is before[0]
        for i in (first_to_end, 1 - first_to_end):
            may_end[i].set()
            fits[i].result(60)
    assert during == (1, False)
    assert describe_process() == before


def test_an_interrupt_stops_a_helper_in_the_midst_of_its_item():
    is_helping, has_returned, done = threading.Event(), threading.Event(), []

    def work(_item):
        if threading.current_thread() is threading.main_thread():
            assert is_helping.wait(60)
            raise KeyboardInterrupt
        is_helping.set()
        assert has_returned.wait(60)
        pool.map(done.append, [1])

    pool = threads.ThreadPool(2)
    with pytest.raises(KeyboardInterrupt):
        pool.map(work, range(9))
    has_returned.set()
    pool._helpers.shutdown()
    assert done == []
