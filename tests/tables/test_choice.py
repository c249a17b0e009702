"""Rows that are chosen by a hash."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import stampflow as sf
from stampflow.tables.shards.row_split import RowSplit
from support import fit

TREES = sf.BoostedTrees(rounds=3, seed=5)
HELD = RowSplit(5, 0.0, 0.25).keeps(np.arange(400))


def make_table():
    x = np.random.default_rng(0).normal(size=400)
    return pa.table({"x": x, "y": np.where(x > 0, "up", "down")})


def test_folds_cover_each_row_once():
    folds = [RowSplit(1, k / 5, (k + 1) / 5).keeps(np.arange(5000)) for k in range(5)]
    assert (np.sum(folds, axis=0) == 1).all()
    assert all(900 < fold.sum() < 1100 for fold in folds)


def test_a_fraction_is_the_split_made_by_hand_however_the_files_are_listed(tmp_path):
    table = make_table()
    by_hand = sf.train(table.filter(~HELD), "y", TREES, valid=table.filter(HELD))
    pyarrow.csv.write_csv(table[:150], tmp_path / "a.csv")
    pyarrow.csv.write_csv(table[150:], tmp_path / "b.csv")
    for data, label in [
        (table, "y"),
        (table.drop_columns("y"), table["y"]),
        ([tmp_path / "b.csv", tmp_path / "a.csv"], "y"),
    ]:
        model = sf.train(data, label, TREES, valid_fraction=0.25)
        assert (model.fingerprint, model.metrics) == (by_hand.fingerprint, by_hand.metrics)


def test_a_query_is_held_out_whole():
    x = np.random.default_rng(0).normal(size=400)
    table = {"x": x, "y": (x > 0) * 1, "q": np.arange(400) % 20}
    ranker = sf.BoostedTrees(objective="lambdarank", rounds=1)
    n_rows = sf.train(table, "y", ranker, query="q", valid_fraction=0.3).inspect()["rows"]
    assert n_rows in range(200, 400, 20)


@pytest.mark.parametrize("workers", [None, 3])
@pytest.mark.parametrize("settings", [TREES, sf.MLP(epochs=1, micro_batches=3, seed=5)])
def test_a_class_that_only_held_out_rows_have_counts_in_the_metrics(settings, workers):
    table, labels = make_table().select(["x"]), np.array(make_table()["y"].to_pylist())
    labels[np.flatnonzero(HELD)[:5]] = "rare"
    model = fit(table, labels, settings, valid_fraction=0.25, workers=workers)
    assert model.classes == ["down", "rare", "up"]
    shares, truth = model.predict_proba(table.filter(HELD)), labels[HELD]
    assert model.metrics["accuracy"] == np.mean(model.predict(table.filter(HELD)) == truth)
    own_shares = shares[truth[:, None] == model.classes]
    assert model.metrics["log_loss"] == pytest.approx(-np.log(own_shares).mean())


def test_a_class_that_only_held_out_rows_have_is_not_balanced():
    table, labels = make_table().select(["x"]), np.array(make_table()["y"].to_pylist())
    labels[HELD.argmax()] = "rare"
    settings = sf.BoostedTrees(rounds=20, seed=5, class_weight="balanced", early_stopping=3)
    assert fit(table, labels, settings, valid_fraction=0.25).best_round == 20


def test_bad_fractions():
    with pytest.raises(sf.SettingError, match="above 0 and below 1"):
        sf.train(make_table(), "y", valid_fraction=20)
    with pytest.raises(sf.SettingError, match="not both"):
        sf.train(make_table(), "y", valid=make_table(), valid_fraction=0.2)
    with pytest.raises(sf.DataError, match="validation table .the rows chosen for it. has no row"):
        sf.train(make_table(), "y", valid_fraction=1e-9)
