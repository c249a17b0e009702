"""Count the bytes that a worker sends, on 2 to 64 ranks that are threads of this process.

Bytes are those of the arrays given to `LinkedGroup.send` during the steps, so loading is left out.
For trees, a round of `Exchange.reduce_scatter` carries histograms, unless it is part of a small
`Exchange.sum`, and a round of `Exchange.gather` carries splits.
"""

import argparse
import collections
import contextlib
import functools
import threading
from unittest import mock

from harness import SHAPES, make_binary

import stampflow as sf
from stampflow.accumulators.exchange import Exchange
from stampflow.actors.group import LinkedGroup
from stampflow.actors.job import Job
from stampflow.cluster.worker_group import LocalWorkerPool, WorkerGroup

RANKS = 2, 3, 4, 8, 16, 32, 64
KINDS = "histograms", "splits", "small sums"


class InProcessCluster(sf.Cluster):
    """A cluster whose workers are threads."""

    def __init__(self, size):
        self._workers = WorkerGroup(LocalWorkerPool(size, 1), 1)

    def _borrow_workers(self, announce):
        return self._workers


def count_bytes(size, x, y, settings):
    """Train, and return the model and each kind of traffic's bytes by rank.

    The kind "built" is not sent: it is the whole of the histograms of which a rank sent parts.
    """
    counts, thread = collections.defaultdict(lambda: [0] * size), threading.local()
    lock = threading.Lock()

    def count(kind, rank, *arrays):
        with lock:
            counts[kind][rank] += sum(array.nbytes for array in arrays)

    def label_sends(owner, name, kind, within):
        """Count what a method sends as `kind`, if it is called while the kind is `within`."""
        method = getattr(owner, name)

        @functools.wraps(method)
        def marked(self, *arguments, **keywords):
            outer = getattr(thread, "kind", None)
            thread.kind = kind if outer == within else outer
            if thread.kind == "histograms":
                count("built", self.rank, *arguments[0])
            try:
                return method(self, *arguments, **keywords)
            finally:
                thread.kind = outer

        return mock.patch.object(owner, name, marked)

    send, is_stepping = LinkedGroup.send, [False] * size
    run = Job.run

    @functools.wraps(run)
    def run_counted(job, window):
        is_stepping[job.mesh.group.rank], thread.kind = True, "other"
        try:
            return run(job, window)
        finally:
            is_stepping[job.mesh.group.rank], thread.kind = False, None

    def send_counted(group, peer, stamp, array, *arguments, **keywords):
        if is_stepping[group.rank]:  # A helper thread of the rank has no kind.
            count(getattr(thread, "kind", None) or "other", group.rank, array)
        send(group, peer, stamp, array, *arguments, **keywords)

    with contextlib.ExitStack() as patches:
        for patch in (
            mock.patch.object(Job, "run", run_counted),
            mock.patch.object(LinkedGroup, "send", send_counted),
            label_sends(Exchange, "sum", "small sums", "other"),
            label_sends(Exchange, "max", "small sums", "other"),
            label_sends(Exchange, "reduce_scatter", "histograms", "other"),
            label_sends(Exchange, "all_gather", "splits", "other"),
        ):
            patches.enter_context(patch)
        return sf.train(x, y, settings, cluster=InProcessCluster(size), quiet=True), counts


def measure_trees(size, x, y, settings):
    """Return the busiest rank's traffic of each kind in histograms per node built, and in bytes."""
    _, counts = count_bytes(size, x, y, settings)
    built = counts.pop("built", [0])
    counts["all"] = [sum(by_kind) for by_kind in zip(*counts.values(), strict=True)]
    shares = {kind: max(counts[kind]) / built[0] if built[0] else 0 for kind in KINDS}
    return shares | {"bytes per tree": max(counts["all"]) / settings.rounds}


def measure_network(size, x, y, settings):
    """Return the busiest rank's bytes per step, over the size of the gradient."""
    model, counts = count_bytes(size, x, y, settings)
    about = model.inspect()
    counts.pop("built", None)
    sent = max(sum(by_kind) for by_kind in zip(*counts.values(), strict=True))
    return sent / about["steps"] / (4 * about["parameters"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=RANKS)
    options = parser.parse_args()
    trees = sf.BoostedTrees(rounds=3, max_depth=8)
    for name, shape in SHAPES.items():
        x, y = make_binary(*shape)
        print(f"\nTrees on {name}: workers, histograms, splits, small sums, MB per tree")
        for size in options.ranks:
            tree = measure_trees(size, x, y, trees)
            shares = "".join(f"{tree[kind]:8.3f}" for kind in KINDS)
            print(f"{size:4}{shares}{tree['bytes per tree'] / 1e6:8.1f}", flush=True)
    x, y = make_binary(4 * 4096, 28)
    network = sf.MLP(hidden=(512, 512), epochs=1, batch_size=4096, micro_batches=64)
    print("\nA network: workers, gradients per step")
    for size in options.ranks:
        print(f"{size:4}{measure_network(size, x, y, network):8.2f}", flush=True)


if __name__ == "__main__":
    main()
