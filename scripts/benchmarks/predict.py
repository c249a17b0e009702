"""Predicting with 100 trees of depth 8, beside XGBoost's `inplace_predict` and LightGBM."""

import argparse
from functools import partial

from harness import describe_machine, interleave_steps, make_binary, report
from peers import fit_lightgbm, fit_xgboost

import stampflow as sf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 1000, 1_000_000])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    describe_machine("lightgbm", "xgboost-cpu")
    settings, threads = sf.BoostedTrees(max_depth=8), options.threads
    x, y = make_binary(200_000, 28)
    model = sf.train(x, y, settings, threads=threads, quiet=True)
    predictors = {
        "Stampflow": partial(model.predict_proba, threads=threads),
        "XGBoost": fit_xgboost(x, y, settings, 2, threads),
        "LightGBM": partial(fit_lightgbm(x, y, settings, 2, threads), num_threads=threads),
    }
    for n_rows in options.rows:
        rows = make_binary(max(n_rows, 2), 28, seed=7)[0][:n_rows]
        calls = {name: partial(predict, rows) for name, predict in predictors.items()}
        times, unit = interleave_steps(calls, options.repeats), "ms"
        if n_rows < 1000:
            times, unit = {name: [1e3 * t for t in own] for name, own in times.items()}, "us"
        report(f"{n_rows:,} x 28, {threads} threads", times, unit=unit)


if __name__ == "__main__":
    main()
