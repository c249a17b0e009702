"""Whole fits from memory in one process, binning included, beside the peers."""

import argparse
import runpy
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse
from harness import SHAPES, describe_machine, interleave, make_binary, make_table, report
from peers import fit_catboost, fit_hessboost, fit_lightgbm, fit_sklearn, fit_xgboost, loss
from scipy import special

import stampflow as sf
import stampflow.graph as sg
from stampflow.demo import split_flights

HELD_OUT = 100_000


def hold_out(x, y):
    return x[:-HELD_OUT], y[:-HELD_OUT], x[-HELD_OUT:], y[-HELD_OUT:]


def generated(n_rows, n_features):
    """A table of under 20 columns lacks some that carry the signal, which adds to its noise."""
    x, y = make_binary(n_rows + HELD_OUT, max(n_features, 20))
    return hold_out(np.ascontiguousarray(x[:, :n_features]), y)


def few_values():
    """Each column is rounded to one of six values."""
    x, y = make_binary(500_000 + HELD_OUT, 60)
    return hold_out(np.floor(1.5 * x).clip(-3, 2), y)


def sparse(n_rows, n_columns, n_values):
    """Each row has one value in each of `n_values` runs of columns. A fifth of them all matter."""
    rng, n_rows, run = np.random.default_rng(0), n_rows + HELD_OUT, n_columns // n_values
    columns = rng.integers(0, run, (n_rows, n_values), np.int32)
    columns += run * np.arange(n_values, dtype=np.int32)
    values, starts = rng.standard_normal(columns.size, np.float32), n_values * np.arange(n_rows + 1)
    x = scipy.sparse.csr_matrix((values, columns.reshape(-1), starts), (n_rows, n_columns))
    signal = x @ (rng.normal(size=n_columns) * (rng.random(n_columns) < 0.2))
    return hold_out(x, 1.0 * (signal + 0.5 * rng.logistic(size=n_rows) > 0))


def many_classes():
    """Each of 200 classes is a cloud of points about a centre of its own."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 200, 10_000 + HELD_OUT)
    return hold_out((rng.normal(size=(200, 10))[y] + rng.normal(size=(len(y), 10))).astype("f4"), y)


def many_categories():
    """Ten columns of numbers, and one of 200,000 categories that each have an effect."""
    x, signal = make_table(1_000_000 + HELD_OUT, 20)
    rng, frame = np.random.default_rng(1), pd.DataFrame(x[:, :10]).add_prefix("x")
    codes = rng.integers(0, 200_000, len(x))
    frame["id"] = pd.Categorical.from_codes(codes, [f"id{i}" for i in range(200_000)])
    signal += rng.normal(size=200_000)[codes]
    return hold_out(frame, 1.0 * (2 * signal + rng.logistic(size=len(x)) > 0))


def flights():
    tables = split_flights()
    whole = pa.concat_tables(tables).to_pandas(strings_to_categorical=True)
    frames = whole[: len(tables[0])].copy(), whole[len(tables[0]) :].copy()
    return [part for frame in frames for part in (frame, 1.0 * frame.pop("late").to_numpy())]


def fashion():
    read = runpy.run_path(Path(__file__).parents[2] / "examples" / "fashion_mnist.py")["read"]
    parts = []
    for table in (read("train"), read("t10k")):
        images = table["image"].combine_chunks().to_numpy_ndarray()
        parts += [images.reshape(len(table), -1).astype(np.float32), table["label"].to_numpy()]
    return parts


def fit_stampflow(x, y, settings, n_classes, threads):
    settings = replace(settings, objective="binary" if n_classes == 2 else "multiclass")
    return sf.train(x, y, settings, threads=threads, quiet=True).predict_proba


def fit_in_ops(x, y, settings, _n_classes, threads):
    settings = replace(settings, objective=lambda label, score: sg.softplus(score) - label * score)
    model = sf.train(x, y, settings, threads=threads, quiet=True)
    return lambda rows: special.expit(model.predict(rows))


FITS = {
    "Stampflow": fit_stampflow,
    "XGBoost": fit_xgboost,
    "hessboost": fit_hessboost,
    "LightGBM": fit_lightgbm,
    "LightGBM-quantized": partial(fit_lightgbm, quantized=True),
    "CatBoost": fit_catboost,
    "scikit-learn": fit_sklearn,
    "loss-in-ops": fit_in_ops,
}
PEERS, DEEP = list(FITS)[1:-1], sf.BoostedTrees(max_depth=8)
BEST_FIRST = ["hessboost", "LightGBM", "LightGBM-quantized"]
TALL = partial(generated, *SHAPES["1Mx28"])
#: Each workload's maker, its settings, and who else runs it.
WORKS = {
    "small": (partial(generated, 5000, 12), sf.BoostedTrees(rounds=1000), PEERS),
    "middling": (partial(generated, 50_000, 20), sf.BoostedTrees(rounds=500), PEERS),
    "few-values": (few_values, DEEP, PEERS),
    "1Mx28": (TALL, DEEP, [*PEERS, "loss-in-ops"]),
    "200kx200": (partial(generated, *SHAPES["200kx200"]), DEEP, PEERS),
    "flights": (flights, replace(DEEP, rounds=200), PEERS),
    "fashion": (fashion, sf.BoostedTrees(rounds=10), PEERS),
    "255-leaves": (TALL, sf.BoostedTrees(max_leaves=255), BEST_FIRST),
    "sparse": (
        partial(sparse, 1_000_000, 2000, 20),
        sf.BoostedTrees(max_leaves=255, rounds=20),
        BEST_FIRST,
    ),
    "sparse-depth-8": (partial(sparse, 200_000, 3000, 24), replace(DEEP, rounds=50), PEERS[:4]),
    "200-classes": (many_classes, sf.BoostedTrees(rounds=20), PEERS[:4]),
    "200k-categories": (many_categories, sf.BoostedTrees(rounds=50), PEERS[2:4]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--beside", nargs="*", choices=FITS, default=list(FITS), help="the peers")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    describe_machine("lightgbm", "xgboost-cpu", "scikit-learn")
    # The kernel for small tables is compiled only once a process has met 500 rounds.
    fit_stampflow(*generated(100, 2)[:2], sf.BoostedTrees(rounds=500), 2, 1)
    for work in options.works:
        make, settings, others = WORKS[work]
        fits = {name: FITS[name] for name in ("Stampflow", *filter(options.beside.count, others))}
        x, y, held_x, held_y = make()
        shared = len(np.unique(y)), options.threads
        for fit in fits.values():  # Load kernels and libraries.
            fit(x[:2000], y[:2000], replace(settings, rounds=1), *shared)
        contenders = {name: partial(fit, x, y, settings, *shared) for name, fit in fits.items()}
        times, predictors = interleave(contenders, options.repeats)
        notes = {
            name: f"held-out log loss {loss(held_y, predict(held_x), shared[0]):.4f}"
            for name, predict in predictors.items()
        }
        report(f"{work}, {settings.rounds} rounds, {options.threads} threads", times, notes)


if __name__ == "__main__":
    main()
