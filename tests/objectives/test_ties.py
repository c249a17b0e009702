"""Losses with a kink learn labels that are tied, whichever way up those are."""

from dataclasses import replace

import numpy as np
import pytest

import stampflow as sf
import stampflow.graph as sg
from support import fit

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1500, 3))
SIGNAL = X[:, 0] + 0.3 * X[:, 1]
#: Each follows from `X`, so the least loss is 0.
LABELS = {
    "ratings, mostly 5": np.clip(np.round(5.2 + 1.5 * SIGNAL), 1, 5),
    "even steps": np.digitize(X[:, 0], [-0.84, -0.25, 0.25, 0.84]) * 1000.0,
    "nearly all 0": np.digitize(X[:, 0], [1.5, 1.9]) * 1000.0,
    "no ties": SIGNAL,
}
LOSSES = {
    "absolute_error": {"objective": "absolute_error"},
    "quantile": {"objective": "quantile", "quantiles": 0.8},
    "huber": {"objective": "huber", "huber_delta": 1e-3},
    "abs": {"objective": lambda y, s: sg.abs(y - s)},
    "relu": {"objective": lambda y, s: 0.5 * (y - s) + sg.relu(s - y)},
    "where": {"objective": lambda y, s: sg.where(y > s, y - s, s - y)},
}


def find_shares_left(settings, labels):
    """Return the error on the labels and on their mirror image, as shares of a constant's."""
    mirrored = replace(settings, quantiles=0.2) if settings.objective == "quantile" else settings
    errors = [fit(X, y, s).predict(X) - y for s, y in [(settings, labels), (mirrored, -labels)]]
    return np.abs(errors).mean(axis=1) / np.abs(labels - np.median(labels)).mean()


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("loss", LOSSES)
def test_trees_learn_labels_and_their_mirror_image(loss, labels):
    settings = sf.BoostedTrees(rounds=50, learning_rate=0.2, max_depth=4, **LOSSES[loss])
    left = find_shares_left(settings, LABELS[labels])
    assert left.max() < 0.15
    assert np.ptp(left) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("labels", ["ratings, mostly 5", "no ties"])
@pytest.mark.parametrize("loss", ["absolute_error", "quantile", "huber", "where"])
def test_networks_do_too(loss, labels):
    optimizer = sf.nets.Adam(sf.nets.Cosine(0.02))
    settings = sf.MLP(hidden=(16,), batch_size=50, optimizer=optimizer, **LOSSES[loss])
    left = find_shares_left(settings, LABELS[labels])
    assert left.max() < 0.35
    assert np.ptp(left) < 0.1


def test_tied_labels_give_one_model_on_any_workers_and_when_continued():
    labels, settings = LABELS["ratings, mostly 5"], sf.BoostedTrees(objective="absolute_error")
    first = fit(X, labels, replace(settings, rounds=2), workers=2)
    continued = fit(X, labels, replace(settings, rounds=3), init_model=first, workers=3)
    assert continued.fingerprint == fit(X, labels, replace(settings, rounds=5)).fingerprint


@pytest.mark.parametrize(("labels", "weights"), [([1, 3, 5, 5, 5], None), ([1, 3, 5], [2, 2, 9])])
def test_a_few_rows_or_one_heavy_row_are_a_tie(labels, weights):
    rows, settings = np.log(labels)[:, None], sf.BoostedTrees(objective="absolute_error", l2=0)
    found = fit(rows, labels, settings, weight=weights).predict(rows)
    np.testing.assert_allclose(found, labels, atol=0.01)
