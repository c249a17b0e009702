"""`Auto` on a large table, against a plain fit with the rounds and the depth that it ends with."""

import argparse
import resource
import time

import numpy as np
from harness import describe_machine

import stampflow as sf


def make_table(n_rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n_rows, 28), np.float32)
    signal = x[:, 0] * x[:, 1] + np.sin(2 * (x[:, 2] + x[:, 3])) + 0.3 * x[:, 4:12].sum(axis=1)
    return x, signal + rng.logistic(size=n_rows) > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    table, held_out = make_table(parser.parse_args().rows, 0), make_table(200_000, 1)
    describe_machine()

    def measure(settings):
        began = time.perf_counter()
        model = sf.train(*table, settings, threads=2, quiet=True)
        seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF)
        loss = model.evaluate(*held_out)["log_loss"]
        print(f"{model}: {seconds:.1f} s, log loss {loss:.4f}, {peak.ru_maxrss >> 10} MiB so far")
        return model

    sf.train(*make_table(140_000, 2), sf.Auto(), quiet=True)  # Compile the kernels.
    (member,) = measure(sf.Auto())._learned.members
    size = member.model.summarize()
    print(member.name, size, len(member.formulas), "features")
    measure(sf.BoostedTrees(rounds=size["rounds"], max_depth=size["depth"]))


if __name__ == "__main__":
    main()
