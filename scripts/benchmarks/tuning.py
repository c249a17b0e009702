"""The share of a tuning trial that comes before its first round, from the second trial on."""

import json
import tempfile
import time
from pathlib import Path

from harness import describe_machine

import stampflow as sf
from stampflow.demo import save_flights


def time_trial(data, label, valid, depth, log):
    """Return the seconds before the first round, and in all."""
    log.unlink(missing_ok=True)
    began = time.time()
    sf.train(data, label, sf.BoostedTrees(max_depth=depth), valid=valid, log=log, quiet=True)
    times = {event["event"]: event["time"] for event in map(json.loads, log.open())}
    return times["loaded"] - began, times["finished"] - began


def main():
    describe_machine()
    with tempfile.TemporaryDirectory() as name:
        save_flights(folder := Path(name))
        paths = folder / "flights", "late", folder / "held-out.csv"
        datasets = sf.Dataset(*paths[:2]), None, sf.Dataset(paths[2])
        for title, tables in {"Datasets": datasets, "Paths": paths}.items():
            trials = [time_trial(*tables, depth, folder / "log") for depth in [6, *range(4, 9)]]
            loading, whole = map(sum, zip(*trials[1:], strict=True))
            print(f"{title}: {loading / 5:.3f} s of {whole / 5:.3f} s, {loading / whole:.1%}")


if __name__ == "__main__":
    main()
