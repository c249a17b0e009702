"""One tree as text."""

import itertools

import numpy as np

from ...core.checks import check_integer
from ...core.errors import SettingError
from ...tables.schema.kinds import Kind
from ...tables.schema.schema import Schema
from .ensemble import Ensemble
from .forest import Forest, list_levels

_SHOWN_CATEGORIES = 20


def dump_tree(ensemble: Ensemble, forest: Forest, schema: Schema, number: int) -> str:
    """Return a line per node, with the test that leads to it, its gain or values, and its cover."""
    if not ensemble.n_trees:
        raise SettingError("the model has no trees")
    number = check_integer("tree", number, 0, ensemble.n_trees - 1)
    tree = next(itertools.islice(forest.list_trees(), number, None))
    names = schema.target.output_names[tree.outputs[0] :][: ensemble.tree_width]
    purpose = f", for {', '.join(names)}" if schema.target.n_outputs > 1 else ""
    lines, pending = [], [(0, 0, f"tree {number}{purpose}")]
    while pending:
        node, depth, test = pending.pop()
        if left := int(tree.lefts[node]):
            yes, no = _describe_sides(ensemble, tree, schema, node)
            pending += [(left + 1, depth + 1, no), (left, depth + 1, yes)]
            outcome = f"gain {tree.gains[node]:.6g}"
        else:
            outcome = "leaf " + " ".join(f"{value:+.6g}" for value in tree.values[node])
        lines.append(f"{'  ' * depth}[{node}] {test}: {outcome}, cover {tree.covers[node]:.6g}")
    return "\n".join(lines)


def _describe_sides(ensemble: Ensemble, tree: Forest, schema: Schema, node: int) -> list[str]:
    """Return the tests that lead to a split's left child and to its right one."""
    position, threshold = int(tree.features[node]), float(tree.thresholds[node])
    feature = schema.features[position]
    # A side that only missing values reach has no test.
    tests: list[str | None]
    if feature.vocabulary is not None:
        levels = list_levels(ensemble, position, len(feature.vocabulary))
        is_left, tests = tree.find_left_levels(node)[levels], []
        for codes in map(np.flatnonzero, (is_left, ~is_left)):
            names = feature.vocabulary.take(codes[:_SHOWN_CATEGORIES]).to_pylist()
            more = f" and {len(codes) - len(names):,} more" * (len(codes) > len(names))
            shown = ", ".join(names if feature.kind is Kind.CODE else map(repr, names))
            tests.append(f"in {{{shown}{more}}}" if names else None)
    elif threshold == np.inf:
        tests = ["is present", None]
    elif feature.kind is Kind.BOOLEAN and 0 <= threshold < 1:
        tests = ["is false", "is true"]
    else:
        unit = " s" if feature.kind is Kind.TIME else ""
        tests = [f"<= {threshold!r}{unit}", f"> {threshold!r}{unit}"]
    side = 0 if tree.missing_left[node] else 1
    tests[side] = f"{tests[side]} or missing" if tests[side] else "is missing"
    return [f"{feature.name} {test or 'has no value that leads here'}" for test in tests]
