import bz2
import csv as standard_csv
import gzip
import io
import random

import pyarrow as pa
import pytest

import stampflow as sf
from stampflow.core.cpu.threads import ThreadPool
from stampflow.tables.formats import csv
from stampflow.tables.formats.sources import list_columns, open_sources
from stampflow.tables.index import Scanner, index_table
from support import fit, for_label, make_table, write

AWKWARD = (
    'id,"note\nover two lines",size\r\n'
    '1,"line\nbreak",2\n'
    '2,"a ""quoted"" word,\r\n3,looks like a row,4\n",5" nail\r\n'
    "\n"
    '3,"""\n""",""\r'
    '\ufeff4,it"s,"\n\n"\n'
    '5,é,"last"'
)


def read_rows(path, n_shards=1):
    """Return the header, and the rows as the shards read them, each with its number."""
    with ThreadPool(1) as pool:
        sources = open_sources(path, pool.map)
        names = list_columns(sources)
        index = index_table(sources, names, Scanner(pool.map))
    rows = []
    for rank in range(n_shards):
        for batch in (
            batch for piece in index.shard(rank, n_shards) for batch in piece.read(names)
        ):
            fields = zip(*(batch.columns[name].to_pylist() for name in names), strict=True)
            rows += zip(
                batch.rows.tolist(), ([f or "" for f in row] for row in fields), strict=True
            )
    return names, rows


def read_by_standard_library(text):
    header, *rows = filter(None, standard_csv.reader(io.StringIO(text, newline="")))
    return header, list(enumerate(rows))


@pytest.mark.slow
@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_quoted_line_breaks_at_every_cut(tmp_path, monkeypatch, compress):
    path = tmp_path / "t.csv"
    path.write_bytes(compress(AWKWARD.encode()))
    wanted = read_by_standard_library(AWKWARD)
    assert len(wanted[1]) == 5
    for chunk_bytes in range(1, len(AWKWARD) + 1):
        monkeypatch.setattr(csv, "CHUNK_BYTES", chunk_bytes)
        assert read_rows(path, 1 + chunk_bytes % 4) == wanted


def test_random_files_and_cuts_read_as_the_standard_library_reads_them(tmp_path, monkeypatch):
    rng, path = random.Random(0), tmp_path / "t.csv"
    for _ in range(60):
        text = io.StringIO(newline="")
        writer = standard_csv.writer(text, quoting=rng.choice([0, 1]))
        writer.writerow(["a", "b"])
        for _ in range(rng.randint(1, 12)):
            a, b = ("".join(rng.choices('x,"\n\r ', k=rng.randint(0, 6))) for _ in "ab")
            writer.writerow([a.lstrip(" "), b.lstrip(" ") or "x"])
        path.write_bytes(text.getvalue().encode())
        monkeypatch.setattr(csv, "CHUNK_BYTES", rng.randint(1, 40))
        assert read_rows(path, rng.randint(1, 3)) == read_by_standard_library(text.getvalue())


def test_a_file_cut_among_workers_trains_the_model_of_the_table(tmp_path, monkeypatch):
    table = for_label(make_table(2000), "grade")
    monkeypatch.setattr(csv, "CHUNK_BYTES", 7001)
    path = write(table, tmp_path / "t.csv")
    assert fit(path, "grade", workers=3).fingerprint == fit(table, "grade").fingerprint


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b",", b";"),
        lambda text: text.replace(b",", b"\t"),
        lambda text: text.replace(b",", b"|"),
        lambda text: b"\n\n" + text.replace(b"a,b", b" a , b "),
        lambda text: gzip.compress(text[:7]) + gzip.compress(text[7:]),
        bz2.compress,
        lambda text: pa.compress(text, "zstd", asbytes=True),
    ],
)
def test_forms_of_one_file(tmp_path, encode):
    (tmp_path / "t").write_bytes(encode(b"a,b\n1,x\n2,y\n"))
    assert read_rows(tmp_path / "t") == (["a", "b"], [(0, ["1", "x"]), (1, ["2", "y"])])


GOOD = b"a,y\n" + b"1,0\n\n2,1\n" * 20


