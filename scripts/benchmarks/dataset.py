"""Passes over a file's bytes, and the times of a first and a second fit on it. Linux only.

The peers read the file with pandas, and fit twice on their own dataset object.
"""

import argparse
import gzip
import shutil
import tempfile
from pathlib import Path

import lightgbm
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import xgboost
from harness import describe_machine, interleave, make_binary, report
from peers import xgboost_parameters

import stampflow as sf

SETTINGS, THREADS = sf.BoostedTrees(rounds=10, max_depth=6), 2


def write_files(folder, n_rows):
    x, y = make_binary(n_rows, 28)
    table = pa.table({f"f{i}": column for i, column in enumerate(x.T)} | {"y": y})
    pyarrow.parquet.write_table(table, folder / "t.parquet")
    pyarrow.csv.write_csv(table, folder / "t.csv")
    with (folder / "t.csv").open("rb") as text, gzip.open(folder / "t.csv.gz", "wb", 1) as packed:
        shutil.copyfileobj(text, packed)
    return [folder / name for name in ("t.csv", "t.csv.gz", "t.parquet")]


def count_bytes_read():
    """Return the bytes of this process's `read` calls. Parsed rows are mapped, and not counted."""
    return int(Path("/proc/self/io").read_text().split()[1])


def count_passes(path):
    def train(data=path, label="y", **keywords):
        return sf.train(data, label, SETTINGS, quiet=True, threads=THREADS, **keywords)

    def hold_out():
        with tempfile.TemporaryDirectory() as folder:
            train(valid_fraction=0.2, checkpoint_dir=folder)

    hold_out()  # Kernels and modules are read too.
    dataset = sf.Dataset(path, "y")
    model = train(dataset)
    calls = {
        "train": train,
        "with a hold-out and checkpoints": hold_out,
        "5 folds": lambda: sf.cross_validate(path, "y", SETTINGS, quiet=True),
        "evaluate": lambda: model.evaluate(path),
        "a second fit": lambda: train(dataset),
    }
    print(f"\n{path.name}: passes over its bytes")
    for name, call in calls.items():
        before = count_bytes_read()
        call()
        print(f"  {name:<34}{(count_bytes_read() - before) / path.stat().st_size:5.2f}")


def time_fits(path, repeats):
    def read():
        frame = (pd.read_parquet if path.suffix == ".parquet" else pd.read_csv)(path)
        return frame, frame.pop("y")

    lightgbm_parameters = {"objective": "binary", "max_depth": 6, "num_leaves": 64, "verbose": -1}
    libraries = {
        "Stampflow": (
            lambda: sf.Dataset(path, "y", threads=THREADS),
            lambda data: sf.train(data, model=SETTINGS, quiet=True, threads=THREADS),
        ),
        "XGBoost": (
            lambda: xgboost.QuantileDMatrix(*read(), nthread=THREADS),
            lambda data: xgboost.train(xgboost_parameters(SETTINGS, 2, THREADS), data, 10),
        ),
        "LightGBM": (
            lambda: lightgbm.Dataset(*read()),
            lambda data: lightgbm.train(lightgbm_parameters | {"num_threads": THREADS}, data, 10),
        ),
    }

    def fit_first(load, fit):
        fit(data := load())
        return data

    firsts = {name: lambda pair=pair: fit_first(*pair) for name, pair in libraries.items()}
    times, datasets = interleave(firsts, repeats)
    report(f"{path.name}: loading and a first fit", times)
    seconds = {name: lambda n=name: libraries[n][1](datasets[n]) for name in libraries}
    report(f"{path.name}: a second fit", interleave(seconds, repeats)[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    describe_machine("xgboost-cpu", "lightgbm")
    with tempfile.TemporaryDirectory() as folder:
        for path in write_files(Path(folder), options.rows):
            count_passes(path)
            time_fits(path, options.repeats)
