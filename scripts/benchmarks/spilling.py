"""Train on a table whose bins are 4 times a memory limit, under a cap that counts the page cache.

Each fit is a process in a cgroup of its own, inside this one's, so it needs root. The fits are
Stampflow with no limit, Stampflow with one, and XGBoost's external memory under the same cap.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import pyarrow.parquet
from harness import describe_machine, make_binary

ROWS_PER_FILE = 100_000


def write_table(folder, n_rows, n_features):
    """A few files are written, and the others are links to them, which saves only disk."""
    for part in range(n_rows // ROWS_PER_FILE):
        path = folder / f"{part:05}.parquet"
        if part >= 4:
            os.link(folder / f"{part % 4:05}.parquet", path)
            continue
        x, y = make_binary(ROWS_PER_FILE, n_features, seed=2 * part)
        table = pyarrow.table({f"f{i}": column for i, column in enumerate(x.T)} | {"y": y})
        options = {"use_dictionary": False, "compression": None, "data_page_size": 1 << 16}
        pyarrow.parquet.write_table(table, path, **options)


def fit_stampflow(folder, options, limit, tick):
    import stampflow as sf

    settings = sf.BoostedTrees(rounds=options.rounds, max_depth=options.depth)
    if options.network:
        settings = sf.MLP(hidden=(256, 128), epochs=options.rounds)
    model = sf.train(folder, "y", settings, memory_limit=limit, callbacks=tick, quiet=True)
    return model.fingerprint[:12]


def fit_xgboost(folder, options, _limit, tick):
    import numpy as np
    import xgboost

    class Files(xgboost.DataIter):
        def reset(self):
            self.paths = sorted(folder.glob("*.parquet"))

        def next(self, input_data):
            if not self.paths:
                return False
            *columns, y = pyarrow.parquet.read_table(self.paths.pop(0)).columns
            input_data(data=np.column_stack(columns), label=y.to_numpy())
            return True

    class Ticks(xgboost.callback.TrainingCallback):
        def after_iteration(self, *_):
            tick()

    files = Files(cache_prefix=str(folder.parent / "cache"), on_host=False)
    files.reset()
    parameters = {"objective": "binary:logistic", "max_depth": options.depth, "eta": 0.1}
    xgboost.train(
        parameters, xgboost.ExtMemQuantileDMatrix(files), options.rounds, callbacks=[Ticks()]
    )
    return ""


def measure(name, fit, *arguments):
    began, ticks = time.perf_counter(), []
    note = fit(*arguments, lambda *_: ticks.append(time.perf_counter()))
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    whole, each = time.perf_counter() - began, (ticks[-1] - ticks[0]) / (len(ticks) - 1)
    print(
        f"{name}: {whole:.0f} s, {each:.1f} s a round, peak {peak / 1e6:,.0f} MB {note}", flush=True
    )


def enter_cgroup(group, *arguments):
    (group / "cgroup.procs").write_text(str(os.getpid()))
    measure(*arguments)


def run_capped(cap, *arguments):
    paths = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().split())
    is_v1 = "memory" in paths
    own = Path("/sys/fs/cgroup" + ("/memory" + paths["memory"] if is_v1 else paths[""]))
    (group := own / f"stampflow-{os.getpid()}").mkdir()
    try:
        if cap:
            (group / ("memory.limit_in_bytes" if is_v1 else "memory.max")).write_text(str(cap))
        context = multiprocessing.get_context("spawn")
        (process := context.Process(target=enter_cgroup, args=(group, *arguments))).start()
        process.join(arguments[3].deadline_s)
        cause = "deadline" if process.is_alive() else "cap"
        process.kill()
        process.join(60)
        if process.exitcode:
            print(f"{arguments[0]}: killed at the {cause}", flush=True)
    finally:
        group.rmdir()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=float, default=1e9)
    parser.add_argument("--peer-cap", type=float, help="XGBoost's, if it is not the limit")
    parser.add_argument("--features", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--depth", type=int, default=6)
    parser.add_argument("--network", action="store_true", help="train an MLP, on 4 bytes a value")
    parser.add_argument("--fits", nargs="+", default=["memory", "limit", "xgboost"])
    parser.add_argument("--deadline-s", type=float, default=3600)
    options = parser.parse_args()
    describe_machine("xgboost-cpu")
    limit = int(options.limit)
    n_rows = (1 if options.network else 4) * limit // options.features
    n_rows += -n_rows % ROWS_PER_FILE
    print(f"{n_rows:,} x {options.features}, under {limit:,} bytes")
    fits = {"memory": (fit_stampflow, None), "limit": (fit_stampflow, limit)}
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        (data := Path(folder, "data")).mkdir()
        write_table(data, n_rows, options.features)
        for name in options.fits:
            fit, cap = fits.get(name, (fit_xgboost, int(options.peer_cap or limit)))
            run_capped(cap, name, fit, data, options, cap)


if __name__ == "__main__":
    main()
