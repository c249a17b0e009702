"""Rows per second of `train` on Ray workers of one thread, beside PyTorch's DDP on Gloo."""

import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from gloo import start_pair
from harness import describe_machine

import stampflow as sf

#: The widths, the batch, and the steps of one turn.
MLPS = {
    "small": ((28, 128, 64, 2), 256, 2048),
    "medium": ((784, 512, 256, 10), 256, 512),
    "large": ((1024, 1024, 1024, 10), 1024, 64),
    "deep": ((1024,) * 7 + (10,), 1024, 32),
}
STEPS_PER_EPOCH, REPEATS = 16, 7


def make_rows(widths, batch_size):
    rng, n_rows = np.random.default_rng(0), STEPS_PER_EPOCH * batch_size
    return rng.standard_normal((n_rows, widths[0]), "float32"), rng.integers(0, widths[-1], n_rows)


def count_micro_batches(batch_size):
    """Return the default. Given as a setting, it keeps all the workers in use."""
    return min(batch_size // 128, 4)


def with_stampflow(cluster, widths, batch_size, n_steps, **keywords):
    """Time the steps between the job's first commit and its last, as its log has them."""
    epochs = n_steps // STEPS_PER_EPOCH
    settings = sf.MLP(
        objective="multiclass",
        hidden=widths[1:-1],
        epochs=epochs,
        batch_size=batch_size,
        **keywords,
    )
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        sf.train(*make_rows(widths, batch_size), settings, cluster=cluster, log=log, quiet=True)
        events = map(json.loads, log.read_text().splitlines())
        first, *_, last = (event for event in events if event["event"] == "committed")
    return (last["step"] - first["step"]) * batch_size / (last["time"] - first["time"])


def with_ddp(rank, state, widths, batch_size, n_steps):
    """Each rank draws its half of a batch from tensors in memory, with no loader in between."""
    import torch

    x, y = (torch.from_numpy(part[rank::2].copy()) for part in make_rows(widths, batch_size))
    layers = [(torch.nn.Linear(*pair), torch.nn.ReLU()) for pair in itertools.pairwise(widths)]
    plain = torch.nn.Sequential(*[*itertools.chain(*layers)][:-1])
    model = torch.nn.parallel.DistributedDataParallel(plain, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    epochs = (torch.randperm(len(x)).chunk(STEPS_PER_EPOCH) for _ in itertools.count())
    for step, rows in zip(range(-2, n_steps), itertools.chain.from_iterable(epochs), strict=False):
        if step == 0:
            began = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return n_steps * batch_size / (time.perf_counter() - began)


def measure(name, one, two, call):
    shape, parts = MLPS[name], count_micro_batches(MLPS[name][1])
    if name == "deep":
        contenders = {
            "2 stages, 1F1B": lambda: with_stampflow(two, *shape, stages=2),
            "2 stages, GPipe": lambda: with_stampflow(two, *shape, stages=2, schedule="gpipe"),
        }
    else:
        contenders = {
            "2 replicas": lambda: with_stampflow(two, *shape, micro_batches=parts),
            "PyTorch DDP": lambda: min(call(with_ddp, *shape)),
        }
    contenders["1 worker"] = lambda: with_stampflow(one, *shape)
    turns = [[run() for run in contenders.values()] for _ in range(REPEATS)]
    print(f"\nMLP {'-'.join(map(str, shape[0]))}, batch {shape[1]}")
    ours = statistics.median(turn[0] for turn in turns)
    for title, rates in zip(contenders, zip(*turns, strict=True), strict=True):
        rate, spread = statistics.median(rates), f"({min(rates):,.0f}-{max(rates):,.0f})"
        print(f"  {title:<18}{rate:>10,.0f} rows/s {spread:<24}{ours / rate:5.2f}x", flush=True)


def main():
    describe_machine("ray", "torch")
    with start_pair() as call, sf.Cluster(1, 1) as one, sf.Cluster(2, 1) as two:
        for name in sys.argv[1:] or MLPS:
            measure(name, one, two, call)


if __name__ == "__main__":
    main()