@pytest.mark.parametrize("chunk_bytes", [16, 1 << 20])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD + b"3,1,9\n", "row 41: it has 3 fields, but the header has 2: '3,1,9'"),
        (GOOD + b"3\n", "row 41: it has 1 fields"),
        (GOOD + b'3,"1\n4,0\n5,1\n', "row 41: a quote opens here and is never closed"),
        (GOOD + b'"3,1\n4,0\n"5,1\n6,0\n', "row 41: a quote opens here"),
        (GOOD + GOOD, "row 41: it repeats the header"),
        (GOOD + b"\xcc\xee\xf1\xea,1\n", "row 41: it is not utf-8 .*--encoding"),
        (GOOD + b"oops,1\n", "column 'a', row 41: 'oops' is not a number"),
        (gzip.compress(GOOD)[:-12], "cannot read"),
        (GOOD.decode().encode("utf-16")[:-1], "is not utf-16 text"),
        (b"a,a,y\n1,2,0\n", "more than one column named 'a'"),
        (b"PK\3\4\0\0\n", "an Excel workbook"),
        (b"\x89PNG\0\0\n", "binary data"),
        (b"PAR1 and no more", "cannot read"),
        (b"a,y\n", "has no rows"),
        (b"", "is empty"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_place(tmp_path, monkeypatch, chunk_bytes, content, message):
    monkeypatch.setattr(csv, "CHUNK_BYTES", chunk_bytes)
    (tmp_path / "bad.csv").write_bytes(content)
    with pytest.raises(sf.DataError, match=message) as caught:
        fit(tmp_path / "bad.csv", "y", workers=2)
    assert "bad.csv" in str(caught.value)


def test_the_unnamed_index_column_of_pandas_is_left_out_with_a_warning(tmp_path):
    (tmp_path / "t.csv").write_text(",a,y\n0,1,0\n1,2,1\n")
    with pytest.warns(sf.StampflowWarning, match="column 1 has no name"):
        assert fit(tmp_path / "t.csv", "y").features == ["a"]


@pytest.mark.parametrize(
    "value",
    ["$12.50", "12 kg", "5%", "(12.5)", "12.5-", "1,23,4", "13/13/2024", "3 Mai 2024"],
)
def test_odd_spellings_never_become_categories_unasked(tmp_path, value):
    (tmp_path / "t.csv").write_text(f"a;y\n{value};0\n{value};1\n7;1\n")
    with pytest.raises(sf.DataError, match="'a', row 1: .* looks like a number or a date"):
        fit(tmp_path / "t.csv", "y")
    assert fit(tmp_path / "t.csv", "y", categorical="a").inspect()["features"][0]["categories"] == 2


def test_spaces_around_values_are_dropped(tmp_path):
    (tmp_path / "t.csv").write_text("a, k, y\n1, p, no\n 2 ,p , yes \n3, NA,yes\n")
    clean = {"a": [1, 2, 3], "k": ["p", "p", None], "y": ["no", "yes", "yes"]}
    assert fit(tmp_path / "t.csv", "y").fingerprint == fit(clean, "y").fingerprint


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_an_empty_line_is_a_row_in_a_file_of_one_column(tmp_path, monkeypatch, compress, end):
    values = ["", "1", "", "", "\ufeff2", "", "3"]
    (tmp_path / "t.csv").write_bytes(compress(end.join(["x", *values, ""]).encode()))
    for chunk_bytes in range(1, 24):
        monkeypatch.setattr(csv, "CHUNK_BYTES", chunk_bytes)
        assert read_rows(tmp_path / "t.csv", 2) == (["x"], list(enumerate([v] for v in values)))


def test_short_columns_that_are_parsed_together_read_as_each_does_alone(tmp_path, monkeypatch):
    rng = random.Random(0)
    forms = [["1", "-7", ""], ["0.5", "2", "NA"], ["1.234", "5"], ["3"], [""], [" 2.5", "1e3"]]
    forms += [["nan", "2.25", "inf"], ["1", "a", "b", "c", "d", "e"], ["7", '"1,234.5"']]
    columns = {f"c{i}": rng.choices(forms[i // 3], k=40) for i in range(3 * len(forms))}
    columns["y"] = [str(rng.random()) for _ in range(40)]
    lines = [",".join(row) for row in (columns, *zip(*columns.values(), strict=True))]
    (path := tmp_path / "wide.csv").write_text("\n".join(lines))
    (bad := tmp_path / "bad.csv").write_text("\n".join([*lines, "1,x" + "," * (len(columns) - 2)]))
    results = []
    for n_cells in 1, 120, 1 << 16:
        monkeypatch.setattr("stampflow.tables.schema.stacking._STACK_CELLS", n_cells)
        with ThreadPool(1) as pool:
            index = index_table(open_sources(path, pool.map), list(columns), Scanner(pool.map))
        model = sf.train(path, "y", sf.BoostedTrees(rounds=0), quiet=True)
        values = model._predictor.read_features(path, 1)
        results.append((index.stats, model.fingerprint, values.tobytes()))
        with pytest.raises(sf.DataError, match="column 'c1', row 41: 'x' is not a number"):
            model.predict(bad)
    assert results[0] == results[1] == results[2]
    assert values[6].tolist() == list(map(float, columns["c6"]))
