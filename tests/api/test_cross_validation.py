import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import stampflow as sf
from stampflow.cross_validation import write_predictions
from stampflow.tables.shards.row_split import RowSplit
from support import InProcessCluster, fit, for_label, make_table, run_python, write

FEW = sf.BoostedTrees(rounds=3, max_depth=3, subsample=0.8)
TABLE = for_label(make_table(400), "value", weighted=True)


def validate(data=TABLE, label="value", model=FEW, **keywords):
    return sf.cross_validate(data, label, model, **{"folds": 3, "quiet": True} | keywords)


def summarize(result):
    return result.metrics, [model.fingerprint for model in result.models]


def test_each_fold_is_a_model_of_the_other_rows_measured_on_its_own():
    roles = {"weight": "w", "offset": "c", "ignore": "flag", "categorical": "city"}
    result, times_held = validate(seed=4, **roles), np.zeros(len(TABLE), int)
    for fold, model in enumerate(result.models):
        is_held = RowSplit(4, fold / 3, (fold + 1) / 3).keeps(np.arange(len(TABLE)))
        wanted = fit(TABLE.filter(~is_held), "value", FEW, **roles)
        assert model.fingerprint == wanted.fingerprint
        assert result.metrics["rmse"][fold] == wanted.evaluate(TABLE.filter(is_held))["rmse"]
        times_held += is_held
    assert (times_held == 1).all()
    assert result.mean["mae"] == pytest.approx(np.mean(result.metrics["mae"]))
    assert result.std["mae"] == pytest.approx(np.std(result.metrics["mae"], ddof=1))
    assert "3 folds, rmse" in repr(result)


@pytest.mark.parametrize("model", [FEW, sf.MLP(hidden=(4,), epochs=1, micro_batches=3)])
def test_files_workers_and_a_one_shot_stream_change_nothing(model, tmp_path):
    write(TABLE[:150], tmp_path / "1.csv")
    write(TABLE[150:], tmp_path / "2.parquet")
    on_workers = validate(tmp_path, model=model, cluster=InProcessCluster(3))
    assert summarize(on_workers) == summarize(validate(TABLE.to_reader(), model=model))


def test_a_query_stays_whole():
    queries, ranker = np.arange(400) % 8, replace(FEW, objective="lambdarank")
    result = validate(TABLE, "flag", ranker, query=queries, folds=2)
    n_rows = [model.inspect()["rows"] for model in result.models]
    assert (sum(n_rows), n_rows[0] % 50) == (400, 0)


@pytest.mark.parametrize(
    "model", [replace(FEW, rounds=40, learning_rate=1.0), sf.MLP(hidden=(4,), micro_batches=2)]
)
def test_early_stopping_never_sees_the_fold_that_scores_it(model, tmp_path):
    is_held = RowSplit(0, 0, 1 / 3).keeps(np.arange(len(TABLE)))
    labels, rows = TABLE["value"].to_numpy(), TABLE.drop_columns("value")
    result = validate(TABLE, model=model, early_stopping=1)
    spoiled = validate(rows, np.where(is_held, -labels, labels), model, early_stopping=1)
    assert spoiled.models[0].fingerprint == result.models[0].fingerprint
    assert result.models[0].metrics == result.models[0].evaluate(TABLE.filter(is_held))
    assert result.models[0].inspect()["rows"] == pytest.approx(0.9 * (~is_held).sum(), rel=0.05)
    files = [write(TABLE[150:], tmp_path / "2.parquet"), write(TABLE[:150], tmp_path / "1.csv")]
    on_workers = validate(files, model=model, early_stopping=1, cluster=InProcessCluster(2))
    assert summarize(on_workers) == summarize(result)


