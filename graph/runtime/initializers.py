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
    bound: Mapping[str, Array],
    nodes: Sequence[Operation],
    types: Mapping[Operation, Types],
    seed: int,
) -> dict[str, Array]:
    """Return an initialised array for each variable that is not `bound`.

    Floats for which no op has a preference are N(0, 1). Draws depend on a variable's position,
    since generated names depend on what was built before.
    """
    seed = check_integer("seed", seed, 0)
    variables = [node for node in nodes if node.is_variable]
    missing = {node: types[node][0] for node in variables if node.name not in bound}
    if unknown := [f"{node.name} is {t}" for node, t in missing.items() if not t.is_static]:
        raise ShapeError(f"some shapes are not known; give them: {', '.join(unknown[:8])}")
    initializers = find_initializers(nodes, missing)
    arrays = {}
    for position, node in enumerate(variables):
        if node in missing:
            arrays[node.name] = array = allocate(missing[node].sizes, missing[node].dtype)
            initializer = initializers[node]
            rng = np.random.default_rng(derive_key(seed, "initial value", position))
            if missing[node].dtype not in FLOATS:
                continue
            if isinstance(initializer, Uniform):
                array[...] = rng.uniform(-initializer.limit, initializer.limit, array.shape)
            else:
                array[...] = rng.normal(size=array.shape) if initializer is None else initializer
    return arrays


def find_initializers(
    nodes: Sequence[Operation], missing: Mapping[Operation, TensorType]
) -> dict[Operation, float | Uniform | None]:
    """Return each variable's initial value, as its first consumer with a preference gives it."""
    initializers: dict[Operation, float | Uniform | None] = dict.fromkeys(missing)
    for node in nodes if initializers else ():
        for i, (source, _) in enumerate(node.inputs):
            if source in initializers and initializers[source] is None:
                shape = missing[source].sizes
                initializers[source] = node.op.initial_value(node.input_names[i], shape)
    return initializers
