"""Pooling the embeddings of a bag of ids."""

import math
from typing import Literal

from ...core.errors import GraphError
from ..ir.op import check_param
from ..symbol import Operand, Symbol, apply
from .arithmetic import maximum
from .indexing import embedding
from .logic import cast, where
from .reduction import max, mean, sum
from .shaping import expand_dims, identity

Mode = Literal["sum", "mean", "max"]


def pool_bags(vectors: Symbol, mode: Mode, mask: Operand) -> Symbol:
    """Pool (..., ids, width) over the ids for which `mask` is true. An empty bag gives zeros."""
    if mask is None:
        return {"sum": sum, "mean": mean, "max": max}[mode](vectors, -2)
    mask = expand_dims(cast(mask, "bool"), -1)
    counts = sum(apply("cast_like", mask, vectors), -2)
    if mode == "max":
        return where(counts > 0, max(where(mask, vectors, -math.inf), -2), 0)
    total = sum(where(mask, vectors, 0), -2)
    return total if mode == "sum" else total / maximum(counts, 1)


def embedding_bag(
    ids: Operand,
    vocabulary: int | None = None,
    width: int | None = None,
    *,
    mode: Mode = "mean",
    mask: Operand = None,
    factors: Operand = None,
    weight: Operand = None,
    name: str | None = None,
) -> Symbol:
    """Look up `ids` as `embedding` does, and pool the vectors along the last axis of the ids.

    `mask` says which ids count. For a sum, `factors` weigh them. Both are shaped like the ids.
    """
    check_param("mode", mode, Mode)
    if factors is not None and mode != "sum":
        raise GraphError(f"factors are for mode='sum', not {mode!r}")
    known = ids if mask is None else where(mask, ids, 0)
    vectors = embedding(known, vocabulary, width, weight=weight, name=name)
    vectors = vectors if factors is None else vectors * expand_dims(factors, -1)
    return identity(pool_bags(vectors, mode, mask), name=name and f"{name}_pooled")
