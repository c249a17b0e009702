"""A table, saved as people save it, gives the model and the predictions of the clean file."""

import codecs
import csv as standard_csv
import datetime
import gzip
import io
import json
import os
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest

import stampflow as sf
from stampflow.tables.formats import csv
from support import fit, write

TREES = sf.BoostedTrees(rounds=3, max_depth=3, min_child_weight=0.1, subsample=0.8)
RNG = np.random.default_rng(0)
START = datetime.datetime(2023, 1, 1)
AMOUNTS, COUNTS = RNG.normal(0, 3000, 90).round(2), RNG.integers(0, 5000, 90)
TIMES = [START + datetime.timedelta(minutes=m) for m in RNG.integers(0, 10**6, 90).tolist()]
CITIES, FLAGS = np.sort(RNG.choice(["São Paulo", "Zürich", 'a "b",\nc'], 90)), RNG.random(90) < 0.5
SIGNAL = AMOUNTS / 3000 + COUNTS / 2000 + (CITIES == "Zürich") + [t.month / 4 for t in TIMES]
TABLE = pa.table(
    {
        "amount": pa.array(AMOUNTS, mask=np.arange(90) % 9 == 4),
        "visit_count": COUNTS,
        "seen": TIMES,
        "active": FLAGS,
        "city": CITIES,
        "y": np.where(np.median(SIGNAL) < SIGNAL, "yes", "no"),
    }
)


def to_text(delimiter=",", number="{}".format, time=str, blank="", word=str, **options):
    def spell(value):
        if isinstance(value, datetime.datetime):
            return value.strftime(time) if isinstance(time, str) else time(value)
        return word(value) if isinstance(value, str | bool) else number(value)

    text = io.StringIO(newline="")
    writer = standard_csv.writer(text, delimiter=delimiter, **{"lineterminator": "\n"} | options)
    writer.writerow(TABLE.column_names)
    writer.writerows(
        [blank if v is None else spell(v) for v in r.values()] for r in TABLE.to_pylist()
    )
    return text.getvalue()


def marks(thousands, decimal):
    return lambda value: f"{value:,}".translate({44: thousands, 46: decimal})


def to_jsonl(number=lambda value: value):
    rows = [{**row, "visit_count": number(row["visit_count"])} for row in TABLE.to_pylist()]
    lines = (json.dumps({k: v for k, v in r.items() if v is not None}, default=str) for r in rows)
    return "\n".join(lines)


CLEAN = to_text()
HEADER, _, BODY = CLEAN.partition("\n")
VARIANTS = {
    "tabs": to_text("\t"),
    "bars and CRLF": to_text("|", lineterminator="\r\n"),
    "all quoted, CR": to_text(quoting=standard_csv.QUOTE_ALL, lineterminator="\r"),
    "padded": to_text(";", quoting=standard_csv.QUOTE_ALL).replace(";", "; "),
    "decimal commas": to_text(";", marks("", ",")),
    "quoted decimal commas": to_text(",", marks("", ",")),
    "1,234.5": to_text(",", marks(",", ".")),
    "1.234,5": to_text(";", marks(".", ",")),
    "1 234,5": to_text(";", marks("\u202f", ",")),
    "1'234.5": to_text(";", marks("'", ".")),
    "minus sign": to_text(number=lambda value: str(value).replace("-", "\u2212")),
    "day first": to_text(time="%d.%m.%Y %H:%M"),
    "month first": to_text(time="%-m/%-d/%Y %-I:%M:%S %p"),
    "year first": to_text(time="%Y/%m/%d %H:%M UTC"),
    "month names": to_text(time="%a, %d %b %Y %H:%M:%S +0000"),
    "May 3, 2024": to_text(time="%B %-d, %Y %H:%M"),
    "a zone": to_text(time=lambda t: f"{t - datetime.timedelta(hours=5.5):%Y/%m/%d %H:%M} -05:30"),
    "#N/A": to_text(blank="#N/A"),
    "NONE": to_text(blank=" NONE "),
    "spaces": to_text(word=" {} ".format),
    "TRUE": CLEAN.replace("True", "TRUE").replace("False", "fAlSe"),
    "NFD": unicodedata.normalize("NFD", CLEAN),
    "header's case": HEADER.upper().replace("_", " ").replace(",", " , ") + "\n" + BODY,
    "title": "Visits, by city\n\nExported,2024-01-31\n" + CLEAN,
    "padded title": "Visits,,,,,\n,,,,,\n" + CLEAN,
    "groups above": "Money,Visits,Visits,Visits,Place,Outcome\n" + CLEAN,
    "sep=": "sep=;\n" + to_text(";"),
    "blank lines": CLEAN.replace("no\n", "no\n\n \t\n") + " ",
    "empty last column": CLEAN.replace("no\n", "no,\n").replace("yes\n", "yes,\n"),
    "BOM": codecs.BOM_UTF8 + CLEAN.encode(),
    "UTF-16": to_text("\t", lineterminator="\r\n").encode("utf-16"),
    "UTF-16 with no BOM": gzip.compress(CLEAN.encode("utf-16-be")),
    "JSON Lines": to_jsonl(),
    "JSON Lines, zstd": pa.compress(to_jsonl().encode(), "zstd", asbytes=True),
    "JSON Lines, mixed": to_jsonl(lambda n: str(n) if n % 7 == 0 else n),
}


