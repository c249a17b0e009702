"""What is settled about a column, how a model keeps it, and what is never guessed."""

import datetime
import json
import pickle
import warnings

import numpy as np
import pyarrow as pa
import pytest

import stampflow as sf
from stampflow.tables.schema import dates
from support import fit, write

#: One round that reproduces each group's mean label.
MEMORIZE = sf.BoostedTrees(objective="squared_error", rounds=1, learning_rate=1, l2=0)


@pytest.fixture
def save(tmp_path):
    def save(*lines, name="t.csv"):
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return tmp_path / name

    return save


def learn(data, **keywords):
    """Return the model as it comes back from its archive."""
    return pickle.loads(pickle.dumps(fit(data, "y", MEMORIZE, **keywords)))


def assert_predicts(model, data, wanted):
    np.testing.assert_allclose(model.predict(data), wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1,234", "7"], "row 1: '1,234' can have a decimal mark or.*--decimal ','.*--thousands"),
        (["7", "1.234"], "row 2: '1.234' can have a decimal mark or"),
        (
            ["1.5", "2,5"],
            "row 1: '1.5' has a decimal point, but '2,5' in row 2 has a decimal comma",
        ),
        (["01/02/2024", "03/04/2024"], "whether the day or the month comes first.*--date-order"),
        (
            ["13/02/2024", "02/13/2024"],
            "has the day first, but '02/13/2024' in row 2 has the month",
        ),
        (["13/02/2024", "30/02/2024"], "row 2: '30/02/2024' is not a time"),
        (
            ["13:05", "2024-01-31"],
            "row 1: '13:05' has only a time of day, but '2024-01-31' in row 2",
        ),
        (["1,5", "9.007.199.254.740.993"], "row 2: float64 cannot tell"),
    ],
)
def test_what_reads_two_ways_is_refused(save, values, message):
    with pytest.raises(sf.DataError, match=message):
        fit(save("x;y", *(f"{value};{i}" for i, value in enumerate(values))), "y", workers=2)


def test_one_value_anywhere_settles_a_column_however_the_rows_are_cut(save):
    save("x;day;y", "1.234;01/02/2024;1", name="1.csv")
    folder = save("x;day;y", "2,5;13/01/2024;2", name="2.csv").parent
    days = [datetime.date(2024, 2, 1), datetime.date(2024, 1, 13)]
    for column, values in (("x", [1234, 2.5]), ("day", days)):
        other = {"x", "day"} - {column}
        wanted = learn({column: values, "y": [1, 2]}).fingerprint
        assert learn(folder, ignore=other, workers=2).fingerprint == wanted


def test_prediction_reads_numbers_and_dates_as_training_did(save):
    model = learn(save("x;y", "1,5;1", "2.000,5;2"))
    assert_predicts(model, save("x", "1.999", "1,999"), [2, 1])
    assert_predicts(model, sf.Files(save("x", "1.999"), decimal="."), [1])
    assert_predicts(model, save("x", "1.999", "1.5"), [1, 1])  # No file with commas has 1.5.

    model = learn(save("x,y", "31/01/2024,1", "30/06/2024,2"))
    assert_predicts(model, save("x", "01/12/2024", "12/01/2024", "2024-12-01"), [2, 1, 2])
    with pytest.raises(sf.DataError, match="row 2: '01/31/2024' is not a time in the order dmy"):
        model.predict(save("x", "01/12/2024", "01/31/2024"))
    assert_predicts(model, sf.Files(save("x", "01/12/2024"), date_order="mdy"), [1])


def test_what_training_did_not_settle_is_not_guessed_later(save):
    model = learn(save("x,day,y", "1.5,2024-01-31,1", "2000.5,2024-06-30,2"))
    with pytest.raises(sf.DataError, match="'1,999' can have a decimal mark or"):
        model.predict(save("x;day", "1,999;2024-01-31"))
    with pytest.raises(sf.DataError, match="whether the day or the month comes first"):
        model.predict(save("x,day", "1,01/12/2024"))
    with pytest.raises(sf.DataError, match="row 61: '1,5' is not a number.*--decimal"):
        model.predict(save("x;day", *["1;2024-01-31"] * 60, "1,5;2024-01-31"))


def test_a_category_called_na(save):
    path = save("k,n,y", "US,1,1", "NA,NA,2", ",1,3")
    assert_predicts(learn(sf.Files(path, missing=["NA"]), ignore="n"), path, [1, 2.5, 2.5])
    assert_predicts(learn(sf.Files(path, missing=[]), ignore="n"), path, [1, 2, 3])
    assert learn(sf.Files(path, missing=[])).inspect()["features"][1]["kind"] == "number"
    typed = fit({"n": [1, 2], "y": ["NA", "EU"]}, "y", sf.BoostedTrees(min_child_weight=0))
    assert typed.evaluate(save("n,y", "1,NA", "2,EU"))["accuracy"] == 1


