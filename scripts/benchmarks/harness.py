"""Interleaved timing, and the generated tables that the benchmarks share."""

import os
import platform
import statistics
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np

SHAPES = {"1Mx28": (1_000_000, 28), "200kx200": (200_000, 200)}


def make_table(n_rows, n_features, seed=0):
    """Return float32 features, and a nonlinear signal of unit variance that the first 20 carry."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n_rows, n_features), dtype=np.float32)
    signal = (
        np.sin(2 * x[:, 0]) * x[:, 1]
        + x[:, 2] * x[:, 3]
        + np.abs(x[:, 4])
        - 0.5 * x[:, 5] ** 2
        + 1.5 * (x[:, 6] > 0.5) * (x[:, 7] < 0)
        + np.tanh(x[:, 8:20] @ np.linspace(-1, 1, 12, dtype=np.float32))
    ).astype(np.float64)
    return x, (signal - signal.mean()) / signal.std()


def make_binary(n_rows, n_features, seed=0):
    """Return the features of `make_table`, and noisy binary labels."""
    x, signal = make_table(n_rows, n_features, seed)
    noise = np.random.default_rng(seed + 1).logistic(size=n_rows)
    return x, (2 * signal + noise > 0).astype(np.float32)


def interleave(contenders, repeats):
    """Run each contender once per pass. Return its times, and its last result."""
    times, results = {name: [] for name in contenders}, {}
    for _ in range(repeats):
        for name, run in contenders.items():
            began = time.perf_counter()
            results[name] = run()
            times[name].append(time.perf_counter() - began)
    return times, results


def interleave_steps(contenders, repeats=31, turn_s=0.25):
    """Return each contender's mean milliseconds per call, in each of its turns.

    A turn begins with calls that are not timed, while the threads of the one before stop spinning.
    """
    times = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, step in contenders.items():
            for duration_s in (0.15, turn_s):
                began, count = time.perf_counter(), 0
                while (elapsed_s := time.perf_counter() - began) < duration_s:
                    step()
                    count += 1
            times[name].append(1e3 * elapsed_s / count)
    return times


def report(title, times, notes=None, unit="s"):
    """Print each median, and its ratio to the first contender's."""
    print(f"\n{title}")
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    baseline = next(iter(medians.values()))
    for name, samples in times.items():
        spread = f"({min(samples):.2f}-{max(samples):.2f})"
        note = (notes or {}).get(name, "")
        ratio = medians[name] / baseline
        print(f"  {name:<22}{medians[name]:7.2f} {unit} {spread:<17}{ratio:5.2f}x  {note}")


def describe_machine(*packages):
    """Print the CPU, and the versions of Numba and these packages."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    versions = ", ".join(f"{name} {version(name)}" for name in ("numba", *packages))
    print(f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores; {versions}")