def test_each_fold_stops_early_and_resumes(tmp_path):
    keywords = {"model": replace(FEW, rounds=40, learning_rate=1.0), "early_stopping": 1}
    first = validate(checkpoint_dir=tmp_path / "state", **keywords)
    assert all(model.inspect()["rounds"] < 40 for model in first.models)
    again = validate(checkpoint_dir=tmp_path / "state", log=tmp_path / "log", **keywords)
    events = [json.loads(line)["event"] for line in (tmp_path / "log").read_text().splitlines()]
    assert (events.count("resumed"), events.count("committed")) == (3, 0)
    assert summarize(again) == summarize(first)


def test_a_metric_that_is_undefined_on_a_fold_has_no_mean():
    folds = [RowSplit(0, k / 3, (k + 1) / 3).keeps(np.arange(400)) for k in range(3)]
    result = validate(label=~folds[0] & (np.arange(400) % 2 == 0))
    assert math.isnan(result.mean["auc"])
    assert math.isnan(result.std["auc"])
    assert result.std["log_loss"] > 0


@pytest.mark.parametrize("split", ["random", "stratified"])
def test_a_class_that_only_one_fold_has_counts_as_an_error(split):
    labels = np.append(np.where(np.arange(399) % 2, "a", "c"), "b")
    result = validate(label=labels, split=split)
    assert [model.classes for model in result.models] == [["a", "b", "c"]] * 3
    is_right = np.take(result.classes, result.predictions.argmax(axis=1)) == labels
    assert result.metrics["accuracy"] == [is_right[result.folds == k].mean() for k in range(3)]
    assert result.predictions[-1, 1] < 1e-9


def test_mistakes():
    with pytest.raises(sf.SettingError, match="folds must be a whole number from 2"):
        validate(folds=1)
    with pytest.raises(sf.DataError, match=r"(?s)has no row.*in fold \d+ of 50"):
        validate(TABLE[:20].drop_columns("city"), folds=50)
    with pytest.raises(sf.SettingError, match="valid_fraction is for early_stopping"):
        validate(valid_fraction=0.2)


def make_visits(n_rows=1200):
    rng = np.random.default_rng(0)
    x, day = rng.normal(size=n_rows), rng.integers(0, 300, n_rows)
    return pd.DataFrame(
        {
            "x": x,
            "customer": [f"c{k}" for k in rng.integers(0, 90, n_rows)],
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"),
            "y": np.where(x + rng.normal(size=n_rows) > 2, "rare", "usual"),
        }
    )


VISITS = make_visits()
SPLITS = [("random", None), ("stratified", None), ("group", "customer"), ("time", "day")]


@pytest.mark.parametrize(("split", "by"), SPLITS)
def test_each_split_keeps_its_promise_and_predicts_out_of_fold(split, by, tmp_path):
    settings = sf.BoostedTrees(rounds=3, max_depth=2)
    more = {"folds": 3, "split": split, "by": by, "ignore": ["customer"], "quiet": True}
    result = sf.cross_validate(VISITS, "y", settings, **more)
    folds, table = result.folds, VISITS.assign(fold=result.folds)
    for k, model in enumerate(result.models):
        trained = VISITS[folds < k if split == "time" else folds != k]
        assert fit(trained, "y", settings, ignore="customer").fingerprint == model.fingerprint
        held_out = VISITS[folds == k]
        assert np.array_equal(result.predictions[folds == k], model.predict_proba(held_out))
        assert model.metrics == model.evaluate(held_out)
    assert np.array_equal(np.isnan(result.predictions[:, 0]), folds < 0)
    assert np.ptp(np.bincount(folds[folds >= 0])) < (100 if split == "random" else 30)
    if split == "stratified":
        assert np.ptp(pd.crosstab(folds, table["y"]).to_numpy(), axis=0).max() <= 1
    if by:
        assert table.groupby(by)["fold"].nunique().max() == 1
        as_array = sf.cross_validate(VISITS, "y", settings, **more | {"by": VISITS[by].to_numpy()})
        assert np.array_equal(as_array.folds, folds)
    if split == "time":
        assert table.sort_values("day")["fold"].is_monotonic_increasing
    for i, start in enumerate(range(0, 1200, 500)):
        VISITS[start : start + 500].to_csv(tmp_path / f"{i}.csv", index=False)
    shared = sf.cross_validate(tmp_path, "y", settings, cluster=InProcessCluster(3), **more)
    assert np.array_equal(shared.predictions, result.predictions, equal_nan=True)


