"""Tree models that are written out node by node, to have cases that training seldom gives."""

import numpy as np
import pyarrow as pa

import stampflow as sf
from stampflow.tables.schema.kinds import Kind
from stampflow.tables.schema.schema import Column, Feature, Schema, Target
from stampflow.trees.model.ensemble import NODE_SCHEMA, START_SCHEMA, Ensemble


def leaf(*values, cover=1.0):
    return {"value": list(map(float, values)), "cover": cover}


def split(feature, test, left, right, missing_left=False):
    """`test` is a threshold, or the set of levels that go left."""
    cover, value = left["cover"] + right["cover"], left["value"]
    node = {"feature": feature, "test": test, "missing_left": missing_left, "gain": 1.5}
    return node | {"children": (left, right), "cover": cover, "value": value}


def make_model(trees, columns, base=(0.25,)):
    """`columns` has, by name, None for numbers or the categories. Each tree feeds every output."""
    features = tuple(
        Feature(name, Kind.TEXT, pa.array(categories)) if categories else Feature(name, Kind.NUMBER)
        for name, categories in columns.items()
    )
    levels, rows = [len(categories or ()) for categories in columns.values()], []
    for number, root in enumerate(trees):
        nodes = [root]
        for node in nodes:
            row = {"tree": number, "output": 0, "left": 0, "feature": -1, "threshold": 0.0}
            row |= {"missing_left": False, "categories": b"", "gain": 0.0} | node
            if isinstance(test := node.get("test"), set):
                bits = [level in test for level in range(levels[node["feature"]])]
                row["categories"] = np.packbits(bits, bitorder="little").tobytes()
            elif test is not None:
                row["threshold"] = float(test)
            rows.append(row | {"left": len(nodes) * ("children" in node)})
            nodes += node.get("children", ())
    start = pa.table([[base], [levels], [[0] * len(levels)], [[]]], schema=START_SCHEMA)
    ensemble = Ensemble(start, pa.Table.from_pylist(rows, NODE_SCHEMA))
    ensemble.validate()
    first, *more = (Column(f"y{k}", Kind.NUMBER) for k in range(len(base)))
    schema = Schema(features, Target(first, "squared_error", more_labels=tuple(more)))
    return sf.Model(schema, ensemble, sf.BoostedTrees(), {"metrics": {}})


def draw_tree(rng, columns, depth, width=1, covers=(1.0, 2.0, 7.0)):
    if depth == 0 or rng.random() < 0.15:
        return leaf(*rng.normal(size=width), cover=rng.choice(covers))
    feature = int(rng.integers(len(columns)))
    if categories := list(columns.values())[feature]:
        test = set(
            np.flatnonzero(rng.random(len(categories)) < rng.choice([0, 0.3, 0.5, 1])).tolist()
        )
    else:
        test = rng.choice([-1, -0.5, 0, 0.5, 1, np.inf])
    children = (draw_tree(rng, columns, depth - 1, width, covers) for _ in range(2))
    return split(feature, test, *children, missing_left=bool(rng.integers(2)))


def draw_rows(rng, columns, n_rows):
    numbers = [-1.5, -1, -0.5, 0, 0.25, 1, 2]
    return pa.table(
        {
            name: pa.array(rng.choice(categories or numbers, n_rows), mask=rng.random(n_rows) < 0.2)
            for name, categories in columns.items()
        }
    )


def make_chain(rng, depth, n_features):
    """Return a model with a leaf beside each split, and rows that leave it at various depths."""
    tree = leaf(1.0, cover=float(depth))
    for level in range(depth):
        tree = split(level % n_features, 0.0, tree, leaf(rng.normal(), cover=rng.uniform(0.1, 3)))
    rows = np.where(rng.random((4, n_features)) < [[0], [0.002], [0.05], [0.5]], 1.0, -1.0)
    return make_model([tree], dict.fromkeys(f"f{i}" for i in range(n_features))), rows
