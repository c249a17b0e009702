"""What a network's function is given: a table's features, as symbols."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from .. import graph
from ..core.errors import SettingError, list_choices
from ..graph import Symbol
from ..graph.ir.scopes import isolated
from .layers import embedding
from .model.scaling import CODES, NUMBERS, TENSOR, Scaling

_WIDEST_EMBEDDING = 32


class _NoColumnError(SettingError, KeyError):
    """A `KeyError`, as a mapping must raise, whose message is not quoted."""

    __str__ = SettingError.__str__


class Inputs(Mapping[str, Symbol]):
    """The features by name. Each symbol's first axis is the rows, whose number varies.

    A number is (rows,), standardised, and 0 where it is missing. A tensor is (rows, *shape), and is
    standardised as a whole. A category is (rows,) of int32 ids, with 0 for a missing or a new one.
    """

    def __init__(self, scaling: Scaling) -> None:
        self._scaling, features = scaling, scaling.schema.features
        self._positions = {feature.name: i for i, feature in enumerate(features)}
        with isolated():
            self._variables = {
                name: graph.variable(name, (None, *kind.sizes), kind.dtype)
                for name, kind in scaling.types.items()
            }
        #: The scores that a row needs: one, or one per class if the objective is multiclass.
        self.n_outputs = scaling.schema.target.n_outputs
        #: The number of ids of each categorical column.
        self.categories = {
            features[i].name: len(features[i].vocabulary or ()) + 1 for i in scaling.categories
        }

    @property
    def numbers(self) -> Symbol:
        """All the columns of numbers side by side, and then flags for those that can be missing."""
        return self._variables[NUMBERS]

    def embed(self, column: str, width: int | None = None, **keywords: Any) -> Symbol:
        """Return (rows, width): a learned vector per category. `embedding` takes the keywords."""
        if column not in self.categories:
            hint = list_choices(str(column), self.categories)
            raise SettingError(f"there is no categorical column {column!r}; {hint}")
        size = self.categories[column]
        width = min(_WIDEST_EMBEDDING, math.isqrt(4 * size)) if width is None else width
        return embedding(self[column], size, width, **keywords)

    def joined(self, embedding_width: int | None = None) -> Symbol:
        """Return one matrix of `numbers`, an embedding of each category, and the flat tensors."""
        parts = [self.numbers] if self._scaling.numbers else []
        parts += [self.embed(name, embedding_width) for name in self.categories]
        parts += [graph.flatten(self._variables[f"{TENSOR}{i}"]) for i in self._scaling.tensors]
        return graph.concat(parts, 1) if len(parts) > 1 else parts[0]

    def __getitem__(self, name: str) -> Symbol:
        if name not in self._positions:
            raise _NoColumnError(f"there is no feature {name!r}; {list_choices(str(name), self)}")
        i, scaling = self._positions[name], self._scaling
        if name in self.categories:
            return graph.gather(self._variables[CODES], scaling.categories.index(i), 1)
        if i in scaling.tensors:
            return self._variables[f"{TENSOR}{i}"]
        return graph.gather(self.numbers, scaling.numbers.index(i), 1)

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)
