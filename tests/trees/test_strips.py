"""Bins that are held by row alone give the trees of those that are held by column too."""

import numpy as np
import pytest

import stampflow as sf
from stampflow.trees.backends.cpu import backend
from stampflow.trees.binning import dataset
from stampflow.trees.binning.strips import Strips
from support import fit


@pytest.mark.parametrize("width", [1, 5, 32, 64, 65, 150])
def test_strips_hold_what_was_written(width):
    columns = np.random.default_rng(width).integers(0, 256, (width, 70), np.uint8)
    strips = Strips(width, 70)
    strips.write(30, columns[:, 30:])
    strips.write(0, columns[:, :30])
    np.testing.assert_array_equal(np.asarray(strips), columns)


@pytest.mark.parametrize(
    ("shape", "changes", "workers"),
    [
        ((70_000, 6), {"subsample": 0.7}, None),
        ((3000, 28), {"max_leaves": 40, "colsample": 0.8}, None),
        ((3000, 70), {"colsample": 0.8, "min_leaf_rows": 9}, None),
        ((9000, 13), {}, 3),
        ((600, 140), {}, 2),  # These ranks exchange whole columns.
    ],
)
def test_bins_by_row_change_no_tree(shape, changes, workers, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape)
    y, settings = x @ rng.normal(size=shape[1]), sf.BoostedTrees(rounds=6, **changes)
    x[rng.random(shape) < 0.05] = np.nan
    wanted, held, init = fit(x, y, settings).fingerprint, [], backend.CpuBackend.__init__

    def watch(self, plan, binned, *others):
        held.append(type(binned.shards["train"].columns))
        init(self, plan, binned, *others)

    monkeypatch.setattr(backend.CpuBackend, "__init__", watch)
    monkeypatch.setattr(dataset, "_MOST_BYTES_HELD_TWICE", 0)
    assert fit(x, y, settings, workers=workers).fingerprint == wanted
    assert held == [Strips] * (workers or 1)


def test_a_second_fit_with_other_settings_uses_the_same_strips(monkeypatch):
    rng = np.random.default_rng(0)
    x, made, init = rng.normal(size=(2000, 9)), [], Strips.__init__
    y, later = x[:, 0] * x[:, 8], sf.BoostedTrees(rounds=5, colsample=0.3, subsample=0.5)
    wanted = fit(x, y, later).fingerprint
    monkeypatch.setattr(dataset, "_MOST_BYTES_HELD_TWICE", 0)
    monkeypatch.setattr(Strips, "__init__", lambda *a: made.append(a[2]) or init(*a))
    with sf.Dataset(x, y) as data:
        fit(data, None, sf.BoostedTrees(rounds=1))
        assert fit(data, None, later).fingerprint == wanted
    assert made.count(len(x)) == 1
