"""The two reductions that training runs, between two processes, on our links beside Gloo.

A network's step all-reduces its float32 gradients. A tree's node reduce-scatters int64 histograms.
Both are run here by the trainer's own code, with no model around them.
"""

import functools
import statistics
import time

import numpy as np
from gloo import start_pair
from harness import describe_machine

from stampflow.accumulators.exchange import Exchange
from stampflow.actors.mesh import Mesh, Topology, WorkerAddress
from stampflow.nets.planning.grid import Grid
from stampflow.nets.planning.layout import Layout
from stampflow.nets.planning.parameters import Parameter, Role
from stampflow.nets.training.grad_reducer import GradientReducer

SIZES_KIB = 1, 128, 1024, 16384, 65536
N_LAYERS = 4
LINKS = "shared_memory", "tcp", "tcp+tls", "flight"


class CopyGradients:
    """An optimizer whose new weights are the summed gradients, which makes a step an all-reduce."""

    n_states = 0

    def bind(self, weights, gradients, states, options):
        return functools.partial(np.copyto, weights, gradients)


def reduce_gradients(exchange, n_bytes):
    """Return a call that all-reduces the gradients of equal layers, as two replicas do."""
    group, shape = exchange.group, (n_bytes // 4 // N_LAYERS,)
    layout = Layout.arrange(
        [Parameter(f"w{i}", shape, Role.DENSE, None, i) for i in range(N_LAYERS)]
    )
    weights = group.allocate(layout.size, "float32")
    reducer = GradientReducer(layout, weights, Grid(2, 1, 2), group, CopyGradients())
    reducer.targets[group.rank][:] = group.rank + 1

    def step():
        reducer.begin(exchange.next_stamp())
        for bucket in range(len(layout.buckets)):
            reducer.add(group.rank, 0.5, bucket)
        for bucket in range(len(layout.buckets)):
            reducer.collect(bucket)
            reducer.apply(bucket)
        reducer.gather()
        return weights

    return step


def reduce_histograms(exchange, n_bytes):
    """Return a call that reduce-scatters histograms which lie where the trees build theirs."""
    histograms = exchange.group.allocate(n_bytes // 8, "int64")
    histograms[:] = exchange.rank + 1
    return functools.partial(exchange.reduce_scatter, np.split(histograms, 2), lend=True)


def reduce_on_gloo(reduction, rank, n_bytes):
    """Return a call that does the same on Gloo."""
    import torch.distributed

    gradients = torch.full([n_bytes // 4], rank + 1.0)
    histograms = torch.full([n_bytes // 8], rank + 1)
    sums = torch.empty_like(histograms.chunk(2)[rank])

    def step():
        if reduction is reduce_gradients:
            torch.distributed.all_reduce(gradients)
            return gradients
        torch.distributed.reduce_scatter(sums, list(histograms.chunk(2)))
        return sums

    return step


def open_meshes(rank, state, links, hosts):
    workers = [WorkerAddress(host, host, 0) for host in hosts]
    for link in links:  # Gloo does not encrypt.
        name, _, tls = link.partition("+")
        state[link] = Mesh(rank, Topology(workers, name, b"s" * 32, 30, tls=bool(tls)))
    return {link: state[link].addresses for link in links}


def connect(rank, state, addresses):
    for link in addresses[0]:
        state[link].connect([by_link[link] for by_link in addresses])
        state[link, "exchange"] = Exchange(state[link].group, 0)


def time_calls(rank, state, reduction, link, kib):
    """Return the median milliseconds of a call. The first call of all is checked."""
    if (key := (reduction, link, kib)) not in state:
        if link == "gloo":
            state[key] = reduce_on_gloo(reduction, rank, kib << 10)
        else:
            state[key] = reduction(state[link, "exchange"], kib << 10)
        assert (state[key]() == 3).all()
    times = []
    for _ in range(40 if kib <= 1024 else 4):
        began = time.perf_counter()
        state[key]()
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times)


def measure(call, links=LINKS, hosts=("127.0.0.1",) * 2, sizes_kib=SIZES_KIB, repeats=5):
    call(connect, call(open_meshes, links, hosts))
    for reduction in (reduce_gradients, reduce_histograms):
        print(f"\n{reduction.__name__}")
        for kib in sizes_kib:
            turns = [
                [max(call(time_calls, reduction, link, kib)) for link in ("gloo", *links)]
                for _ in range(repeats)
            ]
            gloo, *ours = np.median(turns, axis=0)
            pairs = zip(links, ours, strict=True)
            row = "".join(f"  {link} {ms:7.3f} ms ({gloo / ms:5.2f}x)" for link, ms in pairs)
            print(f"{kib:>6} KiB: gloo {gloo:7.3f} ms{row}", flush=True)


def main():
    describe_machine("pyarrow", "torch")
    with start_pair() as call:
        measure(call)


if __name__ == "__main__":
    main()
