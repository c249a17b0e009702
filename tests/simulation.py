"""Ranks in this process whose links and calls go wrong by a seeded schedule."""

import collections
import random
import threading

import pyarrow as pa

import stampflow as sf
from stampflow.actors.calls import LocalActorGroup
from stampflow.actors.mesh import WorkerAddress
from stampflow.actors.worker import Worker
from stampflow.cluster.worker_group import WorkerGroup, WorkerPool
from support import SAMPLED

LINK_FAULTS = ("drop", "repeat", "delay", "stale", "cut", "crash")
CALL_FAULTS = ("crash before", "crash after")


class Schedule:
    """Each fault strikes at the n-th message or the n-th call of one slot."""

    def __init__(self, seed, counts, n_faults):
        self.rng, self.seen, self.fired = random.Random(seed), collections.Counter(), []
        self._faults = {}
        for _ in range(n_faults):
            point = self.rng.choice(sorted(counts))
            kinds = LINK_FAULTS if point[0] == "send" else CALL_FAULTS
            self._faults[point, self.rng.randint(1, counts[point])] = self.rng.choice(kinds)

    def pass_point(self, *point):
        self.seen[point] += 1
        if fault := self._faults.pop((point, self.seen[point]), None):
            self.fired.append(fault)
        return fault


class CrashError(Exception):
    pass


class FaultyChannel:
    def __init__(self, channel, worker, peer):
        self._channel, self._worker, self._peer = channel, worker, peer
        self.close = channel.close

    def send(self, message, timeout_s):
        worker = self._worker
        message = message._replace(data=pa.py_buffer(message.data.to_pybytes()), is_lent=False)
        fault, history = worker.schedule.pass_point("send", worker.slot), worker.history[self._peer]
        if fault == "crash":
            raise CrashError
        if fault == "cut":
            self.close()
        if fault == "drop":  # The peer's deadline passes, without the wait.
            threading.Timer(0.01, self.close).start()
        elif fault == "delay":  # Later messages overtake it.
            threading.Timer(0.005, self._send_late, [message]).start()
        else:
            extra = {"repeat": [message], "stale": history[-40:][:1]}.get(fault, [])
            for one in (*extra, message):
                self._channel.send(one, timeout_s)
        history.append(message)

    def _send_late(self, message):
        try:
            self._channel.send(message, 30)
        except OSError:
            return

    def receive(self, timeout_s):
        return self._channel.receive(30)


class FaultyWorker(Worker):
    def __init__(self, pool, slot):
        super().__init__(1)
        self.schedule, self.history, self.slot = pool.schedule, pool.histories[slot], slot
        self.is_dead, self._rank = False, None

    def begin_job(self, generation, rank, *rest):
        self._rank = rank
        return self._risk(super().begin_job, generation, rank, *rest)

    def call_job(self, generation, method, arguments):
        result = self._risk(super().call_job, generation, method, arguments)
        if method == "connect":
            channels = self._job.mesh.group._channels
            channels |= {peer: FaultyChannel(own, self, peer) for peer, own in channels.items()}
        return result

    def _risk(self, call, *arguments):
        fault = self.schedule.pass_point("call", self.slot)
        try:
            if self.is_dead or fault == "crash before":
                raise CrashError
            result = call(*arguments)
            if fault:
                raise CrashError
            return result
        except CrashError:
            self.is_dead = True
            self.end_job(2**62)
            raise sf.WorkerLostError(f"worker {self._rank} died", self._rank) from None


class FaultyPool(WorkerPool):
    """A slot that is emptied may stay empty for a few commits, or for good."""

    def __init__(self, size, schedule, waits=(0, 0, 1, 99)):
        self.schedule, self._waits = schedule, waits
        self.histories = [collections.defaultdict(list) for _ in range(size)]
        self._slots = [FaultyWorker(self, slot) for slot in range(size)]

    def assign_ranks(self):
        self._slots = [FaultyWorker(self, i) if w == 0 else w for i, w in enumerate(self._slots)]
        self._ranks = [worker for worker in self._slots if isinstance(worker, Worker)]
        addresses = [WorkerAddress("127.0.0.1", "local", id(worker)) for worker in self._ranks]
        return LocalActorGroup(self._ranks), addresses

    def has_replacement(self):
        self._slots = [w - 1 if isinstance(w, int) else w for w in self._slots]
        return 0 in self._slots

    def find_lost(self, known):
        return {
            r: "it died"
            for r, worker in enumerate(self._ranks)
            if worker.is_dead and r not in known
        }

    def remove(self, rank, avoid_node=False):
        self._slots[self._ranks[rank].slot] = self.schedule.rng.choice(self._waits)

    def wait_for_replacements(self):
        if all(isinstance(worker, int) and worker for worker in self._slots):
            raise sf.ClusterError("no worker is left")


class SimulatedCluster(sf.Cluster):
    def __init__(self, size, schedule, max_retries=3, **keywords):
        pool = FaultyPool(size, schedule, **keywords)
        self._workers = WorkerGroup(pool, 1, timeout_s=5, max_retries=max_retries)

    def _borrow_workers(self, announce):
        return self._workers


def lose_a_worker(data, label, step, before=lambda: None, settings=SAMPLED, **keywords):
    """Train on 2 workers. After this step, call `before`, and have the second one replaced."""
    cluster = SimulatedCluster(2, Schedule(0, {}, 0), waits=(0,))

    def strike(at, _losses):
        if at == step:
            before()
            cluster._workers.pool._ranks[1].is_dead = True

    return sf.train(
        data, label, settings, cluster=cluster, callbacks=strike, quiet=True, **keywords
    )
