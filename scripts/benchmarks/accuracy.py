"""Held-out loss and time on real tables, with every library at its defaults.

The folder has Parquet files, each with a `label` column and a boolean `held_out`. A label of text
is classified, by log loss, and any other is regressed on, by RMSE. Peers get a time as a number.
"""

import argparse
import functools
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from harness import describe_machine
from peers import loss

import stampflow as sf


def read_table(path):
    """Return the training features and labels, the held-out ones, and the number of classes."""
    frame = pd.read_parquet(path)
    is_held_out, y = frame.pop("held_out").to_numpy(), frame.pop("label")
    classes = [] if pd.api.types.is_numeric_dtype(y) else np.unique(y)
    y = np.searchsorted(classes, y) if len(classes) else y.to_numpy(float)
    x = frame.astype(
        {name: "category" for name in frame if pd.api.types.is_string_dtype(frame[name])}
    )
    return x[~is_held_out], y[~is_held_out], x[is_held_out], y[is_held_out], len(classes)


def for_peers(x):
    """Return a frame with no times and no missing category, and its categorical columns."""
    listed = [name for name in x if x[name].dtype == "category"]
    times = {name: x[name].astype("int64") for name in x.select_dtypes("datetime")}
    filled = {name: x[name].cat.add_categories("(none)").fillna("(none)") for name in listed}
    return x.assign(**times, **filled), listed


def fit_stampflow(make_settings):
    def fit(x, y, n_classes, threads):
        objective = {0: "squared_error", 2: "binary"}.get(n_classes, "multiclass")
        model = sf.train(x, y, make_settings(objective=objective), threads=threads, quiet=True)
        return model.predict_proba if n_classes else model.predict

    return fit


def fit_peer(model, x, y, n_classes, **keywords):
    model.fit(for_peers(x)[0], y, **keywords)
    return lambda x: (model.predict_proba if n_classes else model.predict)(for_peers(x)[0])


def fit_catboost(x, y, n_classes, threads):
    import catboost

    kind = catboost.CatBoostClassifier if n_classes else catboost.CatBoostRegressor
    model = kind(thread_count=threads, allow_writing_files=False, verbose=False)
    return fit_peer(model, x, y, n_classes, cat_features=for_peers(x)[1])


def fit_lightgbm(x, y, n_classes, threads):
    import lightgbm

    kind = lightgbm.LGBMClassifier if n_classes else lightgbm.LGBMRegressor
    return fit_peer(kind(n_jobs=threads, verbose=-1), x, y, n_classes)


def fit_chimeraboost(x, y, n_classes, threads):
    import chimeraboost

    kind = chimeraboost.ChimeraBoostClassifier if n_classes else chimeraboost.ChimeraBoostRegressor
    positions = [x.columns.get_loc(name) for name in for_peers(x)[1]]
    return fit_peer(kind(thread_count=threads), x, y, n_classes, cat_features=positions)


FITS = {
    "CatBoost": fit_catboost,
    "Auto": fit_stampflow(sf.Auto),
    "Auto-best": fit_stampflow(functools.partial(sf.Auto, effort="best")),
    "BoostedTrees": fit_stampflow(sf.BoostedTrees),
    "TabularNet": fit_stampflow(sf.TabularNet),
    "MLP": fit_stampflow(sf.MLP),
    "LightGBM": fit_lightgbm,
    "ChimeraBoost": fit_chimeraboost,
}


def measure(fit, table, threads):
    """Return the held-out loss, and the seconds that the fit took."""
    x, y, held_out_x, held_out_y, n_classes = table
    began = time.perf_counter()
    predict = fit(x, y, n_classes, threads)
    seconds = time.perf_counter() - began
    return loss(held_out_y, predict(held_out_x), n_classes), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fits", nargs="+", choices=FITS, default=list(FITS))
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    describe_machine()
    warnings.simplefilter("ignore")
    tables = {path.stem: read_table(path) for path in sorted(args.folder.glob("*.parquet"))}
    for name in args.fits:  # Compile their kernels.
        for n_classes, (x, y, *_) in {table[-1]: table for table in tables.values()}.items():
            FITS[name](x[:: len(x) // 1500], y[:: len(x) // 1500], n_classes, args.threads)
    print(f"Each loss is over that of {args.fits[0]}.\n{'':20}", *(f"{n:>20}" for n in args.fits))
    results = []
    for name, table in tables.items():
        row = np.array([measure(FITS[fit], table, args.threads) for fit in args.fits])
        results.append(row / [row[0, 0], 1])
        print(f"{name:20}", *(f"{x:11.3f} {s:6.1f} s" for x, s in results[-1]), flush=True)
    ratios, seconds = np.transpose(results, (2, 1, 0))
    means = zip(np.exp(np.log(ratios).mean(axis=1)), seconds.sum(axis=1), strict=True)
    print(f"{'Mean, total':20}", *(f"{x:11.3f} {s:6.1f} s" for x, s in means))
    print(f"{'Worst':20}", *(f"{x:11.3f}{'':9}" for x in ratios.max(axis=1)))


if __name__ == "__main__":
    main()
