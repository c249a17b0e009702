"""Where the time of a fit goes on one thread, and the cycles that a histogram's cell takes."""

import argparse
import time
import warnings
from collections import Counter
from dataclasses import replace
from unittest import mock

import numba
import numpy as np
from fit import WORKS, fit_stampflow
from harness import describe_machine

from stampflow.core.cpu.intrinsics import pointer
from stampflow.core.cpu.threads import ThreadPool
from stampflow.trees.backends.cpu.backend import CpuBackend
from stampflow.trees.boosting_loop import BoostingLoop

STAGES = {
    "add_dense_rows": "histograms",
    "add_sparse_rows": "histograms",
    "search_pairs": "search",
    "split_rows": "partition",
    "_split_sparse_rows": "partition",
}


@numba.njit
def chain(x, count):
    """Each step waits for a multiplication, of 3 cycles, and for an exclusive or, of 1."""
    for i in range(count):
        x = (x * x) ^ i
    return x


@numba.njit
def scatter(words, sums, repeats):
    """The least that a histogram must do, with all of its data in the L1 cache."""
    for value in range(repeats):
        for row in range(len(words)):
            for word in range(4):
                four = pointer(words, 4 * row)[word]
                for k in range(4):
                    pointer(sums, 256 * (4 * word + k))[(four >> 8 * k) & 255] += value


def time_best(function, *arguments):
    times = []
    for _ in range(6):
        began = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - began)
    return min(times)


def profile(x, y, settings):
    """Return the seconds of each stage, and the rows that went into histograms."""
    seconds, rows = Counter(), []

    def timing(owner, method, name):
        original = getattr(owner, method)

        def timed(self, *arguments, **keywords):
            began = time.perf_counter()
            result = original(self, *arguments, **keywords)
            seconds[name(self, *arguments)] += time.perf_counter() - began
            return result

        return mock.patch.object(owner, method, timed)

    def count_rows(backend, nodes, _first_slots):
        rows.append(int(backend.count_rows(np.stack([nodes, nodes], axis=1))[:, 0].sum()))

    with (
        timing(
            ThreadPool, "run", lambda _, kernel, *__: STAGES.get(kernel.__name__, "other kernels")
        ),
        # One kernel for a whole tree would hide its stages.
        mock.patch("stampflow.trees.backends.cpu.backend.fits_one_kernel", return_value=False),
        timing(BoostingLoop, "boost", lambda *_: "rounds"),
        timing(CpuBackend, "build_histograms", count_rows),
    ):
        began = time.perf_counter()
        fit_stampflow(x, y, settings, len(np.unique(y)), 1)
        total = time.perf_counter() - began
    del seconds[None]
    rounds = seconds.pop("rounds")
    return {**seconds, "Python": rounds - seconds.total(), "loading": total - rounds}, sum(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--works", nargs="+", choices=WORKS, default=["1Mx28", "200kx200", "flights", "fashion"]
    )
    warnings.simplefilter("ignore")
    describe_machine()
    cycle_s = time_best(chain, 3, 10**8) / 4e8
    bins = np.random.default_rng(0).integers(0, 256, (128, 16), np.uint8)
    sums = np.zeros((16, 256), np.int64)
    least = time_best(scatter, bins.view(np.uint32), sums, 10**4) / (bins.size * 10**4)
    print(f"{1e-9 / cycle_s:.2f} GHz; a bare scattered addition takes {least / cycle_s:.2f} cycles")
    for work in parser.parse_args().works:
        make, settings, _ = WORKS[work]
        x, y, *_ = make()
        profile(x, y, replace(settings, rounds=1))
        seconds, n_rows = profile(x, y, settings)
        shares = ", ".join(f"{n} {s / sum(seconds.values()):.0%}" for n, s in seconds.items())
        cycles = seconds["histograms"] / (n_rows * x.shape[1]) / cycle_s
        print(f"{work}: {sum(seconds.values()):.1f} s: {shares}; {cycles:.2f} cycles per cell")


if __name__ == "__main__":
    main()
