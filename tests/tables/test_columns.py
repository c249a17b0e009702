"""How columns are read: kinds, categories, labels and weights."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest

import stampflow as sf
from support import fit, for_label, make_table, write

#: One round that reproduces each group's mean label.
MEMORIZE = sf.BoostedTrees(objective="squared_error", rounds=1, learning_rate=1, l2=0)


def dictionary(values, order):
    return pa.DictionaryArray.from_arrays([order.index(value) for value in values], order)


def test_dictionaries_in_any_order_are_matched_by_value(tmp_path):
    write(pa.table({"k": dictionary("aab", ["a", "b"]), "y": [1, 1, 2]}), tmp_path / "1.parquet")
    write(pa.table({"k": dictionary("bcc", ["b", "c"]), "y": [2, 7, 7]}), tmp_path / "2.parquet")
    model = fit(tmp_path, "y", MEMORIZE, workers=2)
    assert model.inspect()["features"][0]["categories"] == 3
    later = pa.table({"k": dictionary("abc", ["c", "unused", "b", "a"])})
    np.testing.assert_allclose(model.predict(later), [1, 2, 7])


def test_unseen_categories_are_missing_values_with_one_counted_warning():
    model = fit(pa.table({"k": ["a", "b", None] * 3, "y": [1, 2, 9] * 3}), "y", MEMORIZE)
    later = pa.table({"k": ["a", "new", None, "newer", ""] * 30_000})
    with pytest.warns(sf.StampflowWarning, match="treated as missing: 60,000 in 'k'") as caught:
        np.testing.assert_allclose(model.predict(later)[:5], [1, 9, 9, 9, 9])
    assert len(caught) == 1
    assert caught[0].filename == __file__


def test_columns_are_matched_by_name_at_prediction(tmp_path):
    table = for_label(make_table(500), "value")
    model = fit(table, "value")
    changed = table.select(table.column_names[::-1]).append_column("more", [[[1]] * 500])
    np.testing.assert_array_equal(model.predict(changed), model.predict(table))
    with pytest.raises(sf.DataError, match="t.csv has no column 'b', 'city'"):
        model.predict(write(table.drop_columns(["b", "city"]), tmp_path / "t.csv"))


def test_prediction_reads_a_column_as_training_did(tmp_path):
    table = pa.table({"k": ["007", "7", "NA", "x"], "n": [1, 1, 1, 1], "y": [1, 2, 3, 4]})
    model = fit(table, "y", MEMORIZE)
    (tmp_path / "t.csv").write_text("k,n\n7,1\n007,NA\nNA,\n")
    np.testing.assert_allclose(model.predict(tmp_path / "t.csv"), [2, 1, 3])
    (tmp_path / "t.csv").write_text("k,n\n7,1\n7,one\n")
    with pytest.raises(sf.DataError, match="t.csv, column 'n', row 2: 'one' is not a number"):
        model.predict(tmp_path / "t.csv")
    assert model.predict(table[:0]).shape == (0,)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("column", "value", "reason"),
    [
        ("y", None, "the label is missing; drop_missing_labels=True"),
        ("y", np.nan, "the label is missing"),
        ("y", -np.inf, "the label is -inf"),
        ("w", None, "the weight is missing"),
        ("w", np.nan, "the weight is missing"),
        ("w", np.inf, "the weight is inf"),
        ("w", -1.0, "the weight is -1.0"),
    ],
)
def test_a_bad_label_or_weight_is_refused_with_its_place(tmp_path, suffix, column, value, reason):
    columns = {"x": [1.0] * 9, "y": [1.0] * 9, "w": [1.0] * 9}
    write(pa.table(columns), tmp_path / f"1.{suffix}")
    columns[column][4] = columns[column][8] = value
    write(pa.table(columns), tmp_path / f"2.{suffix}")
    with pytest.raises(sf.DataError, match=f"2.{suffix}, column '{column}', row 5: {reason}"):
        fit(tmp_path, "y", weight="w", workers=4)


def test_dropped_rows_are_counted_and_leave_the_model_of_the_rest(tmp_path):
    table = for_label(make_table(900), "grade")
    gone = np.arange(900) % 9 == 0
    labels = pa.array(table["grade"].to_pylist(), mask=gone)
    path = write(table.set_column(6, "grade", labels), tmp_path / "t.csv")
    with pytest.warns(sf.StampflowWarning, match="dropped 100 rows of the training table"):
        model = fit(path, "grade", drop_missing_labels=True, workers=2)
    assert model.fingerprint == fit(table.filter(~gone), "grade").fingerprint
    assert (model.inspect()["rows"], model.inspect()["rows_without_label"]) == (800, 100)


def test_rows_of_weight_0_do_not_touch_the_model():
    table = for_label(make_table(900), "value", weighted=True)
    extreme = {"a": 1e300, "city": "nowhere", "value": 1e90, "w": 0.0, "count": 10**15}
    junk = pa.Table.from_pylist([extreme] * 50, table.schema)
    mixed = pa.concat_tables([junk, table[:400], junk, table[400:]])
    wanted = fit(table, "value", weight="w").fingerprint
    assert fit(mixed, "value", weight="w", workers=3).fingerprint == wanted
    with pytest.raises(sf.DataError, match="no row with a label and a weight above 0"):
        fit(junk, "value", weight="w")


@pytest.mark.parametrize(
    ("labels", "objective", "classes"),
    [
        (["no", "yes"], "binary", ["no", "yes"]),
        ([True, False], "binary", [False, True]),
        ([5, -1], "binary", [-1, 5]),
        ([1.0, 0.0], "binary", [0.0, 1.0]),
        (["c", "a", "b"], "multiclass", ["a", "b", "c"]),
        (dictionary([30, 10, 20], [10, 20, 30]), "multiclass", [10, 20, 30]),
        ([3, 1, 2], "squared_error", None),
    ],
)
def test_the_objective_and_the_classes_follow_the_label(labels, objective, classes, capsys):
    rows = np.arange(60) % len(labels)
    table = pa.table({"x": rows, "y": pa.array(labels).take(rows)})
    model = sf.train(table, "y")
    assert f"Objective {objective} (chosen from the label)" in capsys.readouterr().err
    assert repr(model.classes) == repr(classes)
    if classes:
        assert repr(model.predict(table).tolist()) == repr(table["y"].to_pylist())


@pytest.mark.parametrize(
    ("labels", "objective", "message"),
    [
        (["a"] * 3, "auto", "has the one value 'a'"),
        ([1, 2, 3], "binary", r"3 values \(1, 2, 3\), and the binary objective needs 2"),
        (["a", "b", "c"], "squared_error", "holds text"),
        (np.arange(3000) / 7, "multiclass", "more than 1,000 values"),
    ],
)
def test_a_label_that_does_not_suit_the_objective(labels, objective, message):
    with pytest.raises(sf.DataError, match=message):
        fit(np.zeros((len(labels), 1)), labels, sf.BoostedTrees(objective=objective))


def test_integers_that_float32_merges_stay_apart_and_ids_that_float64_merges_are_refused(tmp_path):
    near = pa.table({"x": [2**24, 2**24 + 1], "y": [0, 10]})
    np.testing.assert_allclose(fit(near, "y", MEMORIZE).predict(near), [0, 10])
    ids = pa.table({"x": [2**60, 2**60 + 1], "y": [0, 10]})
    for data in (ids, write(ids, tmp_path / "t.csv")):
        with pytest.raises(sf.DataError, match=f"row 2: float64 cannot tell {2**60 + 1}"):
            fit(data, "y")
        np.testing.assert_allclose(fit(data, "y", MEMORIZE, categorical="x").predict(ids), [0, 10])


def test_types_widen_across_files_or_both_files_are_named(tmp_path):
    write(pa.table({"x": [1, 2], "k": [None, None], "y": [1, 2]}), tmp_path / "1.parquet")
    (tmp_path / "2.csv").write_text("y,x,k\n3,2.5,a\n4,1e+05,a\n")
    model = fit(tmp_path, "y", MEMORIZE)
    np.testing.assert_allclose(model.predict(tmp_path), [1, 2, 3, 4])
    write(pa.table({"x": ["a"], "k": ["a"], "y": [1]}), tmp_path / "3.parquet")
    with pytest.raises(sf.DataError, match="'x' is int64 in .*1.parquet but string in .*3.parquet"):
        fit(tmp_path, "y")


def test_codes_keep_their_spelling_in_csv_and_still_match_typed_numbers(tmp_path):
    (tmp_path / "t.csv").write_text("k,y\n3.0,1\n250.1,5\n250.10,7\nNA,9\n")
    model = fit(tmp_path / "t.csv", "y", MEMORIZE, categorical=["k"])
    np.testing.assert_allclose(model.predict(tmp_path / "t.csv"), [1, 5, 7, 9])
    np.testing.assert_allclose(model.predict(np.array([[3.0], [250.1], [np.nan]])), [1, 5, 9])
    typed = fit({"k": [3, 12], "y": [1, 5]}, "y", MEMORIZE, categorical=["k"])
    (tmp_path / "t.csv").write_text("k\n3.0\n012\n")
    np.testing.assert_allclose(typed.predict(tmp_path / "t.csv"), [1, 5])


def test_numbers_among_mostly_one_word_are_refused(tmp_path):
    (tmp_path / "t.csv").write_text("k,y\n" + "".join(f"?,0\n?,1\n{n},1\n" for n in range(20)))
    with pytest.raises(sf.DataError, match=r"numbers such as '0', .*missing=\['\?'\]"):
        fit(tmp_path / "t.csv", "y")


def test_a_constant_model_is_pointed_out():
    x = np.arange(100.0)[:, None]
    with pytest.warns(sf.StampflowWarning, match="no tree has a split"):
        fit(x, x[:, 0], sf.BoostedTrees(min_child_weight=100))


def test_times_decimals_and_booleans_agree_between_csv_and_parquet(tmp_path):
    start, rng = datetime.datetime(2020, 1, 1), np.random.default_rng(0)
    times = [
        start + datetime.timedelta(seconds=s / 4) for s in rng.integers(0, 10**8, 200).tolist()
    ]
    table = pa.table(
        {
            "at": pa.array([None, *times[1:]], pa.timestamp("ns")),
            "zoned": pa.array(times[::-1], pa.timestamp("ms", "Asia/Tokyo")),
            "day": [time.date() for time in sorted(times)],
            "price": [decimal.Decimal(n) / 100 for n in rng.integers(0, 999, 200).tolist()],
            "flag": rng.random(200) < 0.5,
            "y": rng.normal(size=200),
        }
    )
    model = fit(write(table, tmp_path / "t.csv"), "y")
    assert model.fingerprint == fit(table, "y").fingerprint
    kinds = [feature["kind"] for feature in model.inspect()["features"]]
    assert kinds == ["time", "time", "time", "number", "boolean"]
    with pytest.raises(sf.DataError, match="column 'day': it holds int64, not a time"):
        model.predict(table.set_column(2, "day", [list(range(200))]))


def test_a_nested_column_is_named_and_can_be_ignored():
    table = pa.table({"tags": [[1], [2]], "x": [1, 2], "y": [0, 1]})
    with pytest.raises(sf.DataError, match=r"'tags' is list<item: int64>.*ignore=\['tags'\]"):
        fit(table, "y")
    assert fit(table, "y", ignore="tags").features == ["x"]
    with pytest.raises(sf.SettingError, match="ignore lists 'tag'.*did you mean 'tags'"):
        fit(table, "y", ignore=["tag"])
