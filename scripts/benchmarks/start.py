"""The time of whole commands that have little to do: with kernels cached, and with none."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import describe_machine, interleave, make_binary, report

TRAIN = "train table.csv --label y --out model"


def main():
    describe_machine("typer")
    with tempfile.TemporaryDirectory() as folder:
        names = ",".join([*(f"x{i}" for i in range(28)), "y"])
        table = np.column_stack(make_binary(1000, 28))
        np.savetxt(Path(folder) / "table.csv", table, "%g", ",", header=names, comments="")

        def run(line, cache=None):
            env = {**os.environ, "NUMBA_CACHE_DIR": cache or tempfile.mkdtemp(dir=folder)}
            env.pop("PYTHONDONTWRITEBYTECODE", None)
            command = [Path(sys.executable).with_name("stampflow"), *line.split()]
            subprocess.run(
                command, cwd=folder, env=env, check=True, capture_output=True, timeout=600
            )

        warm = str(Path(folder) / "cache")
        run(TRAIN, warm)
        quick = {"--help": lambda: run("--help", warm), "train": lambda: run(TRAIN, warm)}
        times = interleave(quick, 11)[0] | interleave({"train, cold": lambda: run(TRAIN)}, 3)[0]
    report("Commands, on 1,000 x 28", times)


if __name__ == "__main__":
    main()
