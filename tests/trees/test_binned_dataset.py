"""A later fit on the same rows bins them again only if its bins would differ."""

import weakref
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import stampflow as sf
from stampflow.tables.shards.shard import Shard
from stampflow.trees.binning import bins, dataset
from support import SAMPLED, InProcessCluster, fit, for_label, make_table

SETTINGS = replace(SAMPLED, rounds=3, max_bins=40)


def make_rows(seed, n_id_columns):
    table, rng = for_label(make_table(2000, seed), "high"), np.random.default_rng(seed)
    for k in range(n_id_columns):
        ids = rng.integers(0, 60 + 240 * k, len(table)).astype(str)
        table = table.append_column(f"id{k}", pa.array(ids, mask=rng.random(len(table)) < 0.1))
    return table


class Fits:
    """Fits on one `Dataset`."""

    def __init__(self, monkeypatch, n_id_columns=0, workers=2):
        self.table, self.valid = make_rows(0, n_id_columns), make_rows(0, n_id_columns)[:500]
        self._monkeypatch, self.cluster = monkeypatch, InProcessCluster(workers)
        self._data = [sf.Dataset(t, "high", cluster=self.cluster) for t in (self.table, self.valid)]

    def find_prepared(self, rank):
        tables = self.cluster._workers.pool.workers[rank]._state.tables
        (table,) = tables._datasets[self._data[0]._handle._id].values()
        return table.shards["train"][1].prepared

    def fit_afresh(self, init_model=None, **changes):
        settings = replace(SETTINGS, **changes)
        return fit(self.table, "high", settings, valid=self.valid, init_model=init_model)

    def list_work(self, init_model=None, **changes):
        """Fit, check the model against a fresh fit's, and return the stages of binning that ran."""
        expected, stages = self.fit_afresh(init_model, **changes), set()
        with self._monkeypatch.context() as patch:
            for name in "fit_groups", "fit_bins", "bin_shard":
                stage = getattr(dataset, name)
                patch.setattr(dataset, name, lambda *a, n=name, f=stage: stages.add(n) or f(*a))
            settings, (train, valid) = replace(SETTINGS, **changes), self._data
            model = fit(train, None, settings, valid=valid, init_model=init_model)
        assert (model.fingerprint, model.metrics) == (expected.fingerprint, expected.metrics)
        return stages


def test_only_max_bins_matters_for_a_short_table_with_few_categories(monkeypatch):
    fits = Fits(monkeypatch)
    assert fits.list_work() == {"fit_bins", "bin_shard"}
    assert not fits.list_work(seed=9, colsample=1, early_stopping=1, class_weight="balanced")
    assert fits.list_work(max_bins=30) == {"fit_bins", "bin_shard"}
    assert not fits.list_work(max_bins=30)
    init_model = fits.fit_afresh()
    fits.list_work(init_model=init_model)
    assert not fits.list_work(init_model=init_model, l2=9)
    # This one has as many categories, in another order.
    assert fits.list_work(init_model=fit(make_rows(5, 0), "high", SETTINGS))


def test_the_seed_matters_if_rows_are_sampled(monkeypatch):
    monkeypatch.setattr(bins, "_SAMPLE_ROWS", 500)
    monkeypatch.setattr(bins, "_MIN_SAMPLE_ROWS", 500)
    fits = Fits(monkeypatch)
    assert fits.list_work()
    assert not fits.list_work(max_depth=2, class_weight="balanced")
    assert fits.list_work(seed=9)


@pytest.mark.parametrize("changes", [{"seed": 9}, {"class_weight": {True: 5}}, {"max_bins": 50}])
def test_whatever_moves_the_groups_matters_if_categories_are_grouped(changes, monkeypatch):
    fits = Fits(monkeypatch, n_id_columns=2)
    assert fits.list_work() == {"fit_groups", "fit_bins", "bin_shard"}
    assert not fits.list_work(learning_rate=0.5, max_leaves=5)
    assert fits.list_work(**changes) == {"fit_groups", "fit_bins", "bin_shard"}


def test_a_continued_model_keeps_its_groups(monkeypatch):
    fits = Fits(monkeypatch, n_id_columns=2)
    init_model = fits.fit_afresh(class_weight={True: 5}, max_bins=20)
    assert fits.list_work()
    assert fits.list_work(init_model=init_model)
    assert not fits.list_work(init_model=init_model, l2=9)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_with_no_dataset_borrows_the_bins(rank, monkeypatch):
    fits = Fits(monkeypatch, n_id_columns=1, workers=3)
    fits.list_work()
    fits.find_prepared(rank).clear()
    assert fits.list_work(max_depth=2) == {"bin_shard"}


def test_other_bins_are_freed_before_new_ones_are_made(monkeypatch):
    fits, were_freed, fit_bins = Fits(monkeypatch, workers=1), [], dataset.fit_bins
    fits.list_work()
    columns = weakref.ref(fits.find_prepared(0)[dataset.CACHE_NAME].columns)
    monkeypatch.setattr(
        dataset, "fit_bins", lambda *a: were_freed.append(columns() is None) or fit_bins(*a)
    )
    fits.list_work(max_bins=9)
    assert were_freed == [False, True]  # The fresh fit comes first.


@pytest.mark.parametrize(("n_id_columns", "n_passes"), [(0, 2), (1, 3), (3, 3)])
def test_all_grouped_columns_take_one_pass(n_id_columns, n_passes, monkeypatch):
    passes, stream = [], Shard.stream
    monkeypatch.setattr(Shard, "stream", lambda *a, **k: passes.append(1) or stream(*a, **k))
    fit(make_rows(0, n_id_columns), "high", SETTINGS)
    assert len(passes) == n_passes
