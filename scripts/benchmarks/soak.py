"""Kill or freeze real workers again and again, and check that it costs nothing but time.

Each trial hits one of two workers, and spares the other so that its leaks would add up. A fault
comes at a random moment soon after a commit. A frozen worker is woken once it has been given up on.
The exit status is 1 if a fault did not fire, a fingerprint changed, or anything leaked.
"""

import argparse
import contextlib
import gc
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import ray
from harness import SHAPES, describe_machine, make_binary

import stampflow as sf
from stampflow.cluster import recovery
from stampflow.cluster.launch.processes import current_process, find_process, list_process_tree

TREES = sf.BoostedTrees(rounds=100, max_depth=8, subsample=0.9)
NETWORK = sf.MLP(hidden=(64, 32), epochs=2, dropout=0.1)
#: A trial's first job has one fault, after which all that is loaded on demand is there.
FIRST_JOBS = {TREES: replace(TREES, rounds=12), NETWORK: NETWORK}
FREEZE_EVERY = 8
DEADLINE_S = 120
#: How much a process may gain over a trial. Allocators and Ray's connection pools keep a little.
ALLOWANCE = {"descriptors": 8, "threads": 8, "shared segments": 0, "MiB": 150}


@dataclass(frozen=True)
class Trial:
    settings: object
    link: str
    is_in_memory: bool
    victim: int
    share_of_faults: float


TRIALS = {
    "trees, shared memory, Parquet": Trial(TREES, "shared_memory", False, 1, 0.6),
    "trees, TCP, a table in memory": Trial(TREES, "tcp", True, 0, 0.3),
    "a network, shared memory, Parquet": Trial(NETWORK, "shared_memory", False, 0, 0.1),
}


@dataclass
class Fault:
    kind: str
    pid: int
    injected_at: float
    is_noticed: bool = False
    was_woken: bool = False
    seconds_to_commit: float | None = None


def follow(log, has_ended):
    """Yield a job's events as they are written, each with whether it is the latest."""
    with log.open() as file:
        text, deadline = "", time.monotonic() + DEADLINE_S
        while time.monotonic() < deadline:
            is_last_read = has_ended.is_set()
            *lines, text = (text + file.read()).split("\n")
            for number, line in enumerate(lines, 1):
                yield json.loads(line), number == len(lines)
                deadline = time.monotonic() + DEADLINE_S
            if is_last_read:
                return
            has_ended.wait(0.01)
    raise TimeoutError(f"the job has logged nothing for {DEADLINE_S} s")


def inject_faults(log, has_ended, victim, kinds, longest_delay_s, pause_s, rng):
    """Inject as many of these faults as a job lasts for. Return them, and the workers' pids."""
    faults, pids, n_steps, fault, due = [], {}, 0, None, 0
    for event, is_latest in follow(log, has_ended):
        if event["event"] == "worker_started":
            pids[event["rank"]] = event["pid"]
        elif event["event"] == "loaded":
            n_steps = event["steps"]
        elif event["event"] == "worker_lost" and fault and f"pid {fault.pid} " in event["reason"]:
            fault.is_noticed = True
            if fault.kind == "freeze":
                time.sleep(rng.uniform(0, 2))
                with contextlib.suppress(ProcessLookupError):
                    os.kill(fault.pid, signal.SIGCONT)
                    fault.was_woken = True
        elif event["event"] == "committed":
            if fault and fault.is_noticed:
                fault.seconds_to_commit, fault = event["time"] - fault.injected_at, None
                due = event["time"] + pause_s
            has_time = is_latest and event["time"] > due and event["step"] < 0.7 * n_steps
            if not fault and has_time and len(faults) < len(kinds):
                time.sleep(rng.uniform(0, longest_delay_s))
                faults.append(fault := Fault(kinds[len(faults)], pids[victim], time.time()))
                os.kill(fault.pid, signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)
    return faults, pids


def train_with_faults(cluster, data, settings, **fault_plan):
    """Train while a thread injects faults. Return the model, the faults and the pids."""
    with tempfile.NamedTemporaryFile() as log, ThreadPoolExecutor(1) as thread:
        has_ended = threading.Event()
        injector = thread.submit(inject_faults, Path(log.name), has_ended, **fault_plan)
        try:
            model = sf.train(data, "y", settings, cluster=cluster, log=log.name, quiet=True)
        finally:
            has_ended.set()
        return model, *injector.result(DEADLINE_S)


def list_descendants():
    return list_process_tree([current_process()])[1:]


def measure_process(pid):
    """Return how much of each resource a process holds."""
    folder = Path(f"/proc/{pid}")
    status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    maps = [line.split() for line in (folder / "maps").read_text().splitlines()]
    # Ray's object store is one segment, which a process maps when it first has use for it.
    shared = {row[4] for row in maps if row[1].endswith("s") and "plasma" not in "".join(row[5:])}
    return {
        "descriptors": len(list((folder / "fd").iterdir())),
        "threads": int(status["Threads"]),
        "shared segments": len(shared),
        "MiB": int(status["RssAnon"].split()[0]) >> 10,
    }


