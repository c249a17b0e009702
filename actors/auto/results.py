"""The results of `Auto`'s tasks, and the bytes in which ranks share them and commits hold them."""

import io
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ...core.archive import Archive, decode_archive, encode_archive
from ...core.cpu.jit import Floats2
from ...core.steps import Progress
from ...tables.schema.schema import Schema, non_null_schema
from .features.formulas import Formula
from .fitting import Recipe
from .model import AutoModel

#: What a job has learned: a row for each result, in order.
RESULT_SCHEMA = non_null_schema(result=pa.large_binary())


@dataclass(frozen=True, eq=False)
class Trial:
    """A recipe's fit to the rows that are not held out."""

    recipe: Recipe
    stage: int
    #: That of the held-out rows, with the sign that makes less better.
    loss: float
    #: For trees: the best number of rounds, and each feature's gain.
    rounds: int
    gains: list[float]
    #: Of the held-out rows.
    scores: Floats2
    #: In the first stage: those of the training rows, a third of the way to `rounds`.
    early_scores: Floats2


@dataclass(frozen=True, eq=False)
class Rounds:
    """Some rounds of the one fit to a table that is larger than its sample."""

    progress: Progress
    nodes: pa.Table


#: A refit is an `AutoModel` of one member.
Result: TypeAlias = Trial | Rounds | AutoModel


def encode_result(result: Result) -> bytes:
    info: dict[str, Any] = {"type": type(result).__name__}
    if isinstance(result, AutoModel):
        tables = result.store()
    elif isinstance(result, Rounds):
        info, tables = info | asdict(result.progress), {"nodes": result.nodes}
    else:
        info |= vars(result) | {"recipe": vars(result.recipe)}
        arrays = {name: info.pop(name) for name in ("scores", "early_scores")}
        tables = {n: pa.table({str(k): x for k, x in enumerate(a)}) for n, a in arrays.items()}
    encode_archive(file := io.BytesIO(), Archive("checkpoint", info, tables))
    return file.getvalue()


def decode_result(data: bytes, schema: Schema) -> Result:
    archive = decode_archive(io.BytesIO(data), "a result of the search", "checkpoint")
    info, tables = dict(archive.info), archive.tables
    if (kind := info.pop("type")) == "AutoModel":
        return AutoModel.restore(schema, tables)
    if kind == "Rounds":
        return Rounds(Progress(**info), tables["nodes"])
    recipe = info.pop("recipe")
    recipe["formulas"] = tuple(map(Formula.restore, recipe["formulas"]))
    info |= {name: np.array([*map(np.asarray, t.columns)]) for name, t in tables.items()}
    return Trial(Recipe(**recipe), **info)


def to_table(results: list[bytes]) -> pa.Table:
    return pa.table([results], schema=RESULT_SCHEMA)
