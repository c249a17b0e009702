"""Time adds to a cluster's accumulator, one at a time and in batches, beside a local one."""

import numpy as np
from harness import interleave, report

import stampflow as sf

#: The rows of an add, and the adds of a turn. They fall into 100,000 slots.
SIZES = (100, 1000), (2_000_000, 4)


def main():
    rng = np.random.default_rng(0)
    with sf.Cluster(workers=2) as cluster:
        for n_rows, n_adds in SIZES:
            ids = rng.integers(0, 10, n_rows), rng.integers(0, 100, (n_rows, 2))
            rows, flushed = (*ids, *rng.normal(size=(2, n_rows))), []

            def add_all(sums, method, rows=rows, n_adds=n_adds, flushed=flushed):
                with sums:
                    for sender in range(n_adds):
                        getattr(sums, method)(0, *rows, sender=sender)
                    flushed.append(sums.flush(0, 1))

            contenders = {
                "local": lambda: add_all(sf.accumulators.StatsAccumulator(0), "add"),
                "add": lambda: add_all(cluster.accumulator(0), "add"),
                "add_async": lambda: add_all(cluster.accumulator(0), "add_async"),
            }
            report(f"{n_adds:,} adds of {n_rows:,} rows, and a flush", interleave(contenders, 3)[0])
            assert all(stats == flushed[0] for stats in flushed)


if __name__ == "__main__":
    main()