def test_a_validation_share_takes_the_same_splits():
    model = fit(VISITS, "y", valid_fraction=0.25, split="time", by="day", ignore="customer")
    earlier = VISITS.sort_values("day", kind="stable")[: model.inspect()["rows"]].sort_index()
    assert abs(len(earlier) - 900) < 8
    assert fit(earlier, "y", ignore="customer").fingerprint == model.fingerprint


def test_early_stopping_by_time_sees_no_later_row():
    settings = sf.BoostedTrees(rounds=20, max_depth=2, early_stopping=2)
    more = {"folds": 2, "split": "time", "by": "day", "ignore": "customer", "quiet": True}
    result = sf.cross_validate(VISITS, "y", settings, **more)
    flipped = VISITS.assign(x=np.where(result.folds >= 0, -VISITS["x"], VISITS["x"]))
    first = sf.cross_validate(flipped, "y", settings, **more).models[0]
    assert first.fingerprint == result.models[0].fingerprint
    assert first.history == result.models[0].history


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"split": "groups"}, "did you mean 'group'"),
        ({"split": "group"}, "needs by"),
        ({"by": "day"}, "by .* needs a split"),
        ({"split": "group", "by": "custmer"}, "customer"),
        ({"split": "time", "by": "customer"}, "not text"),
        ({"split": "group", "by": np.ones(1200)}, "leaves no row on one side"),
        ({"split": "group", "by": [1, 2]}, "by has 2 values"),
        ({"split": "time", "by": np.full(1200, np.nan)}, "by is missing in row 1"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(keywords, message):
    with pytest.raises(sf.StampflowError, match=message):
        sf.cross_validate(VISITS, "y", sf.BoostedTrees(rounds=1), quiet=True, **keywords)


def test_out_of_fold_predictions_are_written_as_predict_writes_its_own(tmp_path):
    result = validate(for_label(make_table(400), "high"), "high")
    write_predictions(result, tmp_path / "out.pq")
    written = pd.read_parquet(tmp_path / "out.pq")
    assert list(written) == ["fold", "probability_false", "probability_true"]
    assert (written["probability_true"] == result.predictions[:, 1]).all()


def test_the_command_line_cross_validates_and_names_its_tables(tmp_path):
    data, out = tmp_path / "visits.csv", tmp_path / "out.csv"
    VISITS.drop(columns="customer").to_csv(data, index=False)
    flags = data, "--label", "y", "--rounds", "3", "--metric", "pr_auc,f1", "--positive", "rare"
    more = "--split", "stratified", "--out", out, "--json"
    done = run_python("-m", "stampflow", "cv", *flags, *more)
    settings = sf.BoostedTrees(rounds=3, metric=["pr_auc", "f1"], positive="rare")
    result = sf.cross_validate(data, "y", settings, split="stratified", quiet=True)
    assert json.loads(done.stdout)["mean"] == result.mean
    np.testing.assert_allclose(pd.read_csv(out)["probability_rare"], result.predictions[:, 1])
    named = "--valid", f"may={data}", "--valid", f"june={data}", "--out", tmp_path / "model"
    lines = run_python("-m", "stampflow", "train", *flags, *named).stdout.splitlines()
    assert [line.split(":")[0] for line in lines[1:3]] == ["may", "june"]
    refused = run_python("-m", "stampflow", "cv", *flags, "--num-leaves=9", check=False)
    assert "there is no flag --num-leaves; ours is --max-leaves" in refused.stderr
