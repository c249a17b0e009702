"""A worker's part in predicting a table: scoring runs of rows, and encoding them for a file."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from ..core.cpu.jit import Array
from ..core.cpu.threads import ThreadPool
from ..core.errors import DataError, SettingError
from ..core.tensors import Parcel
from ..objectives import find_objective
from ..tables.formats.chunks import Mapper
from ..tables.index import Piece, TableIndex
from ..tables.limits import MAX_COLUMNS
from ..tables.schema.schema import Schema, Target
from ..tables.shards.batch import Batch
from ..tables.shards.shard import Shard
from ..tables.shards.spans import Span, SpanReader, as_piece
from ..tables.table_spec import is_array_name
from ..tables.trained_model import TrainedModel, score_shard
from ..tables.writing import convert, encode_csv, has_text_form, plain_type
from .families import find_family

if TYPE_CHECKING:
    from ..nets.model.network import TrainedNetwork


@dataclass(frozen=True)
class PackedModel:
    """A model for the workers. It crosses processes as its stored tables and the user's ops."""

    schema: Schema
    model: TrainedModel

    def select_output(self, name: str, offset: Any) -> tuple["TrainedNetwork", Schema]:
        """Return the network, and the schema by which a table is read for one of its outputs."""
        if self.model.family != "network" or offset is not None:
            raise SettingError("only a network has named outputs, and they take no offset")
        network = cast("TrainedNetwork", self.model)
        return network, replace(self.schema, features=(*network.list_features(name),), offsets=())

    def __reduce__(self) -> tuple[Any, ...]:
        tables = {name: Parcel(table) for name, table in self.model.store().items()}
        custom_ops = find_family(self.model.family).list_custom_ops()
        return _unpack, (self.model.family, self.schema, tables, custom_ops)


def _unpack(
    family: str, schema: Schema, parcels: Mapping[str, Parcel], custom_ops: Sequence[Any]
) -> PackedModel:
    tables = {name: parcel.detach() for name, parcel in parcels.items()}
    return PackedModel(schema, find_family(family).restore_model(schema, tables, custom_ops))


class TensorOutput(NamedTuple):
    """An output of a network that is written as it is, with the shape that it has for one row."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def find(cls, network: "TrainedNetwork", name: str) -> "TensorOutput":
        with ThreadPool(1) as pool:
            values, _ = network.compute(name, Shard([], pool), 1)
        return cls(name, values.shape[1:], values.dtype.name)

    def list_fields(self, stem: str, is_csv: bool) -> list[pa.Field]:
        """Parquet has one column of nested lists, and CSV a column for each element."""
        if not is_csv:
            return [pa.field(stem, self.to_columns(np.empty((0, *self.shape), self.dtype))[0].type)]
        if math.prod(self.shape) > MAX_COLUMNS:
            raise SettingError(f"a row's output has the shape {self.shape}; write a .parquet file")
        kind, places = pa.from_numpy_dtype(np.dtype(self.dtype)), np.ndindex(self.shape)
        return [pa.field("_".join([stem, *map(str, place)]), kind) for place in places]

    def to_columns(self, values: Array, is_csv: bool = False) -> list[pa.Array]:
        if is_csv:
            return list(map(pa.array, values.reshape(len(values), -1).T))
        column = pa.array(values.ravel())
        for size in reversed(self.shape):
            column = pa.FixedSizeListArray.from_arrays(column, size)
        return [column]


@dataclass(frozen=True)
class PredictionRows:
    """Makes the rows of a file of predictions: the kept input columns, then the outputs."""

    target: Target
    #: Scores, rather than predictions.
    is_raw: bool
    is_csv: bool
    #: The type that each kept column has in a Parquet file.
    kept: Mapping[str, pa.DataType]
    tensor: TensorOutput | None = None

    def __post_init__(self) -> None:
        if taken := [field.name for field in self._list_outputs() if field.name in self.kept]:
            raise SettingError(f"cannot keep {taken[0]!r}: the output has a column of that name")

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*self.kept.items(), *self._list_outputs()])

    def _list_outputs(self) -> list[pa.Field]:
        target = self.target
        if self.tensor:
            return self.tensor.list_fields("score" if self.is_raw else "prediction", self.is_csv)
        if target.classes and not self.is_raw:
            shares = [pa.field(f"probability_{name}", pa.float64()) for name in target.class_texts]
            return [pa.field("prediction", pa.array(target.classes).type), *shares]
        stem, outputs = "score" if self.is_raw else "prediction", target.output_names
        if is_array_name(outputs[0]) and not target.classes:
            outputs = list(map(str, range(len(outputs))))
        endings = [f"_{name}" for name in outputs] if len(outputs) > 1 else [""]
        return [pa.field(stem + ending, pa.float64()) for ending in endings]

    def _to_columns(self, scores: Array) -> list[pa.Array]:
        if self.tensor:
            return self.tensor.to_columns(scores, self.is_csv)
        link_function = find_objective(self.target.objective).link_function
        values = scores if self.is_raw else link_function.inverse(scores)
        outputs = list(map(pa.array, values))
        if self.target.classes and not self.is_raw:
            outputs.insert(0, pa.array(self.target.classes).take(values.argmax(axis=0)))
        return outputs

    def make_rows(self, batch: Batch, scores: Array) -> pa.Table:
        """Return a batch's output rows. For CSV, that is a table whose one value is the lines."""
        kept, outputs = [_take_kept(batch, name) for name in self.kept], self._to_columns(scores)
        if self.is_csv:
            lines = encode_csv([*kept, *outputs], range(len(kept)) if batch.is_raw_text else ())
            return pa.table({"lines": pa.array([lines.to_pybytes()], pa.large_binary())})
        return pa.table([*map(convert, kept, self.kept.values()), *outputs], schema=self.schema)


