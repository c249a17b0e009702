"""Checking that a network scores each row independently of the others in its batch."""

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError
from ..model.scaling import CODES
from .parameters import Role
from .tracing import TracedNetwork


def check_rows_independent(traced: TracedNetwork) -> None:
    """Refuse a network in which a row's scores depend on the other rows, or on its position.

    It is tried on made-up rows: together, and then one of them among others, or alone. Noise is
    added to the first weights in a second trial, since a layer that starts at 0 would hide it all.
    """
    internals, rng = traced.scores[0].get_internals(), np.random.default_rng(0)
    scaling, used = traced.scaling, set(internals.list_inputs())
    n_ids = [len(scaling.schema.features[i].vocabulary or ()) + 1 for i in scaling.categories]
    rows = {
        name: rng.integers(0, n_ids, (16, len(n_ids)))
        if name == CODES
        else rng.normal(size=(16, *kind.sizes))
        if kind.dtype.startswith("float")
        else rng.integers(0, 2, (16, *kind.sizes))
        for name, kind in traced.inputs.items()
        if name in used
    }
    learned = [p for p in traced.parameters if p.name in used]
    weights = {p.name: np.array(p.draw(0), np.float32) for p in learned}

    def run(picks: list[int]) -> list[Array]:
        arrays = weights | {n: x[picks].astype(traced.inputs[n].dtype) for n, x in rows.items()}
        args = {name: arrays[name] for name in internals.list_arguments()}
        states = {name: arrays[name] for name in internals.list_auxiliary_states()}
        return internals.bind(args, None, "null", states, backend="numpy").forward()

    def differs(whole: Array, part: Array, picks: list[int]) -> bool:
        if (
            whole.dtype.kind != "f"
            or part.shape != (len(picks), *whole.shape[1:])
            or len(whole) != 16
        ):
            return False
        size = np.abs(whole[np.isfinite(whole)]).max(initial=0)
        return not np.allclose(whole[picks], part, 0, 1e-4 * size, equal_nan=True)

    scores = internals.heads.index(traced.scores.heads[0])
    for _ in range(2):
        whole = run(list(range(16)))
        for picks in ([*range(15, 4, -1)], [7, 7, 2], [0]):
            pairs = zip(whole, run(picks), strict=True)
            if (changes := [differs(*pair, picks) for pair in pairs])[scores]:
                raise GraphError(
                    f"{internals.heads[changes.index(True)].operation} makes a row's scores depend "
                    "on the other rows, so predictions would change with the table's order; check "
                    "the axis of each softmax, mean or sum, or use batch_norm"
                )
        for p in learned:
            if p.role in (Role.DENSE, Role.SPARSE) and not np.ptp(weights[p.name]):
                weights[p.name] += rng.uniform(-0.1, 0.1, p.shape)
