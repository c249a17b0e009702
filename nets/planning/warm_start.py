"""Starting from a trained model's weights, on a table that need not be its own.

Weights mean something only with the scaling and the categories' ids that they were trained with.
So the arrays of `Model.weights` are remembered with those, for as long as they live.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from ...core.errors import SettingError
from ...graph import Operation
from ...graph.ops.indexing import Embedding, Gather
from ..model.network import TrainedNetwork
from ..model.scaling import CODES, Scaling

_AS_THEY_ARE = "to take the numbers as they are, pass copies of the arrays"
#: By the `id` of an array.
_origins: dict[int, Scaling] = {}


def remember_origin(network: TrainedNetwork) -> None:
    for array in network.weights.values():
        if id(array) not in _origins:
            _origins[id(array)] = network.scaling
            weakref.finalize(array, _origins.pop, id(array), None)


def inherit_scaling(own: Scaling, weights: Mapping[str, Any], scales_label: bool) -> Scaling:
    """Return the scaling of the model that the weights are from, or else the table's own.

    The labels keep theirs too, unless they are other labels or for another objective.
    """
    schema, inherited = own.schema, None
    n_features, columns = len(schema.features), _list_columns(own)
    for name, origin in _find_origins(weights).items():
        if (theirs := _list_columns(origin)) != columns:
            pairs = zip([*theirs, "nothing"], [*columns, "nothing"], strict=False)
            before, now = next(pair for pair in pairs if pair[0] != pair[1])
            raise SettingError(
                f"the weight {name!r} is from a model that read {before} where this table has "
                f"{now}; give the table that model's features in their order, or {_AS_THEY_ARE}"
            )
        if inherited and origin.table[:n_features] != inherited.table[:n_features]:
            raise SettingError(
                f"the weight {name!r} is from a model with another scaling than the weights before "
                f"it; {_AS_THEY_ARE}"
            )
        inherited = inherited or origin
    if inherited is None:
        return own
    labels = inherited if scales_label and inherited.schema.target == schema.target else own
    return Scaling(
        schema, pa.concat_tables([inherited.table[:n_features], labels.table[n_features:]])
    )


def match_embeddings(
    weights: Mapping[str, Any], nodes: Sequence[Operation], scaling: Scaling
) -> dict[str, Any]:
    """Return the weights with each embedding's rows in the order of this table's categories.

    A category that their model did not know starts from its row for a missing one.
    """
    origins, matched = _find_origins(weights), dict(weights)
    for node, i, position in _list_readers_of_ids(nodes if origins else (), scaling):
        if isinstance(node.op, Embedding) and i == 0 and node.input(1).operation.is_variable:
            if (name := node.input(1).operation.name) in origins:
                matched[name] = weights[name][_find_old_ids(origins[name], scaling, position)]
            continue
        for origin in set(origins.values()):
            if (old_ids := _find_old_ids(origin, scaling, position)) != list(range(len(old_ids))):
                raise SettingError(
                    f"the categories of {scaling.schema.features[position].name!r} have other ids "
                    f"than in the model that weights is from, and {node} reads them; use "
                    f"inputs.embed, or {_AS_THEY_ARE}"
                )
    return matched


def _list_readers_of_ids(
    nodes: Sequence[Operation], scaling: Scaling
) -> Iterator[tuple[Operation, int, int]]:
    """Yield each node that reads a categorical column, which input that is, and the feature."""
    for node in nodes:
        for i, (source, _) in enumerate(node.inputs):
            if isinstance(source.op, Gather) and source.input(0).operation.name == CODES:
                yield node, i, scaling.categories[int(source.input(1).operation.op.kernel())]


def _find_origins(weights: Mapping[str, Any]) -> dict[str, Scaling]:
    return {name: _origins[id(array)] for name, array in weights.items() if id(array) in _origins}


def _find_old_ids(origin: Scaling, scaling: Scaling, position: int) -> list[int]:
    """Return, for each id of a categorical feature, the one that the category had in `origin`."""
    old, new = (s.schema.features[position].vocabulary or () for s in (origin, scaling))
    ids = {word.as_py(): i for i, word in enumerate(old, 1)}
    return [0, *(ids.get(word.as_py(), 0) for word in new)]


def _list_columns(scaling: Scaling) -> list[str]:
    return [
        f"the {'categories' if f.kind.is_categorical else 'numbers'} {f.name!r}"
        + f" of shape {f.shape}" * bool(f.shape)
        for f in scaling.schema.features
    ]
