"""Mean held-out loss over five splits, beside XGBoost and LightGBM at equal settings."""

import argparse
import warnings

import numpy as np
import pandas as pd
from harness import make_binary, make_table
from peers import fit_lightgbm, fit_xgboost, loss
from sklearn import datasets

import stampflow as sf
from stampflow.demo import read_flights


def flights(label):
    frame = read_flights().to_pandas(strings_to_categorical=True)
    return frame, label(frame.pop("arr_delay").to_numpy())


def generated_regression():
    """With a tenth of the values missing, and a column of 60 categories."""
    x, signal = make_table(100_000, 28)
    rng = np.random.default_rng(1)
    x[rng.random(x.shape) < 0.1] = np.nan
    codes = np.minimum(rng.geometric(0.06, len(x)), 60) - 1
    frame = pd.DataFrame(x).rename(columns=str).assign(group=pd.Categorical(codes.astype(str)))
    return frame, signal + 0.5 * rng.normal(size=60)[codes] + 0.5 * rng.normal(size=len(x))


def generated_classes():
    x, signal = make_table(50_000, 28)
    noisy = signal + 0.4 * np.random.default_rng(1).normal(size=len(x))
    return x, np.digitize(noisy, [-1, -0.3, 0.3, 1])


DEFAULTS, DEEP = sf.BoostedTrees(), sf.BoostedTrees(rounds=200, max_depth=8)
#: Each table's maker, its number of classes, and the settings.
TABLES = {
    "flights-late": (lambda: flights(lambda delay: (delay > 15).astype(int)), 2, DEEP),
    "flights-delay": (lambda: flights(lambda delay: delay.astype(float)), 0, DEFAULTS),
    "flights-3-classes": (lambda: flights(lambda delay: np.digitize(delay, [0, 30])), 3, DEFAULTS),
    "generated-binary": (lambda: make_binary(100_000, 28), 2, DEFAULTS),
    "generated-wide": (lambda: make_binary(200_000, 200), 2, sf.BoostedTrees(max_depth=8)),
    "generated-regression": (generated_regression, 0, DEFAULTS),
    "generated-5-classes": (generated_classes, 5, DEFAULTS),
    "breast-cancer": (lambda: datasets.load_breast_cancer(return_X_y=True), 2, DEFAULTS),
    "diabetes": (lambda: datasets.load_diabetes(return_X_y=True), 0, DEFAULTS),
    "digits": (lambda: datasets.load_digits(return_X_y=True), 10, DEFAULTS),
    "iris": (lambda: datasets.load_iris(return_X_y=True), 3, DEFAULTS),
    "wine": (lambda: datasets.load_wine(return_X_y=True), 3, DEFAULTS),
}


def fit_stampflow(x, y, settings, n_classes, threads):
    objective = {0: "squared_error", 2: "binary"}.get(n_classes, "multiclass")
    settings = sf.BoostedTrees(**vars(settings) | {"objective": objective})
    model = sf.train(x, y, settings, threads=threads, quiet=True)
    return model.predict_proba if n_classes else model.predict


def mean_loss(fit, x, y, settings, n_classes):
    """Split `k` holds out the rows whose position leaves `k` when divided by 5."""
    losses = []
    for split in range(5):
        held = np.arange(len(y)) % 5 == split
        predict = fit(x[~held], y[~held], settings, n_classes, 2)
        losses.append(loss(y[held], predict(x[held]), n_classes))
    return np.mean(losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    warnings.filterwarnings("ignore", "categories not seen", sf.StampflowWarning)
    print("| Table | Rows | Stampflow | XGBoost | LightGBM | To the better | To the worse |")
    for name in parser.parse_args().tables:
        make, n_classes, settings = TABLES[name]
        x, y = make()
        fits = fit_stampflow, fit_xgboost, fit_lightgbm
        ours, *peers = (mean_loss(fit, x, y, settings, n_classes) for fit in fits)
        figures = " | ".join(f"{value:.4f}" for value in (ours, *peers))
        gaps = f"{ours / min(peers) - 1:+.2%} | {ours / max(peers) - 1:+.2%}"
        print(f"| {name} | {len(y):,} | {figures} | {gaps} |", flush=True)


if __name__ == "__main__":
    main()