class Scorer:
    """Turns spans of a table into the rows of a file of predictions."""

    def __init__(self, packed: PackedModel, offsets: Sequence[str], rows: PredictionRows) -> None:
        self._schema, self._model = packed.schema, packed.model
        self._offsets, self._rows = offsets, rows
        if rows.tensor:
            self._network, self._schema = packed.select_output(rows.tensor.name, None)
        features = (feature.name for feature in self._schema.features)
        self._names = list(dict.fromkeys([*features, *offsets, *rows.kept]))
        self._readers: dict[int, SpanReader] = {}

    def score(self, thread: int, span: Span) -> tuple[Parcel, Counter[str]]:
        """Return a span's rows of the output, and the counts of unseen categories.

        Each `thread` goes on reading where its last span ended.
        """
        reader = self._readers.setdefault(thread, SpanReader(self._names))
        parts, unseen = [], Counter[str]()
        with ThreadPool(1) as pool:
            for batch in reader.read(span):
                shard = Shard([as_piece(batch)], pool)
                if tensor := self._rows.tensor:
                    scores, counts = self._network.compute(tensor.name, shard, 1)
                else:
                    scores, counts = score_shard(self._model, self._schema, shard, self._offsets)
                parts.append(self._rows.make_rows(batch, scores))
                unseen += counts
        return Parcel(pa.concat_tables(parts)), unseen


def choose_kept_types(
    index: TableIndex,
    names: Sequence[str],
    is_csv: bool,
    mapper: Mapper,
    warn: Callable[[str], None],
) -> dict[str, pa.DataType]:
    """Return for each column a type that holds its values in every file of the table."""
    firsts = [piece for piece in index.pieces if piece.offset == 0] if names else []
    by_file = mapper(_find_types, [(piece, names) for piece in firsts])
    chosen = {}
    for name in names:
        files = {types[name]: piece.source for piece, types in zip(firsts, by_file, strict=True)}
        files.pop(pa.null(), None)
        plain = {plain_type(arrow_type) for arrow_type in files}
        described = " but ".join(f"{arrow_type} in {file}" for arrow_type, file in files.items())
        if (is_csv or len(plain) > 1) and not all(map(has_text_form, files)):
            remedy = "CSV cannot hold that; write a .parquet file" if is_csv else "give it one type"
            raise DataError(f"the kept column {name!r} is {described}; {remedy}")
        if len(plain) == 1:
            (chosen[name],) = files if len(files) == 1 else plain
        elif plain and all(map(pa.types.is_signed_integer, plain)):
            chosen[name] = pa.int64()
        else:
            chosen[name] = pa.string()
            if plain and not is_csv:
                warn(f"the kept column {name!r} is {described}, so it is written as text")
    return chosen


def _find_types(asked: tuple[Piece, Sequence[str]]) -> dict[str, pa.DataType]:
    piece, names = asked
    batch = next(piece.read(names))
    return {name: _take_kept(batch, name).type for name in names}


def _take_kept(batch: Batch, name: str) -> pa.Array:
    return batch.columns[name] if name in batch.columns else batch.column(name)