def test_a_number_that_means_missing_does_so_in_any_later_table(save):
    model = learn(sf.Files(save("x,y", "1,1", "2,2", "-999,9", "-999.0,9"), missing=[-999]))
    for data in (save("x", "-999", "-5"), {"x": [-999, -5]}, np.array([[-999.0], [-5]])):
        assert_predicts(model, data, [9, 1])


def test_a_column_with_no_values_in_training_may_have_any_later(save):
    model = learn(save("x,note,y", "1,,1", "2,NA,2"))
    for data in (save("x,note", "1,a word", "2,3"), {"x": [1, 2], "note": [[1], [2]]}):
        assert_predicts(model, data, [1, 2])


def test_classes_in_two_widths_of_float_are_one(tmp_path):
    narrow = pa.table({"x": [0, 1] * 9, "y": pa.array([0.1, 0.7] * 9, pa.float32())})
    wide = pa.table({"x": [0, 1] * 9, "y": [0.1, 0.7] * 9})
    write(narrow, tmp_path / "1.parquet")
    write(wide, tmp_path / "2.parquet")
    model = fit(tmp_path, "y", workers=2)
    assert model.classes == [0.1, 0.7]
    assert model.fingerprint == fit(pa.concat_tables([wide, wide]), "y").fingerprint
    assert fit(narrow, "y").evaluate(wide) == fit(wide, "y").evaluate(narrow)


def test_a_late_exponent_widens_a_column_of_integers(save, monkeypatch):
    monkeypatch.setattr("stampflow.tables.formats.csv.CHUNK_BYTES", 100)
    model = learn(save("x,y", *["16777216,1", "16777217,2"] * 50, "1e+05,3"), workers=2)
    assert_predicts(model, {"x": [2**24, 2**24 + 1, 100_000]}, [1, 2, 3])


def test_dates_agree_with_the_standard_library():
    start, rng = datetime.datetime(1969, 1, 1), np.random.default_rng(0)
    times = [start + datetime.timedelta(seconds=s) for s in rng.integers(0, 3e9, 500).tolist()]
    for order, form in [
        ("dmy", "%d-%b-%y %I:%M:%S%p"),
        ("mdy", "%m/%d/%y %H:%M:%S.000"),
        ("ymd", "%y.%m.%dT%H:%M:%SZ"),
        ("mdy", "%A %d %B %Y, %H:%M:%S"),
    ]:
        found = dates.parse(pa.array(time.strftime(form) for time in times), order)
        assert found.cast(pa.timestamp("us")).to_pylist() == times


def test_times_of_day_agree_between_csv_and_typed_tables(tmp_path):
    table = pa.table({"x": [datetime.time(h, 30) for h in (1, 13, 23)], "y": [1, 2, 3]})
    assert learn(write(table, tmp_path / "t.csv")).fingerprint == learn(table).fingerprint


@pytest.mark.parametrize("suffix", ["csv", "parquet", None])
def test_the_account_of_the_columns(tmp_path, capsys, suffix):
    rng = np.random.default_rng(0)
    table = pa.table(
        {
            "row": rng.permutation(80),
            "user_id": rng.integers(0, 10**9, 80),
            "name": [f"n{i}" for i in range(80)],
            "one": [7] * 80,
            "word": ["a"] * 80,
            "marked": [1, None] * 40,
            "x": rng.integers(0, 10**9, 80),
            "skip": [0] * 80,
            "y": rng.normal(size=80),
        }
    )
    data = write(table, tmp_path / f"t.{suffix}") if suffix else table
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sf.train(data, "y", MEMORIZE, ignore="skip", log=tmp_path / "log")
    constant, ids = (str(own.message) for own in caught)
    assert "a constant column teaches a model nothing: one, word;" in constant
    assert "by heart: row, user_id, name;" in ids
    assert "categories  name, word\n  ignored     skip" in capsys.readouterr().err
    events = map(json.loads, (tmp_path / "log").read_text().splitlines())
    columns = next(event for event in events if event["event"] == "columns")["columns"]
    assert columns[0] == {"name": "y", "role": "label", "kind": "number", "notes": []}
    assert columns[-1] == {"name": "skip", "role": "ignored", "kind": None, "notes": []}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "parket"}, "did you mean 'parquet'"),
        ({"encoding": "hex"}, "no encoding 'hex'"),
        ({"delimiter": "::"}, "one ASCII character"),
        ({"decimal": ",", "thousands": ","}, "cannot both be"),
        ({"skip_rows": -1}, "skip_rows must be"),
        ({"missing": [None]}, "a list of words"),
        ({"path": {"x": [1]}}, "Files takes a path"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sf.SettingError, match=message):
        sf.Files(**{"path": "t.csv"} | options)
