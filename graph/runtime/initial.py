"""Initial values for the variables that a caller leaves out."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...core.checks import check_integer
from ...core.cpu.jit import Array
from ...core.errors import ShapeError
from ...core.hashing import derive_key
from ..ir.inference import Types
from ..ir.node import Operation
from ..ir.op import Uniform
from ..ir.types import FLOATS, TensorType
from .workspace import allocate


def initialize_missing(
    given: Mapping[str, Array],
    nodes: Sequence[Operation],
    types: Mapping[Operation, Types],
    seed: int,
) -> dict[str, Array]:
    """Floats on which no op has a view are N(0, 1).

    Draws depend on a variable's position, since generated names depend on what was built before.
    """
    seed = check_integer("seed", seed, 0)
    variables = [node for node in nodes if node.is_variable]
    kinds = {node: types[node][0] for node in variables if node.name not in given}
    if unknown := [f"{node.name} is {kind}" for node, kind in kinds.items() if not kind.is_static]:
        raise ShapeError(f"some shapes are not known; give them: {', '.join(unknown[:8])}")
    starts = find_starts(nodes, kinds)
    arrays = {}
    for position, node in enumerate(variables):
        if node in kinds:
            arrays[node.name] = array = allocate(kinds[node].sizes, kinds[node].dtype)
            start = starts[node]
            rng = np.random.default_rng(derive_key(seed, "initial value", position))
            if kinds[node].dtype not in FLOATS:
                continue
            if isinstance(start, Uniform):
                array[...] = rng.uniform(-start.limit, start.limit, array.shape)
            else:
                array[...] = rng.normal(size=array.shape) if start is None else start
    return arrays


def find_starts(
    nodes: Sequence[Operation], kinds: Mapping[Operation, TensorType]
) -> dict[Operation, float | Uniform | None]:
    """Return how each of these variables starts. The first op that has a view decides."""
    starts: dict[Operation, float | Uniform | None] = dict.fromkeys(kinds)
    for node in nodes if starts else ():
        for i, (source, _) in enumerate(node.inputs):
            if source in starts and starts[source] is None:
                starts[source] = node.op.initial_value(node.input_names[i], kinds[source].sizes)
    return starts