@pytest.fixture(scope="module")
def clean():
    return fit(TABLE, "y", TREES)


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setattr(csv, "CHUNK_BYTES", 1500)

    def save(content, name="t"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def assert_same(clean, data, workers=3):
    model, wanted = fit(data, "y", TREES, workers=workers), clean.predict_proba(TABLE)
    assert model.fingerprint == clean.fingerprint
    for own in (model, clean):
        np.testing.assert_array_equal(own.predict_proba(data), wanted)
    return model


@pytest.mark.parametrize("name", VARIANTS)
def test_text_files(clean, save, name):
    model = assert_same(clean, save(VARIANTS[name]))
    np.testing.assert_array_equal(model.predict(save(CLEAN)), clean.predict(TABLE))


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (
            to_text(time="%d/%m/%y %H:%M"),
            "which part is the year.*--date-order",
            {"date_order": "dmy"},
        ),
        (to_text(blank="?"), r"row 5: '\?' is not a number.*--missing", {"missing": "?"}),
        (BODY, "seems to have no header.*--names", {"names": TABLE.column_names}),
        (to_text("^"), "--delimiter", {"delimiter": "^"}),
        (CLEAN.encode("cp850"), "is not .* text.*--encoding", {"encoding": "cp850"}),
        ('"Visits\n' + CLEAN, "a quote opens here", {"skip_rows": 1}),
    ],
    ids=["short years", "a word", "no header", "a delimiter", "an encoding", "a title"],
)
def test_what_a_file_leaves_open_is_refused_and_can_be_settled(
    clean, save, content, message, options
):
    with pytest.raises(sf.DataError, match=message):
        fit(save(content), "y")
    assert_same(clean, sf.Files(save(content), **options))


def test_windows_1252_is_read_with_a_warning_unless_it_is_named(clean, save):
    path = save(CLEAN.encode("cp1252"))
    with pytest.warns(sf.StampflowWarning, match="t is not UTF-8, and is read as Windows-1252"):
        assert_same(clean, path)
    assert_same(clean, sf.Files(path, encoding="cp1252"))


def test_rows_of_bare_delimiters(clean, save):
    path = save(CLEAN.replace("yes\n", "yes\n,,,,,\n", 1) + ',"", ,,,')
    assert fit(path, "y", TREES, workers=2).fingerprint == clean.fingerprint
    with pytest.raises(sf.DataError, match="bare delimiters between its rows.*--keep-blank-rows"):
        clean.predict(path)
    assert len(clean.predict(sf.Files(path, keep_blank_rows=False))) == 90
    assert len(clean.predict(sf.Files(path, keep_blank_rows=True))) == 92
    assert len(clean.predict(save(CLEAN + ",,,,,\n" * 3))) == 90


def test_no_header(clean, save):
    model = fit(save(BODY), "f5", TREES, workers=2)
    assert model.fingerprint == clean.fingerprint
    assert model.evaluate(save(BODY)) == clean.evaluate(TABLE)
    features = save(BODY.replace(",no\n", "\n").replace(",yes\n", "\n"))
    np.testing.assert_array_equal(model.predict(features), clean.predict(TABLE))
    np.testing.assert_array_equal(
        clean.predict(sf.Files(features, header=False)), clean.predict(TABLE)
    )
    assert fit(save("land,2019,2020\na,1,2\nb,3,4\n"), "land").features == ["2019", "2020"]


