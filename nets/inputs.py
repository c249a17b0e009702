"""What a network's function is given: a table's features, as symbols."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .. import graph
from ..core.errors import SettingError, list_choices
from ..graph import Symbol
from ..graph.ir.scopes import isolated
from .layers import embedding
from .model.scaling import CODES, LENGTH, NUMBERS, RAW, TENSOR, Scaling

_WIDEST_EMBEDDING = 32


class _NoColumnError(SettingError, KeyError):
    """A `KeyError`, as a mapping must raise, whose message is not quoted."""

    __str__ = SettingError.__str__


class Inputs(Mapping[str, Symbol]):
    """The features by name. Each symbol's first axis is the rows, whose number varies.

    A number is (rows,), standardised, and 0 where it is missing. A tensor is (rows, *shape), and is
    standardised as a whole. A category is (rows,) of int32 ids, with 0 for a missing or a new one.
    A raw column has its own values, as float32, int64 or bool. Its lists are padded with 0.
    """

    def __init__(self, scaling: Scaling, shared: Sequence[Sequence[str]] = ()) -> None:
        self._firsts = {name: group[0] for group in shared for name in group}
        self._tables: dict[tuple[str, int], Symbol] = {}
        self._scaling, features = scaling, scaling.schema.features
        self._positions = {feature.name: i for i, feature in enumerate(features)}
        with isolated():
            self._variables = {
                name: graph.variable(name, (None, *kind.sizes), kind.dtype)
                for name, kind in scaling.types.items()
            }
        #: The scores that a row needs: one, or one per class if the objective is multiclass.
        self.n_outputs = scaling.schema.n_raw_classes or scaling.schema.target.n_outputs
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
        if column not in self._firsts or "weight" in keywords:
            return embedding(self[column], size, width, **keywords)
        key = self._firsts[column], width
        vectors = embedding(self[column], size, width, weight=self._tables.get(key), **keywords)
        self._tables[key] = Symbol(vectors.operation.input(1))
        return vectors

    def lengths(self, column: str) -> Symbol:
        """Return (rows,) of int64: the length of each list of a raw column, before padding."""
        if (name := f"{LENGTH}{self._positions.get(column)}") not in self._variables:
            raise SettingError(f"{column!r} is not a raw column of lists, so it has no lengths")
        return self._variables[name]

    def mask(self, column: str) -> Symbol:
        """Return a mask in the shape of a raw column of lists, which is false for the padding."""
        return graph.expand_dims(self.lengths(column), 1) > graph.arange_like(self[column], 1)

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
        if i in scaling.raw:
            values = self._variables[f"{RAW}{i}"]
            return graph.cast(values, "int64") if values.dtype == "uint8" else values
        if i in scaling.tensors:
            return self._variables[f"{TENSOR}{i}"]
        return graph.gather(self.numbers, scaling.numbers.index(i), 1)

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)
