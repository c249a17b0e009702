#!/usr/bin/env python
"""Fuzz the readers for longer than the tests do, with bounds checks in the kernels.

Each kind of failure is shown once, with its seed. Run it with the development environment's Python.
"""

import argparse
import faulthandler
import os
import sys
import tempfile
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_CASE_DEADLINE_S = 180


def main() -> int:
    # Numba reads these when it is imported. Checked kernels must not mix with the usual ones.
    os.environ |= {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(ROOT / "build" / "fuzz")}
    sys.path.insert(0, str(ROOT / "tests"))
    from fuzzing import READERS, run_case

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("readers", nargs="*", help=f"of {', '.join(READERS)}; by default, all")
    parser.add_argument("--cases", type=int, default=5000, help="for each reader")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments, failures = parser.parse_args(), set()
    if unknown := set(arguments.readers) - READERS.keys():
        parser.error(f"there is no reader {min(unknown)!r}")
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as folder:
        for reader in arguments.readers or READERS:
            n_accepted = 0
            for seed in range(arguments.first, arguments.first + arguments.cases):
                faulthandler.dump_traceback_later(_CASE_DEADLINE_S, exit=True)
                try:
                    n_accepted += run_case(reader, seed, Path(folder))
                except Exception as error:
                    frames = traceback.extract_tb(error.__traceback__)
                    if (
                        place := (type(error), frames[-1].filename, frames[-1].lineno)
                    ) not in failures:
                        failures.add(place)
                        traceback.print_exception(error, limit=-4)
            print(
                f"{reader}: {n_accepted:,} of {arguments.cases:,} inputs were accepted", flush=True
            )
    print(f"{len(failures)} kind(s) of failure")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