def test_letter_case_in_classes(clean, save):
    path = save(CLEAN.replace(",yes\n", ",YES\n", 9).replace(",no\n", ", No\n", 9))
    with pytest.warns(sf.StampflowWarning, match="merged: 'no' and 'No'; 'yes' and 'YES'"):
        assert_same(clean, path)
    assert clean.evaluate(path) == clean.evaluate(TABLE)
    assert fit(path, "y", TREES, categorical="y").classes == ["No", "YES", "no", "yes"]


@pytest.mark.parametrize("kind", ["file", "stream"])
def test_arrow_ipc(clean, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("stampflow.tables.formats.ipc._CHUNK_BYTES", 2000)
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with getattr(pa.ipc, f"new_{kind}")(
        str(tmp_path / "t"), TABLE.schema, options=options
    ) as writer:
        writer.write_table(TABLE, 7)
    assert_same(clean, tmp_path / "t")


def test_dates_as_strings_in_typed_tables(clean, tmp_path):
    table = TABLE.set_column(2, "seen", [[f"{time:%d/%m/%Y %H:%M}" for time in TIMES]])
    for data in (table.to_pandas(), write(table, tmp_path / "t.parquet", row_group_size=20)):
        assert_same(clean, data)


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_hive_folders(clean, tmp_path, format):
    root = tmp_path / "run=7"
    options = {"partitioning": ["city"], "partitioning_flavor": "hive", "preserve_order": True}
    pyarrow.dataset.write_dataset(TABLE, root, format=format, **options)
    for name in ("_SUCCESS", ".part-0.crc", "Thumbs.db"):
        (root / name).write_text("not data")
    assert assert_same(clean, root).features == clean.features
    one = next(root.glob("city=Z*"))
    np.testing.assert_array_equal(
        clean.predict(one), clean.predict(TABLE.filter(CITIES == "Zürich"))
    )
    (root / "_delta_log").mkdir()
    with pytest.raises(sf.DataError, match="Delta table"):
        fit(root, "y")


def test_schemas_that_drift(clean, tmp_path, save):
    write(TABLE[:30], tmp_path / "1.parquet")
    later = TABLE[30:60].set_column(1, "Visit Count", [COUNTS[30:60].astype("uint16")])
    later = later.set_column(4, "CITY", [pa.array(CITIES[30:60]).dictionary_encode()])
    write(later.select([5, 4, 3, 2, 1, 0]), tmp_path / "2.parquet")
    save("\n".join(to_jsonl(float).splitlines()[60:]), "3.jsonl")
    assert_same(clean, tmp_path)

    write(TABLE[:30].drop_columns("amount"), tmp_path / "4.parquet")
    with pytest.raises(sf.DataError, match="4.parquet has no column 'amount'.*--fill-absent"):
        fit(tmp_path, "y")
    filled = pa.concat_tables([TABLE, TABLE[:30].drop_columns("amount")], promote_options="default")
    found = fit(sf.Files(tmp_path, fill_absent=True), "y", TREES)
    assert found.fingerprint == fit(filled, "y", TREES).fingerprint


def test_a_file_name_that_is_not_utf8(clean, tmp_path, save):
    assert_same(clean, save(CLEAN, os.fsdecode(b"caf\xe9.csv")).parent)
    with pytest.raises(sf.DataError, match=r"caf\\xe9.csv has no column 'z'"):
        fit(tmp_path, "z")


def test_a_named_pandas_index_is_not_a_feature(clean, tmp_path):
    frame = TABLE.to_pandas().set_axis(pd.Index(COUNTS * 3, name="key"))
    frame.to_parquet(tmp_path / "t.parquet")
    for data in (tmp_path / "t.parquet", pa.Table.from_pandas(frame)):
        assert_same(clean, data, workers=None)
    assert "key" not in fit(tmp_path / "t.parquet", "y", TREES, weight="key").features


def test_a_row_is_not_taken_for_the_header_because_it_has_the_label_as_a_value(save):
    with pytest.raises(sf.DataError, match="has no column 'male'"):
        fit(save("sex,age\nmale,3\nfemale,4\nmale,5\n"), "male")
