"""Whole fits from memory in one process, binning included, beside the peers."""

import argparse
import runpy
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import scipy.sparse
from harness import SHAPES, describe_machine, interleave, make_binary, report
from peers import fit_catboost, fit_lightgbm, fit_sklearn, fit_xgboost, loss
from scipy import special

import stampflow as sf
import stampflow.graph as sg
from stampflow.demo import split_flights

HELD_OUT = 100_000


def hold_out(x, y):
    return x[:-HELD_OUT], y[:-HELD_OUT], x[-HELD_OUT:], y[-HELD_OUT:]


def generated(shape):
    n_rows, n_features = SHAPES[shape]
    return hold_out(*make_binary(n_rows + HELD_OUT, n_features))


def sparse():
    """Each row has one value in each hundred of 2,000 columns. A fifth of the columns matter."""
    rng, n_rows = np.random.default_rng(0), 1_000_000 + HELD_OUT
    columns = 100 * np.arange(20, dtype=np.int32) + rng.integers(0, 100, (n_rows, 20), np.int32)
    values, starts = rng.standard_normal(columns.size, np.float32), 20 * np.arange(n_rows + 1)
    x = scipy.sparse.csr_matrix((values, columns.reshape(-1), starts), (n_rows, 2000))
    signal = x @ (rng.normal(size=2000) * (rng.random(2000) < 0.2))
    return hold_out(x, 1.0 * (signal + 0.5 * rng.logistic(size=n_rows) > 0))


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
    "LightGBM": fit_lightgbm,
    "LightGBM-quantized": partial(fit_lightgbm, quantized=True),
    "CatBoost": fit_catboost,
    "scikit-learn": fit_sklearn,
    "loss-in-ops": fit_in_ops,
}
PEERS, DEEP = list(FITS)[1:-1], sf.BoostedTrees(max_depth=8)
#: Each workload's maker, its settings, and who else runs it.
WORKS = {
    "1Mx28": (partial(generated, "1Mx28"), DEEP, [*PEERS, "loss-in-ops"]),
    "200kx200": (partial(generated, "200kx200"), DEEP, PEERS),
    "flights": (flights, replace(DEEP, rounds=200), PEERS),
    "fashion": (fashion, sf.BoostedTrees(rounds=10), PEERS),
    "255-leaves": (partial(generated, "1Mx28"), sf.BoostedTrees(max_leaves=255), PEERS[1:3]),
    "sparse": (sparse, sf.BoostedTrees(max_leaves=255, rounds=20), PEERS[1:3]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--beside", nargs="*", choices=FITS, default=list(FITS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    describe_machine("lightgbm", "xgboost-cpu", "scikit-learn")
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
