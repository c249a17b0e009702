"""The first promise: how a job is run does not change one bit of its model."""

import numpy as np
import pyarrow as pa
import pytest

import stampflow as sf
from stampflow.cluster import driver
from stampflow.trees.binning import bins
from stampflow.trees.growing import grower
from support import LINKS, SAMPLED, fit, for_label, make_table, run_python, write

LABELS = ["value", "high", "grade"]


def train(label, n_rows=6000, **keywords):
    table = for_label(make_table(n_rows), label, weighted=True)
    valid = for_label(make_table(700, seed=1), label, weighted=True)
    model = fit(table, label, weight="w", valid=valid, **keywords)
    return model.fingerprint, model.metrics


@pytest.mark.parametrize("label", LABELS)
def test_threads_workers_and_links(label, monkeypatch):
    monkeypatch.setattr(bins, "_SAMPLE_ROWS", 1000)  # So the bins come from a true sample.
    monkeypatch.setattr(bins, "_MIN_SAMPLE_ROWS", 1000)
    wanted = train(label, threads=1)
    assert train(label, threads=2) == wanted
    for link in LINKS:
        for workers in (1, 2, 3):
            assert train(label, workers=workers, link=link) == wanted
    assert train(label, workers=9) == wanted  # More workers than features.


@pytest.mark.slow
def test_nodes_too_large_to_stay_packed():
    wanted = train("high", 250_000, threads=1)
    assert train("high", 250_000, threads=3) == wanted
    assert train("high", 250_000, workers=3, link="shared_memory") == wanted


def test_the_size_of_exchanges_and_of_windows(monkeypatch):
    wanted = train("value")
    monkeypatch.setattr(grower, "_EXCHANGE_BYTES", 15_000)
    monkeypatch.setattr(driver, "_WINDOW_S", 0)
    assert train("value", workers=2) == wanted


@pytest.mark.slow
def test_kernels_compiled_for_a_generic_cpu():
    program = f"""
import runpy, numba
assert numba.config.CPU_NAME == "generic"
tests = runpy.run_path({__file__!r})
print([tests["train"](label) for label in tests["LABELS"]])
"""
    printed = run_python("-c", program, env={"NUMBA_CPU_NAME": "generic"}).stdout
    assert printed.strip() == repr([train(label) for label in LABELS])


def test_the_fingerprint_follows_what_was_learned_and_nothing_else():
    table = for_label(make_table(1000), "high")
    wanted = fit(table, "high").fingerprint
    assert fit(table.rename_columns({"a": "z", "high": "y"}), "y").fingerprint == wanted
    for change in ({"seed": 4}, {"subsample": 1}, {"colsample": 1}, {"max_bins": 50}):
        assert fit(table, "high", sf.BoostedTrees(**vars(SAMPLED) | change)).fingerprint != wanted


def test_a_table_sorted_by_label_is_as_good_and_its_cut_changes_nothing(tmp_path):
    table, held_out = (for_label(make_table(20_000, seed), "grade") for seed in (0, 1))
    ordered = table.sort_by("grade")
    settings = sf.BoostedTrees(**vars(SAMPLED) | {"rounds": 40, "learning_rate": 0.3})
    model = fit(ordered, "grade", settings)
    shuffled_loss = fit(table, "grade", settings).evaluate(held_out)["log_loss"]
    assert model.evaluate(held_out)["log_loss"] == pytest.approx(shuffled_loss, rel=0.02)
    for part, (start, stop) in enumerate([(0, 1), (1, 13_000), (13_000, 20_000)]):
        write(ordered[start:stop], tmp_path / f"{part}.parquet", row_group_size=999)
    assert fit(tmp_path, "grade", settings, workers=3).fingerprint == model.fingerprint


def test_the_starting_score_is_global(tmp_path):
    write(pa.table({"x": [1.0] * 10, "y": [0] * 10}), tmp_path / "a.csv")
    write(pa.table({"x": [1.0] * 990, "y": [100] * 990}), tmp_path / "b.csv")
    model = fit(tmp_path, "y", sf.BoostedTrees(objective="squared_error", rounds=0), workers=2)
    assert model.inspect()["base_scores"] == [99]
    assert set(model.predict(tmp_path)) == {99}


@pytest.mark.parametrize("link", LINKS)
def test_empty_shards_empty_files_and_shards_that_lack_a_class(tmp_path, link):
    table = pa.table({"x": [1.0, 2.0, 3.0], "k": ["p", "q", "q"], "y": ["a", "b", "c"]})
    write(table[:0], tmp_path / "0.csv")
    write(table[:2], tmp_path / "1.csv")
    write(table[:0], tmp_path / "2.parquet")
    (tmp_path / "3.csv").touch()
    write(table[2:], tmp_path / "4.parquet")
    settings = sf.BoostedTrees(rounds=20, min_child_weight=0, subsample=0.6)
    model = fit(tmp_path, "y", settings, workers=4, link=link)
    assert model.fingerprint == fit(table, "y", settings).fingerprint
    assert model.predict(table).tolist() == ["a", "b", "c"]


@pytest.mark.parametrize("n_valid", [3, 400])
def test_early_stopping_is_one_global_decision_that_counts_each_row_once(tmp_path, n_valid):
    table = for_label(make_table(400), "value")
    valid = for_label(make_table(n_valid, seed=1), "value").sort_by("value")
    for part, rows in enumerate([valid[:1], valid[:0], valid[1:]]):
        write(rows, tmp_path / f"{part}.parquet")
    settings = {"learning_rate": 0.5, "max_depth": 4}
    patient = sf.BoostedTrees(rounds=500, early_stopping=4, **settings)
    model = fit(table, "value", patient, valid=tmp_path, workers=4)
    assert fit(table, "value", patient, valid=valid).fingerprint == model.fingerprint

    n_rounds = model.inspect()["rounds"]
    plain = [
        fit(table, "value", sf.BoostedTrees(rounds=n, **settings)) for n in range(1, n_rounds + 5)
    ]
    errors = [np.sqrt(np.mean((m.predict(valid) - valid["value"].to_numpy()) ** 2)) for m in plain]
    assert np.argmin(errors) + 1 == n_rounds
    assert model.fingerprint == plain[n_rounds - 1].fingerprint
    assert model.metrics["rmse"] == pytest.approx(min(errors), rel=1e-12)
    assert model.metrics == model.evaluate(valid)
