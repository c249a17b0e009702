"""Many categories: held-out RMSE where each store has its own level and lift from a promotion."""

import resource
import time
import warnings

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from harness import describe_machine

import stampflow as sf

#: Stores, and the training rows of each.
CASES = (200, 80), (300, 80), (1000, 80), (3000, 20), (10_000, 8), (10_000, 80)
FITS = {
    "Stampflow": lambda x, y: sf.train(x, y, threads=2, quiet=True),
    "XGBoost": xgboost.XGBRegressor(learning_rate=0.1, enable_categorical=True, n_jobs=2).fit,
    "LightGBM": lightgbm.LGBMRegressor(n_jobs=2, verbose=-1).fit,
}


def make_stores(n_stores, n_rows, seed):
    """Return the features and the label. The noise has a deviation of 0.3."""
    levels, lifts = np.random.default_rng(0).normal(size=(2, n_stores))
    rng = np.random.default_rng(seed)
    store, promo = rng.permutation(n_rows) % n_stores, rng.integers(0, 2, n_rows)
    names = pd.Categorical.from_codes(store, [f"s{i}" for i in range(n_stores)])
    x = pd.DataFrame({"store": names, "promo": promo, "other": rng.normal(size=n_rows)})
    return x, levels[store] + lifts[store] * promo + 0.3 * rng.normal(size=n_rows)


def main():
    describe_machine()
    warnings.simplefilter("ignore")
    FITS["Stampflow"](*make_stores(1_000_000, 3_000_000, 1))
    print(f"A million stores: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")
    print(f"{'Stores x rows':16}", *(f"{name:>18}" for name in FITS))
    for n_stores, rows_each in CASES:
        table, cells = make_stores(n_stores, n_stores * rows_each, 1), []
        x, y = make_stores(n_stores, 50_000, 2)
        for fit in FITS.values():
            began = time.perf_counter()
            model = fit(*table)
            seconds = time.perf_counter() - began
            cells.append(f"{np.sqrt(np.mean((model.predict(x) - y) ** 2)):10.3f} {seconds:5.1f} s")
        print(f"{n_stores:>8,} x {rows_each:<5}", *cells, flush=True)


if __name__ == "__main__":
    main()
