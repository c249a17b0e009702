"""All that a machine with a GPU should run: the tests that need one, then times and a profile.

A fit is 100 trees of depth 8 from host memory, with binning. It fails unless the GPU gives the
CPU's fingerprint. XGBoost's GPU joins in if the installed XGBoost was built with CUDA.
"""

import argparse
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import xgboost
from harness import describe_machine, interleave, make_binary, report
from peers import xgboost_parameters

import stampflow as sf
from stampflow.actors.devices import open_device
from stampflow.core.cpu.threads import available_cpus
from stampflow.trees.backends.cuda.device import Device


def fit_xgboost(x, y, settings):
    parameters = xgboost_parameters(settings, 2, available_cpus()) | {"device": "cuda"}
    data = xgboost.QuantileDMatrix(x, y, max_bin=parameters["max_bin"])
    return xgboost.train(parameters, data, settings.rounds)


def profile(fit):
    """Print each kernel's time, with a wait after every launch."""
    seconds, counts, launch = Counter(), Counter(), Device.launch

    def timed_launch(device, kernel, *arguments):
        device.synchronize()
        began = time.perf_counter()
        launch(device, kernel, *arguments)
        device.synchronize()
        seconds[kernel] += time.perf_counter() - began
        counts[kernel] += 1

    with mock.patch.object(Device, "launch", timed_launch):
        (total,) = interleave({"fit": fit}, 1)[0]["fit"]
    for kernel, own in seconds.most_common():
        print(f"  {kernel:<22}{own:7.3f} s in {counts[kernel]:,} launches")
    print(f"  {'the whole fit':<22}{total:7.3f} s")


def compare(n_rows, n_features, settings, repeats):
    x, y = make_binary(n_rows, n_features)
    train = partial(sf.train, x, y, settings, quiet=True)
    fits = {"Stampflow, GPU": partial(train, device="cuda"), "Stampflow, all CPUs": train}
    if xgboost.build_info()["USE_CUDA"]:
        fits["XGBoost, GPU"] = partial(fit_xgboost, x, y, settings)
    interleave(fits, 1)  # Each loads or compiles its kernels.
    times, models = interleave(fits, repeats)
    report(f"A fit to {n_rows:,} x {n_features}", times)
    model = models["Stampflow, GPU"]
    if model.fingerprint != models["Stampflow, all CPUs"].fingerprint:
        sys.exit("The GPU and the CPU gave different models.")
    print(f"  Both give the fingerprint {model.fingerprint[:16]}.\n")
    profile(fits["Stampflow, GPU"])
    calls = {name: partial(model.predict_raw, x, device=name) for name in ("cuda", "cpu")}
    times, scores = interleave(calls, repeats)
    report("Predicting those rows", times)
    if scores["cuda"].tobytes() != scores["cpu"].tobytes():
        sys.exit("The GPU and the CPU gave different predictions.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["10000000x28", "1000000x200"])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    describe_machine("pyarrow")
    try:
        print(open_device("cuda"))
    except sf.StampflowError as error:
        sys.exit(f"error: {error}")
    has_cuda = xgboost.build_info()["USE_CUDA"]
    print(f"XGBoost {xgboost.__version__}" + ", which lacks CUDA and is left out" * (not has_cuda))
    if not options.no_tests:
        tests = [sys.executable, "-m", "pytest", "--quiet", "-m", "gpu", "tests/cuda"]
        subprocess.run(tests, cwd=Path(__file__).parents[2], check=True, timeout=3600)
    settings = sf.BoostedTrees(rounds=options.rounds, max_depth=8)
    for shape in options.shapes:
        compare(*map(int, shape.split("x")), settings, options.repeats)


if __name__ == "__main__":
    main()
