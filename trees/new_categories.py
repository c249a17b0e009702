"""Giving a model that is continued the categories that are new in its later table.

Each gets a level of its own. The earlier trees send it where they send a missing value, so they
predict what they did.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.cpu.jit import Ints
from ..core.tensors import Parcel
from ..tables.schema.column_format import MISSING_WORDS
from ..tables.schema.label_stats import LabelStats
from ..tables.schema.schema import Feature, Schema
from ..tables.schema.vocabulary import make_feature
from .binning.categories import CategoryGroups
from .model.ensemble import Ensemble, pack_start
from .settings import BYTE_BINS, MAX_LEVELS

#: If a column would have more categories than bins, a new one needs this many rows.
_LEAST_ROWS = 10


def add_categories(
    schema: Schema, ensemble: Ensemble, stats: LabelStats
) -> tuple[Schema, Ensemble]:
    """Return both with the categories that `stats` counted, after those that they have."""
    features, levels = list(schema.features), ensemble.levels.copy()
    sizes, groups, nodes = ensemble.groups.sizes.copy(), [], ensemble.nodes
    for i, feature in enumerate(schema.features):
        groups.append(ensemble.groups.find_levels(i)[0].astype(np.uint16))
        if feature.vocabulary is None:
            continue
        first = int(levels[i] if sizes[i] else len(feature.vocabulary))
        features[i] = _extend_vocabulary(feature, stats, first)
        if n_new := len(features[i].vocabulary or ()) - len(feature.vocabulary):
            levels[i] = max(levels[i], first + n_new)
            nodes = _extend_masks(nodes, i, first, levels)
            if sizes[i]:
                sizes[i] += n_new
                groups.append(np.arange(first, first + n_new, dtype=np.uint16))
    if nodes is ensemble.nodes:
        return schema, ensemble
    grouped = CategoryGroups(sizes, np.concatenate(groups)[None])
    start = pack_start(ensemble.base_scores, levels, grouped)
    return replace(schema, features=tuple(features)), replace(ensemble, start=start, nodes=nodes)


def _extend_vocabulary(feature: Feature, stats: LabelStats, n_levels: int) -> Feature:
    assert feature.vocabulary is not None
    counts, find = stats.counts[feature.name][0].table, feature.matcher.find
    counts = counts.filter(pc.invert(pc.is_in(counts["value"], feature.vocabulary)))
    values = counts["value"].to_pylist()
    is_new = [x.strip() not in MISSING_WORDS and find(x, is_number=True) is None for x in values]
    counts = counts.filter(pa.array(is_new, pa.bool_()))
    if n_levels + len(counts) > BYTE_BINS:
        counts = counts.filter(pc.greater_equal(counts["count"], _LEAST_ROWS))
    if not len(counts):
        return feature
    stats = replace(stats, counts={feature.name: [Parcel(counts)]}, blanks=Counter())
    new = make_feature(feature, stats, ())
    n_old, room = len(feature.vocabulary), MAX_LEVELS - n_levels
    assert new.vocabulary is not None
    spellings = {text: n_old + code for text, code in new.spellings.items() if code < room}
    vocabulary = pa.concat_arrays([feature.vocabulary, new.vocabulary[:room]])
    return replace(feature, vocabulary=vocabulary, spellings={**feature.spellings, **spellings})


def _extend_masks(nodes: pa.Table, feature: int, first: int, levels: Ints) -> pa.Table:
    """Send a feature's levels from `first` on the way of its missing values."""
    masks, missing_left = nodes["categories"].to_pylist(), nodes["missing_left"].to_numpy()
    for node in np.flatnonzero(nodes["feature"].to_numpy() == feature).tolist():
        packed = np.frombuffer(masks[node], np.uint8)
        goes_left = np.unpackbits(packed, count=levels[feature], bitorder="little")
        goes_left[first:] = missing_left[node]
        masks[node] = np.packbits(goes_left, bitorder="little").tobytes()
    position = nodes.schema.get_field_index("categories")
    return nodes.set_column(position, nodes.field(position), pa.array(masks, pa.binary()))
