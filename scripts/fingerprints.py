"""Prints the fingerprint of each of a spread of small jobs, to show that a change alters no result.

Run it before and after the change, and compare:

    scripts/fingerprints.py > before.txt
    scripts/fingerprints.py [--only WORD] --against before.txt

Each line also has a hash of the model's predictions and of its metrics.
"""

import argparse
import gzip
import hashlib
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import scipy.sparse

import stampflow as sf
import stampflow.graph as sg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import BUSY_MLP, InProcessCluster, for_label, make_table, write


def trees(**settings):
    defaults = {"rounds": 6, "max_depth": 5, "subsample": 0.8, "colsample": 0.8, "seed": 3}
    return sf.BoostedTrees(**defaults | settings)


def logistic(label, score):
    return sg.softplus(score) - label * score


def residual(inputs):
    x = sf.nets.dense(inputs.joined(), 16, "relu", init=sf.nets.He())
    x += sf.nets.dense(sg.layer_norm(x), 16, "gelu")
    return sf.nets.dense(x, inputs.n_outputs)


def convolutional(inputs):
    x = sg.max_pool(sf.nets.conv2d(inputs["image"], 4, 3, "relu"), 2)
    return sf.nets.dense(sg.flatten(x), inputs.n_outputs)


def list_jobs(folder: Path) -> Iterator[tuple[str, object, object, object, dict]]:
    """Yield each job's name, data, label, settings and keywords of `train`."""
    rng, table, later = np.random.default_rng(0), make_table(5000), make_table(1500, 1)
    value, high, grade = (for_label(table, label) for label in ("value", "high", "grade"))
    weighted = for_label(table, "value", weighted=True)
    numbers = value["value"].to_numpy()
    positive = value.set_column(value.num_columns - 1, "value", pa.array(np.exp(numbers / 3)))

    for objective in "squared_error", "absolute_error", "huber", "quantile":
        yield f"trees {objective}", weighted, "value", trees(objective=objective), {"weight": "w"}
    for objective in "poisson", "gamma", "tweedie":
        yield f"trees {objective}", positive, "value", trees(objective=objective), {"offset": "c"}
    yield "trees quantiles", value, "value", trees(objective="quantile", quantiles=(0.1, 0.9)), {}
    yield "trees two labels", value, ["value", "b"], trees(multiclass="diagonal_hessian"), {}
    yield "trees custom", high, "high", trees(objective=logistic), {}
    yield "trees class_weight", high, "high", trees(class_weight="balanced"), {}
    for kind in "tree_per_class", "diagonal_hessian", "full_hessian":
        yield f"trees {kind}", grade, "grade", trees(multiclass=kind), {}
    ranked = value.set_column(
        value.num_columns - 1, "value", pa.array(np.digitize(numbers, [0, 2]))
    )
    ranked = ranked.append_column("query", pa.array(rng.integers(0, 300, len(ranked))))
    yield "trees lambdarank", ranked, "value", trees(objective="lambdarank"), {"query": "query"}
    for name, settings in {
        "best first": {"max_leaves": 20, "max_depth": None},
        "layer by layer": {"layer_by_layer": True},
        "gradient sampling": {"sampling": "gradient", "subsample": 0.4},
        "constraints": {"monotone": {"count": 1}, "interactions": [["a", "b"]]},
        "node columns": {"colsample_level": 0.7, "colsample_node": 0.7, "min_leaf_rows": 20},
        "many bins": {"max_bins": 1023},
        "few bins": {"max_bins": 8, "l1": 0.5, "min_split_gain": 0.1},
    }.items():
        yield f"trees {name}", high, "high", trees(**settings), {}
    stopping = trees(rounds=40, learning_rate=0.9, early_stopping=2)
    yield "trees valid", high, "high", stopping, {"valid": for_label(later, "high")}
    yield "trees valid_fraction", high, "high", stopping, {"valid_fraction": 0.2}
    earlier = sf.train(high, "high", trees(), quiet=True)
    yield "trees init_model", for_label(later, "high"), "high", trees(), {"init_model": earlier}

    tall = rng.normal(size=(150_000, 70)).astype("float32")
    yield "trees tall", tall, tall[:, 0] * tall[:, 69] > 0, trees(rounds=3), {}
    sparse = scipy.sparse.random(4000, 300, 0.03, "csr", rng=rng)
    sums = (sparse @ rng.normal(size=300)).round(3)  # Their last bits depend on the CPU.
    yield "trees sparse", sparse, sums, trees(max_leaves=15), {}
    ids = value.append_column("id", pa.array(rng.integers(0, 600, len(value)).astype(str)))
    for name in "ids.csv", "ids.parquet":
        yield f"trees {name}", write(ids, folder / name), "value", trees(), {"categorical": ["id"]}
    (folder / "high.csv.gz").write_bytes(gzip.compress(write(high, folder / "h.csv").read_bytes()))
    yield "trees gzip", folder / "high.csv.gz", "high", trees(), {"valid_fraction": 0.1}

    small = {"hidden": (16,), "epochs": 2, "batch_size": 128}
    yield "network busy", grade, "grade", BUSY_MLP, {"valid": for_label(later, "grade")}
    yield "network weighted", weighted, "value", sf.MLP(**small), {"weight": "w"}
    yield "network csv", folder / "h.csv", "high", sf.MLP(**small, stages=2), {}
    stopping = sf.MLP(**small, early_stopping=1, optimizer=sf.nets.SGD(0.1, momentum=0.9))
    yield "network valid_fraction", high, "high", stopping, {"valid_fraction": 0.2}
    yield "network residual", value, "value", sf.Network(residual, epochs=2), {}
    absolute = sf.Network(residual, loss=lambda s, y: sg.abs(sg.reshape(s, (-1,)) - y), epochs=1)
    yield "network loss", value, "value", absolute, {}
    # Its optimizer's second moments are subnormal numbers, which compiled updates take for 0.
    faint = sf.Network(residual, loss=lambda s, y: 1e-19 * (sg.reshape(s, (-1,)) - y) ** 2)
    faint = replace(faint, epochs=1, optimizer=sf.nets.Adam(1e-8, epsilon=1e-24))
    yield "network subnormal", value, "value", faint, {}
    yield "network tabular", grade[:600], "grade", sf.TabularNet(epochs=1), {}
    yield "auto", high[:600], "high", sf.Auto(), {}
    pixels = rng.normal(size=(600, 1, 8, 8)).astype("float32")
    image = pa.FixedShapeTensorArray.from_numpy_ndarray(pixels)
    images = pa.table({"image": image, "y": pixels.mean((1, 2, 3)) > 0})
    yield "network images", images, "y", sf.Network(convolutional, epochs=1), {}


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def describe_jobs(only: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, data, label, settings, keywords in list_jobs(Path(folder)):
            for workers in (1, 3) if only in name else ():
                cluster = InProcessCluster(workers) if workers > 1 else None
                model = sf.train(data, label, settings, cluster=cluster, quiet=True, **keywords)
                predictions = digest(model.predict_raw(data).tolist(), model.predict(data).tolist())
                metrics = digest(sorted(model.metrics.items()))
                yield f"{name} on {workers}: {model.fingerprint[:24]} {predictions} {metrics}"
        if only in "trees cross_validate":
            result = sf.cross_validate(Path(folder, "h.csv"), "high", trees(), folds=3, quiet=True)
            yield f"trees cross_validate: {digest(result.mean, result.std)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run the jobs whose names have this word")
    parser.add_argument("--against", type=Path, help="an earlier output, to compare with")
    options = parser.parse_args()
    warnings.simplefilter("ignore", sf.StampflowWarning)
    earlier = options.against and options.against.read_text().splitlines()
    are_same = []
    for line in describe_jobs(options.only):
        are_same.append(not options.against or line in earlier)
        print(line + " DIFFERS" * (not are_same[-1]), flush=True)
    if not all(are_same):
        sys.exit(f"{are_same.count(False)} of {len(are_same)} differ.")
    if options.against:
        print(f"All {len(are_same)} are the same.")
