"""Checking, before a process first uses a GPU, that it trains the same trees as the CPU."""

import functools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ..accumulators.exchange import Exchange
from ..core.cpu.threads import ThreadPool
from ..core.errors import SettingError
from ..core.hashing import uniforms
from ..core.steps import Progress, Resume, Window
from ..core.tensors import Parcel
from ..tables.schema.kinds import Kind
from ..tables.schema.schema import Column, Feature, Schema, Target
from ..tables.shards.shard import ShardCache
from ..tables.shards.targets import Targets
from ..trees.backends.cuda.device import Device
from ..trees.booster import Booster
from ..trees.devices import place_model
from ..trees.model.ensemble import NODE_SCHEMA
from ..trees.plan import make_plan
from ..trees.settings import BoostedTrees
from .auto.features.shards import MemoryShard
from .group import LinkedGroup

_N_ROWS = 3000


@functools.cache
def open_device(name: str) -> str:
    """Describe a GPU. Raises `SettingError` if there is none, or if it trains another model."""
    description = Device(name).describe()
    for (objective, ours), (_, expected) in zip(_fit_all(name), _fit_all("cpu"), strict=True):
        if ours != expected:
            raise SettingError(
                f"{name} ({description}) does not give the CPU's model of a small table, for "
                f"{objective}, so it is not used. Check the GPU and its driver, or pass "
                'device="cpu"'
            )
    return description


def _fit_all(device: str) -> Iterator[tuple[str, object]]:
    """Yield each fit's objective, with a hash of its trees and their predictions."""
    a, b, c, noise = uniforms(0, 0, 4 * _N_ROWS).reshape(4, -1)
    values = np.stack([np.where(a < 0.1, np.nan, a), b, np.floor(5 * c)])
    signal = a * b + (values[2] % 2 + noise) / 4
    vocabulary = pa.array(list("abcde"))
    features = (
        Feature("a", Kind.NUMBER),
        Feature("b", Kind.NUMBER),
        Feature("c", Kind.TEXT, vocabulary),
    )
    fits = [
        ((0, 1), signal > 0.5, None, BoostedTrees(objective="binary", max_depth=3, subsample=0.8)),
        ((0, 1, 2), 2 * signal // 1, None, BoostedTrees(objective="multiclass", max_depth=1)),
        # Weights of this span call for precise sums.
        (
            (),
            signal,
            1e-4 + c * c,
            BoostedTrees(objective="poisson", max_leaves=4, monotone={"b": 1}),
        ),
    ]
    for classes, labels, weights, settings in fits:
        schema = Schema(
            features, Target(Column("y", Kind.NUMBER), settings.objective_name, classes)
        )
        shard = MemoryShard(features, values, Targets(np.array([labels], float), weights))
        cache = ShardCache(ThreadPool(1), {"train": shard}, device=device)
        plan, start = make_plan(settings, schema, None), Parcel(NODE_SCHEMA.empty_table())
        booster = Booster(
            plan, schema, cache, Exchange(LinkedGroup(), 0), Resume(Progress(), start)
        )
        digest = booster.run(Window(0, 2, saves=False)).digest
        scores = place_model(booster.assemble(), device).score(values)
        yield settings.objective_name, (digest, scores.tobytes())