def measure_resources(survivor):
    """Return each thing that could leak, with its amount and what it may gain."""
    gc.collect()
    pa.default_memory_pool().release_unused()
    resources = {
        f"{who}'s {name}": (amount, ALLOWANCE[name])
        for who, pid in (("driver", os.getpid()), ("survivor", survivor))
        for name, amount in measure_process(pid).items()
    }
    store = "object_store_memory"
    stored = int(ray.cluster_resources()[store] - ray.available_resources()[store]) >> 20
    return resources | {
        "object store's MiB": (stored, 1),
        "processes": (len(list_descendants()), 0),
    }


def wait_for_none(find_problems):
    """Return the problems that remain once things have had time to end."""
    deadline = time.monotonic() + 20
    while (problems := find_problems()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return problems


def run_trial(trial, data, kinds, references, options):
    """Inject these faults into jobs on one cluster. Return them, and what went wrong."""
    rng, faults, problems = random.Random(options.seed), [], []
    with sf.Cluster(2, 1, link=trial.link, timeout_s=options.timeout_s, min_workers=2) as cluster:
        before, n_recoveries = None, 0
        while len(faults) < len(kinds):
            settings = trial.settings if before else FIRST_JOBS[trial.settings]
            expected, baseline_s = references[settings]
            remaining = kinds[len(faults) :] if before else kinds[:1]
            time.sleep(options.pause_s)
            model, injected, pids = train_with_faults(
                cluster,
                data,
                settings,
                victim=trial.victim,
                kinds=remaining,
                longest_delay_s=min(0.3, baseline_s / 30),
                pause_s=options.pause_s,
                rng=rng,
            )
            if not injected:
                sys.exit("the job ended before a fault could be injected; give it more rows")
            faults, n_recoveries = faults + injected, n_recoveries + model.recoveries
            if model.fingerprint != expected:
                problems.append(f"the fingerprint is {model.fingerprint}, and not {expected}")
            if before is None:
                survivor = pids[1 - trial.victim]
                time.sleep(0.5 + options.pause_s)  # The workers let go after `train` has returned.
                before = measure_resources(survivor)
        if pids[1 - trial.victim] != survivor:
            sys.exit("the worker that was spared was taken for lost; raise --timeout-s")
        problems += wait_for_none(
            lambda: [
                f"{name}: {before[name][0]} became {amount}"
                for name, (amount, allowance) in measure_resources(survivor).items()
                if amount > before[name][0] + allowance
            ]
        )
        for name, (amount, _) in measure_resources(survivor).items():
            print(f"  {name:<28}{before[name][0]:>5} ->{amount:>5}")
        started = {process.pid for process in list_descendants()} | {fault.pid for fault in faults}
    problems += wait_for_none(
        lambda: [f"process {pid} outlived the cluster" for pid in started if find_process(pid)]
    )
    problems += [f"{fault} did not fire" for fault in faults if fault.seconds_to_commit is None]
    woken = sum(fault.was_woken for fault in faults)
    print(f"  {len(faults)} faults, {n_recoveries} recoveries, {woken} frozen worker(s) woken")
    report_times("  ", faults)
    return faults, problems


def report_times(prefix, faults):
    for kind in ("kill", "freeze"):
        times = [f.seconds_to_commit for f in faults if f.kind == kind and f.seconds_to_commit]
        if times:
            print(
                f"{prefix}{kind} to next commit: median {statistics.median(times):.2f} s "
                f"({min(times):.2f}-{max(times):.2f}) of {len(times)}",
                flush=True,
            )


def main():
    n_rows, n_features = SHAPES["1Mx28"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--rows", type=int, default=n_rows)
    parser.add_argument("--timeout-s", type=float, default=2.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pause-s", type=float, default=5.0, help="lets the next spare start")
    options = parser.parse_args()
    recovery._SPARES_AFTER_S = 0  # These jobs stand for long ones.
    describe_machine("ray", "pyarrow")
    began = time.monotonic()
    x, y = make_binary(options.rows, n_features)
    table = pa.table({f"f{i}": column for i, column in enumerate(x.T)} | {"y": y})
    references, on_trees, problems = {}, [], []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.parquet"
        pyarrow.parquet.write_table(table, path, row_group_size=1 << 16, use_dictionary=False)
        for settings in FIRST_JOBS.values():  # Compile the kernels.
            sf.train(table[:1000], "y", settings, quiet=True)
        for settings in {*FIRST_JOBS, *FIRST_JOBS.values()}:
            started = time.monotonic()
            fingerprint = sf.train(path, "y", settings, quiet=True).fingerprint
            references[settings] = fingerprint, time.monotonic() - started
        for name, trial in TRIALS.items():
            print(f"\n{name}", flush=True)
            count = max(2, round(options.faults * trial.share_of_faults))
            kinds = ["freeze" if i % FREEZE_EVERY == 1 else "kill" for i in range(count)]
            data = table if trial.is_in_memory else path
            faults, trial_problems = run_trial(trial, data, kinds, references, options)
            on_trees += faults if trial.settings is TREES else []
            problems += [f"{name}: {problem}" for problem in trial_problems]
    print(f"\nAll trees, on {options.rows:,} x {n_features}, with timeout_s={options.timeout_s:g}")
    report_times("  ", on_trees)
    print(f"The soak took {time.monotonic() - began:.0f} s.")
    if problems:
        sys.exit("\n".join(problems))
    print("Every fault fired, every fingerprint is that of one process, and nothing leaked.")


if __name__ == "__main__":
    main()
