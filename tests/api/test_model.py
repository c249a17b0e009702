import dataclasses
import pickle
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics

import stampflow as sf
from stampflow.core.archive import read_archive, write_archive
from support import fit, for_label, make_table, run_python

SAVED = Path(__file__).parent.parent / "saved"


@pytest.mark.parametrize("label", ["value", "high", "grade"])
def test_saving_loading_and_pickling_keep_everything(tmp_path, label):
    table = for_label(make_table(800), label, weighted=True)
    model = fit(table, label, weight="w")
    model.save(tmp_path / "m")
    for copy in (sf.load(tmp_path / "m"), pickle.loads(pickle.dumps(model))):
        assert copy.inspect() == model.inspect()
        np.testing.assert_array_equal(copy.predict(table), model.predict(table), strict=True)
        assert copy.evaluate(table) == model.evaluate(table) == copy.metrics


def test_a_model_of_format_1_opens_whole():
    model = sf.load(SAVED / "trees-v1.stampflow")
    assert model.fingerprint == "d8618e93ae9fa6a40801e92f5ab04a0c3a190e77726d82d908534850e1374a73"
    assert (model.classes, model.settings.subsample) == (["low", "mid", "top"], 0.7)
    row = {
        "a": [None],
        "b": [0.5],
        "c": [0.0],
        "count": [3],
        "flag": [True],
        "city": ['town "4",\nold'],
    }
    assert model.predict_proba(row).tolist() == [
        [0.24016720438579658, 0.3195568481643143, 0.44027594744988907]
    ]


def test_a_model_of_format_1_keeps_its_spellings_quantiles_and_groups(tmp_path):
    model = sf.load(SAVED / "trees-spelled-v1.stampflow")
    assert model.fingerprint == "11b2a7fb5b505e6d5c8e41e39fcb18eff8a870e77b6b0aefbdce44441d66cca7"
    # By itself, this file would not show its decimal mark, its date order or its missing value.
    (tmp_path / "t.csv").write_text("price;day;shop\n2.500;01/11/2024;s2\n?;11/01/2024;s3\n")
    days = [date(2024, 11, 1), date(2024, 1, 11)]
    for rows in (tmp_path / "t.csv", {"price": [2500.0, None], "day": days, "shop": ["s2", "s3"]}):
        assert model.predict(rows).tolist() == [
            [4.7545, 7.7928749999999996],
            [1.5319375000000002, 5.136874999999999],
        ]


@pytest.mark.parametrize(("version", "month"), [(1, "text"), (2, "time")])
def test_a_model_keeps_its_reading_and_finds_other_spellings(tmp_path, version, month):
    model = sf.load(SAVED / f"trees-padded-v{version}.stampflow")
    assert model.classes == [" no", " yes"]
    assert [feature["kind"] for feature in model.inspect()["features"]] == ["text", month, "text"]
    (tmp_path / "t.csv").write_text("work,month,id\nState,1961-05,1\nState,1960-01,30\n")
    as_trained = {"work": " State", "month": ["1961-05", "1960-01"], "id": ["1.0", "30.0"]}
    for rows in as_trained, tmp_path / "t.csv":
        assert model.predict_raw(rows).tolist() == [0.7407815202943837, 0.687351956577918]


@pytest.mark.parametrize(
    ("name", "fingerprint", "predictions"),
    [
        ("auto", "63c4626053b15e55", [3.171196209513139, 0.19772098484602807]),
        ("mlp", "c401933839edac36", [2.1919593250564757, 0.6468707962676563]),
    ],
)
def test_models_of_format_2_open_as_they_were_saved(name, fingerprint, predictions):
    model = sf.load(SAVED / f"{name}-v2.stampflow")
    rows = [
        {"x": 1.0, "z": -0.5, "shop": "a", "day": "2024-03-02"},
        {"x": None, "z": 2.0, "shop": "c", "day": "2024-03-05"},
    ]
    assert model.fingerprint.startswith(fingerprint)
    assert model.predict(rows).tolist() == pytest.approx(predictions, rel=1e-6)


def test_evaluation_equals_scikit_learn_with_and_without_the_weight_column():
    table, held_out = (for_label(make_table(1500, seed), "high", weighted=True) for seed in (0, 1))
    model = fit(table, "high", weight="w", valid=held_out)
    y, p = held_out["high"].to_numpy(), model.predict_proba(held_out)[:, 1]
    assert len(set(p)) < len(p)  # There are ties.
    for data, weights in ((held_out, held_out["w"]), (held_out.drop_columns("w"), None)):
        wanted = {
            "auc": metrics.roc_auc_score(y, p, sample_weight=weights),
            "log_loss": metrics.log_loss(y, p, sample_weight=weights),
            "accuracy": metrics.accuracy_score(y, model.predict(data), sample_weight=weights),
        }
        assert model.evaluate(data) == pytest.approx(wanted, rel=1e-12)
    assert model.metrics == model.evaluate(held_out)


