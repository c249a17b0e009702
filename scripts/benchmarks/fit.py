"""Whole fits from arrays in one process, binning included, beside XGBoost and LightGBM."""

import argparse
from functools import partial

from harness import SHAPES, describe_machine, interleave, make_binary, report
from peers import fit_lightgbm, fit_xgboost, loss

import stampflow as sf

HELD_OUT = 100_000


def fit_stampflow(x, y, settings, _n_classes, threads):
    return sf.train(x, y, settings, threads=threads, quiet=True).predict_proba


FITS = {
    "Stampflow": fit_stampflow,
    "XGBoost hist": fit_xgboost,
    "LightGBM": fit_lightgbm,
    "LightGBM quantized": partial(fit_lightgbm, quantized=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    describe_machine("lightgbm", "xgboost-cpu")
    settings = sf.BoostedTrees(rounds=100, max_depth=8)
    for shape in options.shapes:
        n_rows, n_features = SHAPES[shape]
        x, y = make_binary(n_rows + HELD_OUT, n_features)
        for fit in FITS.values():  # Load kernels and libraries.
            fit(x[:5000], y[:5000], sf.BoostedTrees(rounds=2), 2, options.threads)
        arguments = x[:n_rows], y[:n_rows], settings, 2, options.threads
        contenders = {name: partial(fit, *arguments) for name, fit in FITS.items()}
        times, predictors = interleave(contenders, options.repeats)
        notes = {
            name: f"held-out log loss {loss(y[n_rows:], predict(x[n_rows:]), 2):.4f}"
            for name, predict in predictors.items()
        }
        report(f"{shape}, 100 trees of depth 8, {options.threads} threads", times, notes)


if __name__ == "__main__":
    main()
