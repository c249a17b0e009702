"""Tables as people have them: with totals, odd types, odd shapes, or the label left in."""

import datetime
import gzip
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stampflow as sf
from stampflow.sklearn import BoostedTreesClassifier, BoostedTreesRegressor
from stampflow.tables import limits
from stampflow.tables.formats import csv, csv_head, text
from support import fit, write

TREES = sf.BoostedTrees(rounds=3, max_depth=3, min_child_weight=0.1)
RNG = np.random.default_rng(0)
SALES = pd.DataFrame(
    {
        "region": RNG.choice(["north", "south", "east"], 40),
        "rep": RNG.choice(["p", "q"], 40),
        "amount": RNG.uniform(100, 4000, 40).round(2),
        "y": RNG.integers(2, 30, 40),
    }
)
BODY, SUMS = SALES.to_csv(index=False), f"{SALES.amount.sum():.2f},{SALES.y.sum()}"


@pytest.fixture(scope="module")
def clean():
    return fit(SALES, "y", TREES)


@pytest.fixture
def save(tmp_path):
    def save(content, name="t.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def same(clean, data, label="y", **keywords):
    return fit(data, label, TREES, **keywords).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("footer", "n_lines"),
    [
        (f"Total,,{SUMS}\n", 1),
        (f"\n,,,\nGrand Total,all,{SUMS}\n,,,\n\n", 1),
        (f",,{SUMS}", 1),
        ('Summe,,"87,644.88",572\nAverage,,2191.1,14\n', 2),
    ],
)
@pytest.mark.parametrize("workers", [None, 3])
def test_totals_are_refused_and_can_be_skipped(clean, save, monkeypatch, footer, n_lines, workers):
    monkeypatch.setattr(csv, "CHUNK_BYTES", 100)
    for path in save(BODY + footer), save(gzip.compress((BODY + footer).encode()), "t.csv.gz"):
        with pytest.raises(sf.DataError, match=f"row 41: .* totals; .*skip_footer={n_lines}"):
            fit(path, "y", TREES, workers=workers)
        assert same(clean, sf.Files(path, skip_footer=n_lines), workers=workers)


def test_totals_elsewhere(clean, save):
    header, _, rows = BODY.partition("\n")
    with pytest.raises(sf.DataError, match="row 1: 'Total,,"):
        fit(save(f"{header}\nTotal,,{SUMS}\n{rows}"), "y", TREES)
    with pytest.raises(sf.DataError, match="row 41"):
        clean.evaluate(save(f"{BODY}Total,,{SUMS}"))
    frame = SALES.copy()
    frame.loc["Total"] = frame.sum(numeric_only=True)
    with pytest.raises(sf.DataError, match="row 41: it holds the totals"):
        fit(frame, "y", TREES)


def test_rows_that_only_resemble_totals(clean, save):
    assert fit(save(BODY.replace("east", "Total") + "Total,p,5,3\n"), "y", TREES)
    assert fit(sf.Files(save(BODY + "Total,,5,3\n"), skip_footer=0), "y", TREES)
    assert len(clean.predict(save(f"{BODY}north,,{SUMS}"))) == 41
    assert same(clean, sf.Files(save(BODY + "Source: our books\n"), skip_footer=1))