def test_labels_as_arrays():
    x = np.random.default_rng(0).normal(size=(400, 2))
    y = np.where(x[:, 0] > 0, "up", "down")
    model = fit(x[:300], y[:300], valid=(x[300:], y[300:], np.ones(100)), workers=2)
    assert model.metrics == model.evaluate(x[300:], y[300:])
    with pytest.raises(sf.SettingError, match="pass label="):
        model.evaluate(x)
    with pytest.raises(sf.DataError, match="has 399 values, but the table has 400 rows"):
        fit(x, y[1:])
    with pytest.raises(sf.DataError, match="row 2: the class 'flat' was not seen in training"):
        model.evaluate(x[:2], ["up", "flat"])


@pytest.mark.parametrize(
    ("column", "value"),
    [
        *[("left", value) for value in (-1, 2, 10**6)],
        *[("feature", value) for value in (-1, 99)],
        *[("output", value) for value in (-1, 3)],
        *[("tree", value) for value in (-1, 1)],
        *[("value", value) for value in ([], [1.0, 2.0], [np.nan], [None])],
        ("threshold", np.nan),
        ("categories", b"\xff" * 40),
        ("gain", 123.0),
    ],
)
def test_a_corrupt_tree_with_good_checksums_never_reaches_the_kernel(tmp_path, column, value):
    archive = read_archive(SAVED / "trees-v1.stampflow", "model")
    nodes = archive.tables["nodes"].to_pydict()
    nodes[column][0] = value
    tables = {**archive.tables, "nodes": pa.table(nodes, archive.tables["nodes"].schema)}
    write_archive(tmp_path / "m", dataclasses.replace(archive, tables=tables))
    reason = "fingerprint" if column == "gain" else "are not valid"
    with pytest.raises(sf.ArchiveError, match=f"not a sound model.*{reason}"):
        sf.load(tmp_path / "m")


@pytest.mark.parametrize(
    "wrong",
    [
        {"objective": "binery"},
        {"rounds": 1.5},
        {"rounds": True},
        {"learning_rate": 0},
        {"max_depth": 0},
        {"max_bins": 4096},
        {"max_bins": 256, "random_cuts": 1},
        {"l2": np.nan},
        {"l1": -1},
        {"subsample": 1.1},
        {"colsample": "half"},
        {"early_stopping": 0},
    ],
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(sf.SettingError, match=next(iter(wrong))):
        sf.BoostedTrees(**wrong)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"early_stopping": 3}, "needs a validation table"),
        ({"model": sf.BoostedTrees(early_stopping=2), "early_stopping": 3}, "3 here and 2"),
        ({"model": "trees"}, "model must be settings"),
        ({"cluster": 2}, "cluster must be"),
        ({"threads": 0}, "threads must be"),
        ({"weight": "y"}, "both label and weight"),
        ({"weight": 2.0}, "weight must be a column's name or an array"),
        ({"log": "/no/such/folder/log"}, "cannot write the log"),
    ],
)
def test_a_wrong_keyword_is_named(keywords, message):
    with pytest.raises(sf.SettingError, match=message):
        sf.train({"x": [1, 2], "y": [0, 1]}, "y", **keywords)


def test_the_public_names():
    assert all(getattr(sf, name) is not None for name in sf.__all__)
    errors = [getattr(sf, name) for name in sf.__all__ if name.endswith("Error")]
    assert all(issubclass(error, sf.StampflowError) for error in errors)


@pytest.mark.slow
def test_one_process_never_loads_ray_and_help_loads_no_kernels():
    run_python(
        "-c",
        "import sys, stampflow.cli, stampflow as sf\n"
        "assert not {'numba', 'pyarrow'} & set(sys.modules)\n"
        "sf.train({'x': [1, 2], 'y': [0, 1]}, 'y').predict({'x': [1]})\n"
        "assert 'ray' not in sys.modules",
    )


@pytest.mark.parametrize("settings", [sf.BoostedTrees(rounds=5), sf.MLP(hidden=(4,), epochs=1)])
def test_a_few_rows_of_an_array_get_the_scores_that_they_have_in_a_table(settings):
    x = np.random.default_rng(0).normal(size=(6000, 3)).astype(np.float32)
    labels = np.where(x[:, 0] > x[:, 1], "up", "down")
    x[::4, 1] = np.nan
    model = fit(x, labels, settings)
    assert model._predictor.few_rows.read(x) is None
    for rows in (slice(1), slice(3, 40, 2)):
        assert model._predictor.few_rows.read(x[rows]) is not None
        np.testing.assert_array_equal(model.predict_proba(x[rows]), model.predict_proba(x)[rows])
        np.testing.assert_array_equal(model.predict(x[rows]), model.predict(x)[rows])
