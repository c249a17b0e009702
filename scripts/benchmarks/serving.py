"""Serving the flights with 100 trees of depth 6: a dict, 1,000 rows, and a fresh process."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial

import lightgbm
import xgboost
from harness import describe_machine, interleave, interleave_steps, report

import stampflow as sf
from stampflow.demo import split_flights

TEXT = dict.fromkeys(["carrier", "origin", "dest"], "category")
FRESH = {
    "Stampflow": "import stampflow; stampflow.load('ours').predict({row!r})",
    "XGBoost": "import numpy, xgboost; booster = xgboost.Booster(model_file='theirs.ubj'); "
    "booster.inplace_predict(numpy.zeros((1, 8)), validate_features=False)",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--auto", action="store_true", help="also time a row of an Auto model")
    options = parser.parse_args()
    describe_machine("lightgbm", "xgboost-cpu")
    table = split_flights()[0][::5]
    frame = table.to_pandas().astype(TEXT)
    x, y = frame.drop(columns="late"), frame["late"]
    model = sf.train(table, "late", quiet=True)
    theirs = xgboost.XGBClassifier(n_estimators=100, learning_rate=0.1, enable_categorical=True)
    booster = theirs.fit(x, y).get_booster()
    light = lightgbm.LGBMClassifier(max_depth=6, num_leaves=64, verbose=-1).fit(x, y).booster_
    peers = {"XGBoost": booster.inplace_predict, "LightGBM": light.predict}

    row = table.drop_columns("late")[:1].to_pylist()[0]
    calls = {"Stampflow": partial(model.predict_proba, row)}
    if options.auto:
        auto = sf.train(table[::10], "late", sf.Auto(), quiet=True)
        calls["Stampflow's Auto"] = partial(auto.predict_proba, row)
    calls |= {name: partial(predict, x[:1]) for name, predict in peers.items()}
    times = interleave_steps(calls, options.repeats)
    times = {name: [1e3 * t for t in own] for name, own in times.items()}
    report("One row: a dict, and for the peers a frame", times, unit="us")

    predictors = {"Stampflow": model.predict_proba, **peers}
    calls = {name: partial(predict, x[:1000]) for name, predict in predictors.items()}
    report("A frame of 1,000 rows", interleave_steps(calls, options.repeats), unit="ms")

    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/ours")
        booster.save_model(f"{folder}/theirs.ubj")
        run = partial(subprocess.run, cwd=folder, check=True, timeout=100)
        calls = {
            k: partial(run, [sys.executable, "-c", v.format(row=row)]) for k, v in FRESH.items()
        }
        report("Import, load and predict in a fresh process", interleave(calls, options.repeats)[0])


if __name__ == "__main__":
    main()