def test_timestamps_as_spark_writes_them(tmp_path):
    times = [datetime.datetime(year, 12, 31) for year in (1900, 2021, 9999)] * 10
    table = pa.table({"t": times, "y": [0, 1, 2] * 10})
    path = write(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    assert pq.ParquetFile(path).schema.column(0).physical_type == "INT96"
    assert same(fit(table, "y", TREES), path)


@pytest.mark.parametrize("layout", ["%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%YM%m", "quarters"])
def test_months_are_times(save, layout):
    months = pd.date_range("1960-01", periods=30, freq="QS")
    periods = months.to_period("Q")
    spelled = periods.astype(str) if layout == "quarters" else months.strftime(layout)
    clean = fit({"t": months, "y": range(30)}, "y", TREES)
    assert same(clean, save(pd.DataFrame({"t": spelled, "y": range(30)}).to_csv(index=False)))
    assert same(clean, pd.DataFrame({"t": periods, "y": range(30)}))


def test_seasons_are_not_months(save):
    seasons = [f"20{n:02}-{n + 1:02}" for n in range(8, 16)] * 3
    model = fit(save(pd.DataFrame({"t": seasons, "y": range(24)}).to_csv(index=False)), "y", TREES)
    assert model.inspect()["features"][0]["kind"] == "text"


def test_many_words_among_numbers_are_categories_and_a_few_are_slips(save):
    tickets = [f"PC {n % 9}" if n % 4 == 0 else str(1000 + n % 17) for n in range(200)]
    frame = pd.DataFrame({"ticket": tickets, "y": np.arange(200) % 4})
    assert same(fit(frame, "y", TREES), save(frame.to_csv(index=False)))
    frame["ticket"] = ["oops" if n % 50 == 3 else str(n) for n in range(200)]
    with pytest.raises(sf.DataError, match="row 4: 'oops' is not a number"):
        fit(save(frame.to_csv(index=False)), "y", TREES)


def test_text_that_parquet_does_not_mark_as_such(clean, tmp_path):
    table = pa.table(SALES)
    table = table.set_column(0, "region", table["region"].cast(pa.binary()))
    assert same(clean, path := write(table, tmp_path / "t.parquet", store_schema=False))
    assert np.array_equal(clean.predict(path), clean.predict(SALES))
    with pytest.raises(sf.DataError, match="column 'image', row 2: its bytes are not UTF-8"):
        fit({"image": [b"a", b"\xff\xd8"], "y": [0, 1]}, "y", TREES)


@pytest.mark.parametrize("delimiter", [None, " "])
def test_columns_aligned_by_spaces(save, monkeypatch, delimiter):
    monkeypatch.setattr(csv, "CHUNK_BYTES", 200)
    frame = SALES.replace({"north": "far  north"})
    aligned = frame.replace({"far  north": '"far  north"'}).to_string(index=False)
    for content in aligned, aligned.replace("\n", " \t\r\n\r\n") + "\n  \n":
        path = sf.Files(save(content, "t.data"), delimiter=delimiter)
        assert same(fit(frame, "y", TREES), path, workers=3)


def test_single_spaces_keep_empty_fields(save):
    frame = SALES.assign(amount=SALES.amount.where(SALES.y > 8))
    path = sf.Files(save(frame.to_csv(sep=" ", index=False)), delimiter=" ")
    assert same(fit(frame, "y", TREES), path)


def test_words_for_gaps_do_not_make_a_header(save):
    rows = [[2, "?", 38.5, "?", 1], *([n % 3, n % 7, 37 + n % 4, n % 5, n % 2] for n in range(39))]
    path = save("\n".join(",".join(map(str, row)) for row in rows))
    matrix = np.array([[np.nan if x == "?" else x for x in row] for row in rows])
    assert same(fit(matrix, "f4", TREES), sf.Files(path, missing=["?"]), "f4")


def test_types_of_pandas(tmp_path):
    bands = pd.cut(SALES.amount, 4)
    months = pd.period_range("2020-01", periods=40, freq="M")
    odd = SALES.assign(
        band=bands,
        span=bands.astype("interval"),
        month=months,
        rare=pd.arrays.SparseArray(SALES.y % 2, fill_value=0),
    )
    texts = bands.astype(str)
    plain = SALES.assign(band=texts, span=texts, month=months.to_timestamp(), rare=SALES.y % 2)
    clean, storable = fit(plain, "y", TREES), odd.assign(band=texts, rare=SALES.y % 2)
    storable.to_parquet(tmp_path / "t.parquet")
    storable.to_feather(tmp_path / "t.arrow")
    for data in odd, pa.table(storable), tmp_path / "t.parquet", tmp_path / "t.arrow":
        assert same(clean, data, workers=2)


@pytest.mark.slow
def test_periods_in_a_process_that_has_not_met_them(tmp_path):
    frame = pd.DataFrame({"t": pd.period_range("2020-01", periods=40, freq="M"), "y": SALES.y})
    frame.to_parquet(path := tmp_path / "t.parquet")
    code = "import sys, stampflow as sf; print(sf.train(sys.argv[1], 'y', quiet=True).fingerprint)"
    printed = subprocess.check_output([sys.executable, "-c", code, path], text=True, timeout=200)
    assert printed.strip() == sf.train(frame, "y", quiet=True).fingerprint


def test_rows_as_dicts_and_lists(clean):
    wanted, rows = clean.predict(SALES), SALES.to_dict("records")
    assert clean.predict(rows[0]).tolist() == [wanted[0]]
    assert np.array_equal(clean.predict(rows), wanted)
    assert np.array_equal(clean.predict(SALES.drop(columns="y").to_numpy().tolist()), wanted)
    grid = {"region": "east", "rep": None, "amount": [200.0, 3000.0]}
    assert np.array_equal(clean.predict(grid), clean.predict(pd.DataFrame(grid)))
    with pytest.raises(sf.DataError, match="'rep' has 1 and 'amount' has 2"):
        clean.predict(grid | {"rep": ["p"]})
    with pytest.raises(sf.DataError, match="must have one length"):
        clean.predict([["east", "p", 1.0], ["east"]])


def test_numpy_scalars_and_one_offset_for_all_rows(clean):
    assert sf.BoostedTrees(learning_rate=np.float32(0.5)).learning_rate == 0.5
    assert np.array_equal(clean.predict(SALES, offset=0), clean.predict(SALES))
    model = fit(SALES, "y", TREES, offset="amount")
    for offset in 0, np.float32(2.5):
        wanted = model.predict(SALES.assign(amount=offset))
        assert np.array_equal(model.predict(SALES.drop(columns="amount"), offset=offset), wanted)


def test_numbers_as_text(tmp_path):
    gaps = SALES.y < 6
    clean = fit(SALES.assign(amount=SALES.amount.mask(gaps)), "y", TREES)
    frame = SALES.assign(amount=SALES.amount.astype(str).mask(gaps, " "))
    frame.to_parquet(tmp_path / "t.parquet")
    mixed = SALES.assign(amount=SALES.amount.astype(object).mask(gaps, " "))
    assert all(same(clean, data) for data in (frame, mixed, tmp_path / "t.parquet"))
    with pytest.raises(sf.DataError, match=r"column 'amount': it has numbers such as .* '\?'"):
        fit(frame.replace(" ", "?"), "y", TREES)


def test_an_unused_column_is_never_an_error(clean, save):
    wide = pl.Series("wide", [2**100] * 40, pl.Int128)
    polar = pl.from_pandas(SALES).with_columns(pl.col("y").cast(pl.Int128), wide)
    twice = pd.concat([SALES, SALES.y.rename("note"), SALES.y.rename("note")], axis=1)
    for data, name in (polar, "wide"), (twice, "note"), (save(twice.to_csv(index=False)), "note"):
        assert same(clean, data, ignore=name)
        assert np.array_equal(clean.predict(data), clean.predict(SALES))
    with pytest.raises(sf.DataError, match="more than one column named 'note'"):
        fit(twice, "y", TREES)


@pytest.mark.parametrize("labels", [SALES.y, SALES[["y"]], SALES.y.to_numpy(np.float32)])
def test_a_label_that_is_still_in_the_table_is_left_out(clean, labels):
    for data in SALES, pl.from_pandas(SALES), SALES.to_numpy():
        with pytest.warns(sf.StampflowWarning, match="holds the labels"):
            assert same(clean, data, labels, workers=2)


def test_a_label_that_was_made_from_a_feature_is_refused(save):
    for data, labels in (SALES, np.log(SALES.y)), (save(BODY), SALES.y):
        with pytest.raises(sf.DataError, match="come from a column called 'y'"):
            fit(data, labels, TREES)
        assert "y" not in fit(data, labels, TREES, ignore="y").features


def test_estimators_leave_the_label_out_too():
    with pytest.warns(sf.StampflowWarning, match="holds the labels"):
        estimator = BoostedTreesRegressor(rounds=3, quiet=True).fit(SALES, SALES.y)
    assert estimator.feature_importances_[3] == 0
    assert np.array_equal(estimator.predict(SALES), estimator.predict(SALES.assign(y=0)))


def test_an_estimators_padded_classes_keep_their_order():
    x, labels = np.arange(60.0)[:, None] % 2, np.array([" b", "a"] * 30)
    assert BoostedTreesClassifier(quiet=True).fit(x, labels).score(x, labels) == 1


def test_valid_may_not_hide_training_rows(tmp_path):
    frames = SALES[:20], SALES[20:30], SALES[30:]
    paths = [write(pa.table(frame), tmp_path / f"{i}.parquet") for i, frame in enumerate(frames)]
    for a, b, c in frames, paths:
        for data, valid, patience in (a, [a, c], None), ([a, b], [b, c], None), ([a, b], b, 2):
            with pytest.raises(sf.SettingError, match="which is trained on"):
                fit(data, "y", TREES, valid=valid, early_stopping=patience)
        assert fit(a, "y", TREES, valid=[b, c]).metrics != fit(a, "y", TREES, valid=a).metrics
    with pytest.raises(sf.SettingError, match="which is trained on"):
        fit(paths[0], "y", TREES, valid=tmp_path)


@pytest.mark.parametrize("first", ["a,y", '"a",y'])
def test_unnamed_columns_count_toward_the_limit(save, first):
    with pytest.raises(sf.DataError, match="has 1,000,002 columns, and the limit is 100,000"):
        fit(save(first + "," * 10**6 + "\n1,2\n"), "y", TREES)


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.jsonl", "t.jsonl.gz"])
def test_the_limit_on_a_line_is_exact(save, monkeypatch, name):
    assert limits.MAX_LINE_BYTES == 64 << 20
    for module in csv, csv_head, text:
        monkeypatch.setattr(module, "MAX_LINE_BYTES", 100_000)
    monkeypatch.setattr(csv, "CHUNK_BYTES", 12_000)
    row = '{{"a": "{}", "y": {}}}' if "jsonl" in name else "{},{}"

    def train(length):
        lines = [row.format("ab"[n % 2], n % 3) for n in range(9)]
        lines[4] = row.format("x" * (length - len(row.format("", 1))), 1)
        content = "\r\n".join(["a,y"] * ("csv" in name) + lines).encode()
        return fit(save(gzip.compress(content) if "gz" in name else content, name), "y", TREES)

    assert train(100_000)
    with pytest.raises(sf.DataError, match="row 5: it is longer than 64 MiB"):
        train(100_001)
