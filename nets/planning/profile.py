"""Sampling a table's numbers and counting its categories, from which a `TabularNet` is built."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ...core.cpu.jit import Floats, Floats2, Ints
from ...core.hashing import derive_key, uniforms
from ...tables.schema.schema import Schema
from ...tables.shards.shard import OnWorkers, ShardCache
from ..model.scaling import SCALING_SCHEMA, Scaling

#: About this many rows are sampled, or fewer of a wide table.
_SAMPLE_ROWS, _SAMPLE_CELLS, _LEAST_SAMPLE_ROWS = 1 << 16, 1 << 22, 1 << 8
#: The distance between the quartiles of a normal distribution, in deviations.
_QUARTILE_RANGE = 1.349


@dataclass(frozen=True)
class Profile:
    """Sampled values and category counts, by the feature's position. Tensors have neither."""

    #: The values of a sample of the rows, ascending, without the missing ones.
    samples: Mapping[int, Floats]
    #: The number of rows of each category, which descends.
    counts: Mapping[int, Ints]

    def make_robust(self, scaling: Scaling) -> Scaling:
        """Return a scaling that has the numbers' medians and quartiles, which no outlier moves."""
        centers, scales = scaling.centers.copy(), scaling.scales.copy()
        for i, values in self.samples.items():
            if len(values):
                low, centers[i], high = values[np.arange(1, 4) * len(values) // 4]
                scales[i] = (high - low) / _QUARTILE_RANGE or scales[i]
        columns = [centers, scales, scaling.table["has_missing"]]
        return Scaling(scaling.schema, pa.table(columns, schema=SCALING_SCHEMA))


def measure_profile(schema: Schema, seed: int, on_workers: OnWorkers) -> Profile:
    starts = np.cumsum([0, *on_workers(_count_rows)]).tolist()
    parts = on_workers(_profile_shard, schema, seed, starts)
    return Profile(
        {i: np.sort(np.concatenate([p.samples[i] for p in parts])) for i in parts[0].samples},
        {i: np.sum([p.counts[i] for p in parts], axis=0) for i in parts[0].counts},
    )


def _count_rows(data: ShardCache) -> int:
    return data.shards["train"].n_rows


def _profile_shard(data: ShardCache, schema: Schema, seed: int, starts: Sequence[int]) -> Profile:
    """Return one rank's part, unsorted. `starts` has each rank's first row, and then the end."""
    shard, lock = data.shards["train"], threading.Lock()
    features = {i: feature for i, feature in enumerate(schema.features) if not feature.shape}
    counts = {
        i: np.zeros(len(feature.vocabulary), np.int64)
        for i, feature in features.items()
        if feature.vocabulary is not None
    }
    blocks = {i: [np.empty(0)] for i in features if i not in counts}
    n_sampled = min(_SAMPLE_ROWS, max(_LEAST_SAMPLE_ROWS, _SAMPLE_CELLS // max(len(blocks), 1)))

    def add(start: int, values: Floats2) -> None:
        draws = uniforms(derive_key(seed, "profile"), starts[data.rank] + start, values.shape[1])
        is_sampled = draws < n_sampled / starts[-1]
        with lock:
            for i, column in zip(features, values, strict=True):
                is_present = ~np.isnan(column)
                if i in counts:
                    np.add.at(counts[i], column[is_present].astype(np.int64), 1)
                else:
                    blocks[i].append(column[is_present & is_sampled] + 0.0)  # So -0 is 0.

    if features:
        shard.stream(list(features.values()), add, finite=True)
    return Profile({i: np.concatenate(parts) for i, parts in blocks.items()}, counts)
