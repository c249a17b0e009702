"""Sums, trees and networks on two hosts of one thread each, beside Gloo, XGBoost and PyTorch's DDP.

The hosts are network namespaces. Stampflow trains with encryption, which the peers do not have.
"""

import argparse
import statistics
from functools import partial

import all_reduce
import hosts
import networks
import pyarrow.parquet
import xgboost
from gloo import start_pair
from harness import SHAPES, describe_machine, interleave, make_binary, report
from peers import xgboost_parameters
from xgboost.tracker import RabitTracker

import stampflow as sf


def fit_on_rank(rank, state, shape, settings, tracker):
    if shape not in state:
        state[shape] = [part[rank::2].copy() for part in make_binary(*shape)]
    with xgboost.collective.CommunicatorContext(**tracker, dmlc_task_id=str(rank)):
        matrix = xgboost.QuantileDMatrix(*state[shape], max_bin=256, nthread=1)
        xgboost.train(xgboost_parameters(settings, 2, threads=1), matrix, settings.rounds)


def fit_xgboost(call, shape, settings):
    tracker = RabitTracker(2, hosts.HOSTS[0])
    tracker.start()
    call(fit_on_rank, shape, settings, tracker.worker_args())
    tracker.wait_for(600)


def measure_trees(call, cluster, rounds, repeats):
    """Each worker holds its half beforehand: XGBoost's as an array, and ours as Parquet."""
    for name, shape in SHAPES.items():
        x, y = make_binary(*shape)
        table = pyarrow.table({f"f{i}": column for i, column in enumerate(x.T)} | {"y": y})
        pyarrow.parquet.write_table(table, name + ".parquet", len(y) // 8, use_dictionary=False)
        fits = {
            "Stampflow": partial(sf.train, name + ".parquet", "y", cluster=cluster, quiet=True),
            "XGBoost collective": partial(fit_xgboost, call, shape),
        }
        for fit in fits.values():  # Load kernels and libraries.
            fit(sf.BoostedTrees(rounds=1, max_depth=8))
        settings = sf.BoostedTrees(rounds=rounds, max_depth=8)
        times, _ = interleave({n: partial(fit, settings) for n, fit in fits.items()}, repeats)
        report(f"{name}, {rounds} trees of depth 8", times)


def measure_networks(call, cluster, repeats):
    for name, n_steps in (("small", 256), ("medium", 64), ("large", 32)):
        widths, batch_size, _ = networks.MLPS[name]
        shape = widths, batch_size, n_steps
        ours = partial(networks.with_stampflow, cluster, *shape)
        both = partial(ours, micro_batches=networks.count_micro_batches(batch_size))
        turns = [(ours(), both(), min(call(networks.with_ddp, *shape))) for _ in range(repeats)]
        *rates, ddp = map(statistics.median, zip(*turns, strict=True))
        chosen, forced = (f"{rate:,.0f} ({rate / ddp:.2f}x)" for rate in rates)
        print(f"MLP {widths}, rows/s: {chosen}; on 2 replicas {forced}; DDP {ddp:,.0f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shaped", action="store_true", help="1 Gbit/s, with 1 ms each way")
    parser.add_argument("--parts", nargs="+", default=["sums", "trees", "networks"])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    hosts.isolate()
    describe_machine("ray", "torch", "xgboost-cpu")
    if options.shaped:
        hosts.join_by_slow_link("1gbit", 0.001)
    else:
        hosts.join_by_switch(2)
    pair = hosts.HOSTS[:2]
    with start_pair(on_hosts=True) as call:
        if "sums" in options.parts:
            sizes = (1024, 4096) if options.shaped else (1, 1024, 16384, 65536)
            all_reduce.measure(call, ("tcp", "tcp+tls"), pair, sizes, options.repeats)
        if options.parts == ["sums"]:
            return
        for host in pair:
            hosts.start_node(host, 1)
        with sf.Cluster(2, 1, hosts.ADDRESS) as cluster:
            if "trees" in options.parts:
                measure_trees(call, cluster, options.rounds, options.repeats)
            if "networks" in options.parts:
                measure_networks(call, cluster, options.repeats)
    for host in pair[::-1]:
        hosts.command_on(host, "cluster stop")


if __name__ == "__main__":
    main()
