"""Train on 8 workers on 4 hosts through faults of every kind, and check that no bit changes.

A driver trains trees and a network in turn, with checkpoints, until all the faults have been
injected. The exit status is 1 if one did not fire, a fingerprint changed, or anything leaked.
"""

import argparse
import collections
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import re
import signal
import time
from pathlib import Path

import hosts
import pyarrow.parquet
from harness import describe_machine, make_binary

import stampflow as sf

MODELS = (
    sf.BoostedTrees(rounds=120, max_depth=4, subsample=0.8),
    sf.MLP(hidden=(32,), epochs=30, batch_size=2000, micro_batches=8, dropout=0.1),
)
#: How many of each kind there are in 200.
KINDS = {"kill": 100, "freeze": 25, "cut": 25, "slow": 42, "node": 4, "driver": 4}
DEADLINE_S = 240
LOG, STOP = Path("log"), Path("stop")


def drive():
    """Go on with the first job that has not finished."""
    with sf.Cluster(8, 1, hosts.ADDRESS, timeout_s=5, min_workers=4, max_retries=10) as cluster:
        for job in itertools.count(sum(event["event"] == "finished" for event in read_log())):
            if STOP.exists():
                return
            sf.train(
                "table.parquet",
                "y",
                MODELS[job % 2],
                cluster=cluster,
                checkpoint_dir=f"job-{job}",
                checkpoint_every=10,
                callbacks=lambda *_: None,  # So that each round or epoch is a commit.
                log=LOG,
                quiet=True,
            )


def read_log(start=0):
    return [json.loads(line) for line in LOG.read_text().split("\n")[start:-1]]


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def list_processes():
    pids = (int(name) for name in os.listdir("/proc") if name.isdecimal())
    lines = {}
    for pid in filter(is_running, pids):
        with contextlib.suppress(OSError):
            lines[pid] = Path(f"/proc/{pid}/cmdline").read_text()[:80]
    return {pid: line for pid, line in lines.items() if pid != 1 and "multiprocessing" not in line}


def wait_until(condition, what):
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        assert time.monotonic() < deadline, f"{what}: nothing happened in {DEADLINE_S} s"
        time.sleep(0.05)


class Soak:
    """A method with the name of a kind injects that fault, and returns once it has fired."""

    def __init__(self, seed):
        self.rng, self.n_read, self.workers = random.Random(seed), 0, {}
        self.start_driver()

    def start_driver(self):
        self.process = multiprocessing.get_context("spawn").Process(target=drive)
        self.process.start()

    def wait_for(self, names, text=""):
        """Read the log on, up to an event of one of these names whose reason has the text."""

        def has_come():
            assert self.process.is_alive(), "the driver has ended"
            for event in read_log(self.n_read):
                self.n_read += 1
                if event["event"] == "worker_started":
                    self.workers[event["pid"]] = event["host"]
                if event["event"] in names and text in event.get("reason", ""):
                    return True
            return False

        wait_until(has_come, names)

    def catch_up(self):
        """Wait for a commit that is later than all that has been logged."""
        n_logged = len(read_log())
        while self.n_read <= n_logged:
            self.wait_for(["committed"])

    def choose_host(self):
        live = {host for pid, host in self.workers.items() if is_running(pid)}
        return self.rng.choice(sorted(live - {hosts.HOSTS[0]}))

    def strike(self, blow):
        pid = self.rng.choice([pid for pid in self.workers if is_running(pid)])
        del self.workers[pid]
        os.kill(pid, blow)
        self.wait_for(["worker_lost"], f"pid {pid} ")
        return pid

    def kill(self):
        self.strike(signal.SIGKILL)

    def freeze(self):
        pid = self.strike(signal.SIGSTOP)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)

    def cut(self):
        hosts.run(f"ip link set to-{(host := self.choose_host())} nomaster")
        self.wait_for(["worker_lost", "link_lost"])
        hosts.run(f"ip link set to-{host} master eth0")
        # Ray may take long to end them, and the job no longer notices what happens to them.
        lost = re.findall(
            r"pid (\d+) ", str([e for e in read_log() if e["event"] == "worker_lost"])
        )
        self.workers = {pid: at for pid, at in self.workers.items() if str(pid) not in lost}

    def slow(self):
        port = f"dev to-{self.choose_host()}"
        hosts.run(f"tc qdisc add {port} root tbf rate 2mbit burst 4k latency 300ms")
        wait_until(lambda: "overlimits 0 " not in hosts.run(f"tc -s qdisc show {port}"), "slow")
        self.catch_up()
        hosts.run(f"tc qdisc delete {port} root")

    def node(self):
        for pid in hosts.run(f"ip netns pids {(host := self.choose_host())}").split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        self.wait_for(["worker_lost"], host)
        hosts.start_node(host, 2)

    def driver(self):
        self.process.kill()
        self.process.join(DEADLINE_S)
        assert self.process.exitcode == -signal.SIGKILL
        self.n_read, self.workers = len(read_log()), {}
        self.start_driver()
        self.wait_for(["loaded"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    hosts.isolate()
    describe_machine("ray")
    began, (x, y) = time.monotonic(), make_binary(20_000, 20)
    table = pyarrow.table({f"f{i}": column for i, column in enumerate(x.T)} | {"y": y})
    pyarrow.parquet.write_table(table, "table.parquet", 2500)
    expected = [sf.train("table.parquet", "y", model, quiet=True).fingerprint for model in MODELS]
    hosts.join_by_switch(4)
    for host in hosts.HOSTS:
        hosts.start_node(host, 2)
    LOG.touch()
    soak, shared_before = Soak(options.seed), set(os.listdir("/dev/shm"))
    kinds = [kind for kind, n in KINDS.items() for _ in range(-(-n * options.faults // 200))]
    soak.rng.shuffle(kinds)
    for number, kind in enumerate(kinds, 1):
        soak.catch_up()
        time.sleep(soak.rng.uniform(0, 0.2))
        getattr(soak, kind)()
        print(f"{number}: {kind}, at {time.monotonic() - began:.0f} s", flush=True)
    STOP.touch()
    soak.process.join(DEADLINE_S)
    assert soak.process.exitcode == 0
    found = [event["fingerprint"] for event in read_log() if event["event"] == "finished"]
    assert found == [expected[job % 2] for job in range(len(found))], "a fingerprint has changed"
    wait_until(lambda: "ray::Actor" not in str(list_processes()), "the workers' end")
    for host in hosts.HOSTS[::-1]:
        hosts.command_on(host, "cluster stop")
    wait_until(lambda: not list_processes(), "the nodes' end")
    assert set(os.listdir("/dev/shm")) <= shared_before, "shared memory has leaked"
    n_recoveries = sum(event["event"] == "recovered" for event in read_log())
    print(f"{dict(collections.Counter(kinds))}: {len(found)} jobs, {n_recoveries} recoveries.")
    print("Every fault fired, every fingerprint is that of one process, and nothing leaked.")


if __name__ == "__main__":
    main()
