"""Grow a regression tree from your own Ray tasks, with its sums in a cluster's accumulator.

A slot is (node, feature, bin), and a level of the tree is one stamp. A task that is retried, or
that is late, cannot change a sum.
"""

import numpy as np
import ray

import stampflow as sf

N_SHARDS, N_FEATURES, N_BINS, DEPTH = 4, 5, 16, 3


def load_shard(shard):
    rng = np.random.default_rng(shard)
    bins = rng.integers(0, N_BINS, (20_000, N_FEATURES))
    return bins, 2.0 * (bins[:, 1] > 7) + (bins[:, 3] > 3) + rng.normal(size=len(bins))


@ray.remote
def add_shard(sums, level, splits, shard):
    """Add a shard's labels and counts. Node `n` has the children `2n` and `2n + 1`."""
    bins, labels = load_shard(shard)
    nodes = np.ones(len(bins), int)
    for node, (feature, last_bin) in sorted(splits.items()):
        rows = nodes == node
        nodes[rows] = 2 * node + (bins[rows, feature] > last_bin)
    for feature, column in enumerate(bins.T):
        ids = np.column_stack([np.full(len(bins), feature), column])
        sums.add_async(level, nodes, ids, labels, np.ones(len(bins)), sender=(shard, feature))
    sums.wait()


def find_split(stats, node):
    """Return the feature and the last bin on the left that lower the squared error most."""
    slots, totals = stats.partition_ids == node, np.zeros((2, N_FEATURES, N_BINS))
    totals[:, *stats.feature_ids[slots].T] = stats.gradients[slots], stats.hessians[slots]
    left = totals.cumsum(axis=2)
    scores = sum(labels**2 / (counts + 1) for labels, counts in (left, left[..., -1:] - left))
    return divmod(int(scores.argmax()), N_BINS)


with sf.Cluster(workers=2) as cluster, cluster.accumulator(stamp=0) as sums:
    splits = {}
    for level in range(DEPTH):
        tasks = [add_shard.remote(sums, level, splits, shard) for shard in range(N_SHARDS)]
        ray.get(tasks, timeout=300)
        stats = sums.flush(level, next_stamp=level + 1)
        splits |= {int(node): find_split(stats, node) for node in np.unique(stats.partition_ids)}

for node, (feature, last_bin) in splits.items():
    print(f"node {node}: feature {feature}, bins up to {last_bin} go left")
