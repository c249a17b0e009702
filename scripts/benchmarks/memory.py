"""Peak memory and time to train from a Parquet file, beside XGBoost and LightGBM. Linux only.

Each run is a process of its own. The peers read the file with pandas, as their users do.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS, DEPTH, GROUP_ROWS = 20, 8, 1_000_000


def write_table(path, n_rows):
    """In row groups of a million, which is about PyArrow's default."""
    import pyarrow as pa
    import pyarrow.parquet
    from harness import make_binary

    writer = None
    for seed in range(n_rows // GROUP_ROWS):
        x, y = make_binary(GROUP_ROWS, 28, 2 * seed)
        table = pa.table({f"f{i}": column for i, column in enumerate(x.T)} | {"y": y})
        writer = writer or pyarrow.parquet.ParquetWriter(path, table.schema)
        writer.write_table(table)
    writer.close()


def read_peak(pid="self"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) // 1024


def train_stampflow(path, workers=None):
    import stampflow as sf

    settings = sf.BoostedTrees(rounds=ROUNDS, max_depth=DEPTH)
    if workers is None:
        sf.train(path, "y", settings, quiet=True)
        return []
    with sf.Cluster(workers, threads=1) as cluster, tempfile.NamedTemporaryFile("r") as log:
        sf.train(path, "y", settings, cluster=cluster, quiet=True, log=log.name)
        return [read_peak(event["pid"]) for event in map(json.loads, log) if "pid" in event]


def train_xgboost(path):
    import pandas as pd
    import xgboost

    frame = pd.read_parquet(path)
    labels = frame.pop("y")
    xgboost.XGBClassifier(n_estimators=ROUNDS, max_depth=DEPTH).fit(frame, labels)


def train_lightgbm(path):
    import lightgbm
    import pandas as pd

    frame = pd.read_parquet(path)
    labels = frame.pop("y")
    settings = {"n_estimators": ROUNDS, "max_depth": DEPTH, "num_leaves": 2**DEPTH, "verbose": -1}
    lightgbm.LGBMClassifier(**settings).fit(frame, labels)


RUNS = {
    "Stampflow": train_stampflow,
    "XGBoost": train_xgboost,
    "LightGBM": train_lightgbm,
    **{f"{n} workers": lambda path, n=n: train_stampflow(path, n) for n in (1, 2, 4)},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--file", help="Do the first of the runs on this file, in this process.")
    options = parser.parse_args()
    if options.file:
        began, workers = time.perf_counter(), RUNS[options.runs[0]](options.file)
        most = f", and {max(workers):,} MiB on a worker" if workers else ""
        print(f"{time.perf_counter() - began:6.1f} s {read_peak():6,} MiB{most}")
        return
    for millions in options.millions:
        with tempfile.TemporaryDirectory() as folder:
            write_table(path := Path(folder) / "table.parquet", millions * GROUP_ROWS)
            for name in options.runs:
                print(f"{millions:>3}M x 28  {name:<12}", end="", flush=True)
                command = [sys.executable, "-W", "ignore", __file__, "--runs", name, "--file", path]
                subprocess.run(command, check=True, timeout=3600)


if __name__ == "__main__":
    main()
