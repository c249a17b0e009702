"""The booster and the grower need nothing of a backend but the protocol."""

from dataclasses import replace

import numpy as np
import pytest

from stampflow.trees import booster
from stampflow.trees.backends.base import Backend
from support import SAMPLED, fit, for_label, make_table

METHODS = {name for name in vars(Backend) if not name.startswith("_")}
CHANGES = [
    {"early_stopping": 2, "max_leaves": 12, "min_leaf_rows": 9, "monotone": {"count": 1}},
    {"layer_by_layer": True, "sampling": "gradient", "objective": "absolute_error"},
]


def copy(value):
    if hasattr(value, "_fields"):
        return type(value)(*map(copy, value))
    if isinstance(value, list | tuple):
        return type(value)(map(copy, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def wrap_as_device(backend, calls):
    """Return an object with only the protocol's methods, which shares no array with its caller."""

    def forward(name):
        def call(*arguments):
            calls.add(name)
            return copy(getattr(backend, name)(*copy(arguments)))

        return staticmethod(call)

    return type("Device", (), {name: forward(name) for name in METHODS})()


@pytest.mark.parametrize("workers", [None, 2])
def test_a_backend_that_hides_its_buffers_gives_the_same_models(workers, monkeypatch):
    table, valid = (for_label(make_table(1500, seed), "value") for seed in (0, 1))

    def train():
        settings = [replace(SAMPLED, **changes) for changes in CHANGES]
        models = [fit(table, "value", each, valid=valid, workers=workers) for each in settings]
        models.append(fit(table, "value", workers=workers))
        return [(model.fingerprint, model.metrics) for model in models]

    expected, make, calls = train(), booster.CpuBackend, set()
    monkeypatch.setattr(booster, "CpuBackend", lambda *a: wrap_as_device(make(*a), calls))
    assert train() == expected
    assert calls == METHODS
