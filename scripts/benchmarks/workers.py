"""Whole fits on 2 workers of 1 thread, beside XGBoost on 2 workers of its own collective.

Both sets of workers are started beforehand. XGBoost's already hold their halves of the table,
while Stampflow's time includes sending the halves from the driver.
"""

import argparse
import multiprocessing
from functools import partial

import xgboost
from harness import SHAPES, describe_machine, interleave, make_binary, report
from peers import xgboost_parameters
from xgboost.tracker import RabitTracker

import stampflow as sf

WORKERS = 2
DEADLINE_S = 1800


def serve_xgboost(rank, shape, pipe):
    x, y = make_binary(*shape)
    own = slice(len(y) * rank // WORKERS, len(y) * (rank + 1) // WORKERS)
    while pipe.poll(DEADLINE_S):
        tracker, settings = pipe.recv()
        parameters = xgboost_parameters(settings, 2, threads=1)
        with xgboost.collective.CommunicatorContext(**tracker, dmlc_task_id=str(rank)):
            matrix = xgboost.QuantileDMatrix(x[own], y[own], max_bin=256, nthread=1)
            xgboost.train(parameters, matrix, settings.rounds)
            world = xgboost.collective.get_world_size()
        pipe.send(world)


def fit_xgboost(pipes, settings):
    tracker = RabitTracker(WORKERS, "127.0.0.1")
    tracker.start()
    for pipe in pipes:
        pipe.send((tracker.worker_args(), settings))
    for pipe in pipes:
        if not pipe.poll(DEADLINE_S) or pipe.recv() != WORKERS:
            raise RuntimeError("an XGBoost worker did not train in the collective")
    tracker.wait_for(DEADLINE_S)


def measure(name, cluster, single, repeats):
    context = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    for rank in range(WORKERS):
        ours, theirs = context.Pipe()
        pipes.append(ours)
        processes.append(context.Process(target=serve_xgboost, args=(rank, SHAPES[name], theirs)))
        processes[-1].start()
    try:
        x, y = make_binary(*SHAPES[name])
        fits = {
            "Stampflow": partial(sf.train, x, y, cluster=cluster, quiet=True),
            "XGBoost collective": partial(fit_xgboost, pipes),
            "Stampflow, 1 worker": partial(sf.train, x, y, cluster=single, quiet=True),
        }
        for fit in fits.values():  # Load kernels and libraries.
            fit(sf.BoostedTrees(rounds=1))
        settings = sf.BoostedTrees(rounds=100, max_depth=8)
        times, models = interleave({n: partial(fit, settings) for n, fit in fits.items()}, repeats)
    finally:
        for process in processes:
            process.kill()
    notes = {n: f"fingerprint {model.fingerprint[:12]}" for n, model in models.items() if model}
    report(f"{name}, 100 trees of depth 8, {WORKERS} workers of 1 thread", times, notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--link", choices=["shared_memory", "tcp", "flight"], default="shared_memory"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    describe_machine("ray", "xgboost-cpu")
    with sf.Cluster(WORKERS, threads=1, link=options.link) as cluster, sf.Cluster(1, 1) as single:
        for name in options.shapes:
            measure(name, cluster, single, options.repeats)


if __name__ == "__main__":
    main()
