"""`Stats`, the contents of an accumulator, and the checks on rows that go into one."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from ..core.checks import check_integer
from ..core.cpu.jit import Array
from ..core.errors import DataError, SettingError

Shape: TypeAlias = tuple[int, ...]
Shapes: TypeAlias = tuple[Shape, Shape]

#: The arrays that `Stats` and `Rows` both have, with an entry for each slot or row.
ROW_ARRAYS = ("partition_ids", "feature_ids", "gradients", "hessians")
_METADATA_KEY = b"stampflow.stats"


@dataclass(frozen=True, eq=False)
class Stats:
    """Sums by slot, sorted by partition, then dimension, then feature.

    `partition_ids` is int64 `[n]`, and `feature_ids` is int64 `[n, 2]`: feature, dimension.
    `gradients` and `hessians` are float64 `[n, *shape]`, each the exact sum rounded once.

    `serialize` also fills the last two fields, so that a restored accumulator goes on as the first
    would have. `remainders` is `[n, terms, values per slot]` and holds what the rounding left out.
    `senders` names the contributions that were counted.
    """

    stamp: int
    num_updates: int
    partition_ids: Array
    feature_ids: Array
    gradients: Array
    hessians: Array
    remainders: Array | None = None
    senders: tuple[str, ...] = ()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stats):
            return NotImplemented
        names = (field.name for field in fields(self))
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in names)

    def select(self, slots: Array) -> "Stats":
        """Return the slots at these positions, or under this mask."""
        arrays = {name: getattr(self, name)[slots] for name in ROW_ARRAYS}
        remainders = None if self.remainders is None else self.remainders[slots]
        return replace(self, **arrays, remainders=remainders)

    def to_arrow(self) -> pa.Table:
        """Return a table with a row per slot. Tensors are flattened; the metadata has the rest."""
        rows = check_rows(self.partition_ids, self.feature_ids, self.gradients, self.hessians)
        tensors = {"gradient": rows.gradients, "hessian": rows.hessians}
        if self.remainders is not None:
            tensors["remainders"] = self.remainders
        columns = {
            "partition": rows.partition_ids.astype(np.int64, copy=False),
            "feature": rows.feature_ids[:, 0].astype(np.int64),
            "dimension": rows.feature_ids[:, 1].astype(np.int64),
            **{name: _to_column(values) for name, values in tensors.items()},
        }
        metadata = {
            "stamp": int(self.stamp),
            "num_updates": int(self.num_updates),
            "senders": self.senders,
            "shapes": {name: values.shape[1:] for name, values in tensors.items()},
        }
        return pa.table(columns, metadata={_METADATA_KEY: json.dumps(metadata)})

    @classmethod
    def from_arrow(cls, table: pa.Table | pa.RecordBatch) -> "Stats":
        """Return the `Stats` from which `to_arrow` made this table."""
        try:
            table = pa.table(table)
            metadata = json.loads(table.schema.metadata[_METADATA_KEY])
            shapes = metadata["shapes"]
            tensors = {name: _from_column(table[name], shape) for name, shape in shapes.items()}
            return cls(
                metadata["stamp"],
                metadata["num_updates"],
                table["partition"].to_numpy(),
                np.column_stack([table["feature"].to_numpy(), table["dimension"].to_numpy()]),
                tensors["gradient"],
                tensors["hessian"],
                tensors.get("remainders"),
                tuple(metadata["senders"]),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DataError(
                f"this table, with its metadata, is not one from Stats.to_arrow: {error!r}"
            ) from error


def _to_column(values: Array) -> pa.Array:
    flat = pa.array(np.ascontiguousarray(values, np.float64).reshape(-1))
    if values.ndim == 1:
        return flat
    return pa.FixedSizeListArray.from_arrays(flat, math.prod(values.shape[1:]))


def _from_column(column: pa.ChunkedArray, shape: list[int]) -> Array:
    flat = column.combine_chunks().flatten() if shape else column.combine_chunks()
    values: Array = flat.to_numpy(zero_copy_only=False).reshape(len(column), *shape)
    return values


@dataclass(frozen=True, eq=False)
class Rows:
    """The arrays of one add, with ranks, lengths and kinds of number checked."""

    partition_ids: Array
    feature_ids: Array
    gradients: Array
    hessians: Array

    @property
    def shapes(self) -> Shapes:
        return self.gradients.shape[1:], self.hessians.shape[1:]


def check_shapes(gradient_shape: Sequence[int], hessian_shape: Sequence[int]) -> Shapes:
    """Return the shapes of a slot's gradient and hessian as tuples, or raise `SettingError`."""
    shapes = []
    for name, shape in (("gradient_shape", gradient_shape), ("hessian_shape", hessian_shape)):
        if not isinstance(shape, tuple | list):
            raise SettingError(f"{name} must be a tuple of sizes, such as (3,), not {shape!r}")
        shapes.append(tuple(check_integer(f"each size in {name}", size, 1) for size in shape))
    if bool(shapes[0]) != bool(shapes[1]):
        raise SettingError(
            "a slot's gradient and hessian must be both scalars or both tensors, but their "
            f"shapes are {shapes[0]} and {shapes[1]}"
        )
    return shapes[0], shapes[1]


def check_rows(
    partition_ids: ArrayLike,
    feature_ids: ArrayLike,
    gradients: ArrayLike,
    hessians: ArrayLike,
    shapes: Shapes | None = None,
) -> Rows:
    """Check the arrays of one add. Without `shapes`, a slot's are taken from the values."""
    partitions = _as_array("partition_ids", partition_ids, "iu")
    if partitions.ndim != 1:
        raise DataError(f"partition_ids must have one axis, but its shape is {partitions.shape}")
    arrays = {
        "feature_ids": _as_array("feature_ids", feature_ids, "iu"),
        "gradients": _as_array("gradients", gradients, "iuf"),
        "hessians": _as_array("hessians", hessians, "iuf"),
    }
    shapes = shapes or check_shapes(arrays["gradients"].shape[1:], arrays["hessians"].shape[1:])
    for (name, array), shape in zip(arrays.items(), ((2,), *shapes), strict=True):
        needed = (len(partitions), *shape)
        if array.shape == (0,) == partitions.shape:  # An empty list cannot show its other axes.
            arrays[name] = array.reshape(needed)
        elif array.shape != needed:
            raise DataError(
                f"{name} has shape {array.shape}, but {len(partitions)} partition ids need {needed}"
            )
    return Rows(partitions, **arrays)


def _as_array(name: str, values: Any, kinds: str) -> Array:
    """Return an argument as an array whose dtype is of one of NumPy's `kinds`, or raise."""
    if np.ma.is_masked(values):
        raise DataError(f"{name} has masked entries; leave those rows out")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DataError(f"{name} is not a rectangular array: {error}") from error
    if array.size == 0:
        return array.astype(np.float64 if "f" in kinds else np.int64)
    if array.dtype.kind not in kinds:
        expected = "numbers" if "f" in kinds else "integers"
        raise DataError(f"{name} must hold {expected}, not {array.dtype}")
    if "f" not in kinds and array.dtype == np.uint64 and array.max() >= 2**63:
        raise DataError(f"{name} holds {array.max()}, which does not fit an int64")
    return array
