"""Ranks that own whole columns grow the trees of one process, and send far less."""

from dataclasses import replace

import numpy as np
import pytest

import stampflow as sf
from stampflow.actors.group import LinkedGroup
from stampflow.trees import booster
from support import SAMPLED, fit, for_label, make_table

CASES = {
    "sampled": ("high", SAMPLED),
    "few sampled columns": ("high", replace(SAMPLED, colsample=0.2)),
    "best first": ("value", replace(SAMPLED, max_leaves=12, min_leaf_rows=9)),
    "by layers": ("value", replace(SAMPLED, layer_by_layer=True, objective="absolute_error")),
    "vector leaves": ("grade", replace(SAMPLED, multiclass="full_hessian")),
}


@pytest.mark.parametrize(("case", "workers"), [*((case, 3) for case in CASES), ("sampled", 9)])
def test_the_model_is_that_of_one_process(case, workers, monkeypatch):
    label, settings = CASES[case]
    table = for_label(make_table(9000), label, weighted=True)
    shops = np.random.default_rng(0).integers(0, 400, len(table))
    table = table.append_column("shop", [[f"shop {shop}" for shop in shops]])
    expected = fit(table, label, settings, weight="w").fingerprint
    monkeypatch.setattr(booster, "pays_by_columns", lambda *_: True)
    assert fit(table, label, settings, weight="w", workers=workers).fingerprint == expected


def test_large_nodes_and_a_rank_with_no_rows(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(210_000, 3))
    y, weights = x[:, 0] * x[:, 1] > 0, 1.0 * (np.arange(len(x)) >= 70_000)
    expected = fit(x, y, sf.BoostedTrees(rounds=2), weight=weights).fingerprint
    monkeypatch.setattr(booster, "pays_by_columns", lambda *_: True)
    assert fit(x, y, sf.BoostedTrees(rounds=2), weight=weights, workers=3).fingerprint == expected


def test_a_wide_table_is_sent_by_columns_unasked_in_under_a_tenth_of_the_bytes(monkeypatch):
    x = np.random.default_rng(0).normal(size=(4000, 40))
    sizes, send = [], LinkedGroup.send

    def count(group, peer, stamp, array, *arguments, **keywords):
        sizes[-1] += array.nbytes
        send(group, peer, stamp, array, *arguments, **keywords)

    monkeypatch.setattr(LinkedGroup, "send", count)
    fingerprints = set()
    for _ in range(2):
        sizes.append(0)
        fingerprints.add(fit(x, x.sum(axis=1), sf.BoostedTrees(rounds=20), workers=2).fingerprint)
        monkeypatch.setattr(booster, "pays_by_columns", lambda *_: False)
    assert len(fingerprints) == 1
    assert 10 * sizes[0] < sizes[1]
