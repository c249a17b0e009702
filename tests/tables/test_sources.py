"""Every way to hand over one table gives one model."""

import threading

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import stampflow as sf
from stampflow.tables.formats import parquet
from stampflow.tables.shards.batch import Batch
from support import fit, for_label, make_table, write

TABLE = for_label(make_table(1500), "high")


@pytest.fixture(scope="module")
def model():
    return fit(TABLE, "high")


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table.to_pandas().set_axis(np.arange(len(table))[::-1] * 3),
        lambda table: table.to_pandas(strings_to_categorical=True),
        lambda table: table.to_pandas().convert_dtypes(),
        pl.from_arrow,
        lambda table: pl.from_arrow(table).with_columns(pl.col("city").cast(pl.Categorical)),
        duckdb.from_arrow,
        lambda table: table.to_reader(max_chunksize=100),
        lambda table: table.to_batches()[0],
        lambda table: table.to_pydict(),
    ],
)
def test_tables_in_memory(model, convert):
    assert fit(convert(TABLE), "high", workers=2).fingerprint == model.fingerprint
    np.testing.assert_array_equal(model.predict_proba(convert(TABLE)), model.predict_proba(TABLE))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_paths_folders_globs_uris_and_lists(model, tmp_path, suffix):
    paths = [write(TABLE[i * 125 :][:125], tmp_path / f"part-{i}.{suffix}") for i in range(12)]
    (tmp_path / "_SUCCESS").write_text("not data")
    (tmp_path / ".hidden").write_text("not data")
    write(TABLE, tmp_path / "_temporary" / f"part-0.{suffix}")
    globs = f"{tmp_path}/part-*", f"{tmp_path}/**", f"{tmp_path.as_uri()}/*.{suffix}"
    for data in (tmp_path, *globs, tmp_path.as_uri(), sorted(map(str, paths))):
        assert fit(data, "high", workers=2).fingerprint == model.fingerprint


def test_a_list_keeps_its_order_where_rows_pair_with_an_array(model, tmp_path):
    features = TABLE.drop_columns("high")
    paths = [
        write(features[:700], tmp_path / "z.csv"),
        write(features[700:], tmp_path / "a.parquet"),
    ]
    assert fit(paths, TABLE["high"], workers=3).fingerprint == model.fingerprint
    np.testing.assert_array_equal(model.predict_proba(paths), model.predict_proba(TABLE))


def test_parquet_row_groups_and_a_pandas_index(model, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_CHUNK_ROWS", 200)
    frame = TABLE.to_pandas().set_axis(np.random.default_rng(0).permutation(len(TABLE)))
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=77)
    assert fit(tmp_path / "t.parquet", "high", workers=3).fingerprint == model.fingerprint


def test_arrays_of_any_order_and_type():
    x = np.random.default_rng(0).integers(0, 50, (9000, 4))
    y = (x[:, 0] > x[:, 1]) + 0.5 * (x[:, 2] % 3)
    named = fit(pd.DataFrame(x).assign(y=y), "y")
    wide = np.repeat(x, 2, axis=1)[:, ::2]
    for array in (x, x.astype("f4"), np.asfortranarray(x, ">f8"), wide, x.astype(object)):
        assert fit(array, y, workers=2).fingerprint == named.fingerprint
        np.testing.assert_array_equal(named.predict(array), named.predict(pd.DataFrame(x)))


def test_an_arrays_columns_can_be_labels_categories_or_ignored():
    x = np.random.default_rng(0).integers(0, 5, (300, 4)).astype(float)
    model = fit(x, "f3", ignore=[0], categorical=["f2"])
    kinds = {feature["name"]: feature["kind"] for feature in model.inspect()["features"]}
    assert kinds == {"f1": "number", "f2": "code"}
    np.testing.assert_array_equal(model.predict(x), model.predict(x[:, 1:3]))
    with pytest.raises(sf.DataError, match="array of 3 columns.*2 features"):
        model.predict(x[:, :3])


def test_each_worker_reads_only_its_own_rows(tmp_path, monkeypatch):
    rows, numbers = {}, Batch.numbers

    def watch(batch, name, kind):
        rows.setdefault(threading.current_thread().name, set()).add(len(set(batch.rows)))
        return numbers(batch, name, kind)

    monkeypatch.setattr(Batch, "numbers", watch)
    fit(write(TABLE, tmp_path / "t.parquet"), "high", workers=3)
    assert "MainThread" not in rows
    assert set.union(*rows.values()) == {500}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: folder / "nowhere.csv", "there is no file or folder .*nowhere.csv"),
        (lambda folder: f"{folder}/*.tsv", "found no data files"),
        (lambda folder: [folder, folder / "t.csv"], "t.csv is listed 2 times"),
        (lambda folder: [], "list of data files is empty"),
        (lambda folder: [1.0, 2.0], "not a float"),
        (lambda folder: np.zeros(3), "two axes"),
        (lambda folder: pd.DataFrame({"a": [[1], "x"], "high": [0, 1]}), "column 'a' of the table"),
        (lambda folder: pa.table({"high": [0, 1]}), "no column is left"),
        (lambda folder: TABLE.rename_columns({"high": "High"}), "did you mean 'High'"),
    ],
)
def test_data_that_cannot_be_used(tmp_path, make, message):
    write(TABLE[:5], tmp_path / "t.csv")
    with pytest.raises(sf.DataError, match=message):
        fit(make(tmp_path), "high")


@pytest.mark.parametrize("short", ["1.csv", "2.csv"])
def test_a_column_that_one_file_lacks_names_both(tmp_path, short):
    for name in ("1.csv", "2.csv"):
        write(TABLE.drop_columns("b") if name == short else TABLE, tmp_path / name)
    with pytest.raises(sf.DataError, match=f"{short} has no column 'b', unlike .*csv"):
        fit(tmp_path, "high")


def test_the_traps_of_pandas(model):
    frame = TABLE.to_pandas()
    labels, features = frame["high"], frame.drop(columns="high")
    assert fit(features, frame[["high"]]).fingerprint == model.fingerprint
    with pytest.raises(sf.DataError, match="index of label is in another order"):
        fit(features[::-1], labels)
    mixed = frame.assign(mixed=[1, "a"] * 750)
    assert fit(mixed, "high", ignore="mixed").fingerprint == model.fingerprint
    np.testing.assert_array_equal(model.predict(mixed), model.predict(frame))
    with pytest.raises(sf.SettingError, match="names or positions"):
        fit(features, labels, ignore=[False, True])
    with pytest.raises(sf.SettingError, match="position of column '2' and the name of another"):
        fit(features.set_axis(range(1, 7), axis=1), labels, ignore=[1])


def test_a_file_with_one_row_and_no_header_is_not_an_empty_table(model, tmp_path):
    (tmp_path / "t.csv").write_text("1,2,3,4,true,town\n")
    with pytest.raises(sf.DataError, match="seems to have no header"):
        model.predict(tmp_path / "t.csv")
