"""`make_summary` on 10M rows over 100k slots, beside PyArrow's `group_by` sum."""

import numpy as np
import pyarrow as pa
from harness import describe_machine, interleave, report

import stampflow as sf


def measure(title, feature_names):
    """Time both, with feature `i` under the id `feature_names[i]`, and compare their sums."""
    rng = np.random.default_rng(0)
    slots = rng.integers(0, 100_000, 10_000_000)
    partitions, rest = np.divmod(slots, 1000)
    features, dimensions = np.divmod(rest, 4)
    features = feature_names[features]
    feature_ids = np.column_stack([features, dimensions])
    gradients, hessians = rng.standard_normal(len(slots)), rng.random(len(slots))
    table = pa.table(
        {"p": partitions, "f": features, "d": dimensions, "g": gradients, "h": hessians}
    )
    contenders = {
        "Stampflow": lambda: sf.accumulators.make_summary(
            partitions, feature_ids, gradients, hessians
        ),
        "PyArrow group_by": lambda: table.group_by(["p", "f", "d"]).aggregate(
            [("g", "sum"), ("h", "sum")]
        ),
    }
    interleave(contenders, 1)
    times, results = interleave(contenders, 11)
    expected = results["PyArrow group_by"].sort_by([(key, "ascending") for key in "pdf"])
    np.testing.assert_allclose(results["Stampflow"].gradients, expected["g_sum"], atol=1e-9)
    report(f"10M rows over 100k slots, all cores, {title}", times)


def main():
    describe_machine("pyarrow")
    measure("features numbered from 0", np.arange(250))
    measure("features with hashed ids", np.random.default_rng(1).integers(0, 2**62, 250))


if __name__ == "__main__":
    main()
