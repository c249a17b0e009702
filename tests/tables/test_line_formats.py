"""LibSVM and JSON Lines, which have no header, and the limits on any table."""

import gzip

import numpy as np
import pytest
import scipy.sparse

import stampflow as sf
from stampflow.tables.formats import csv
from stampflow.tables.shards.sparse import SparseRows
from support import fit

TREES = sf.BoostedTrees(rounds=3, max_depth=3, colsample=0.8)
X = scipy.sparse.random_array((200, 12), density=0.3, rng=0).tocsr()
Y = np.where(X[:, [0, 5, 11]].sum(axis=1) > 0.4, 1, -1)


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setattr(csv, "CHUNK_BYTES", 997)

    def save(text, name="t", encode=str.encode):
        (tmp_path / name).write_bytes(encode(text))
        return tmp_path / name

    return save


def to_libsvm(first=0, query=""):
    return "# made here\n" + "".join(
        f"{label:+d} {query and f'qid:{i // 10} '}"
        + " ".join(f"{j + first}:{value!r}" for j, value in enumerate(row.tolist()) if value)
        + "\r\n"
        for i, (label, row) in enumerate(zip(Y, X.toarray(), strict=True))
    )


@pytest.mark.parametrize(
    ("first", "encode"), [(0, str.encode), (1, lambda text: gzip.compress(text.encode()))]
)
def test_libsvm_is_the_sparse_matrix_and_is_never_made_dense(save, monkeypatch, first, encode):
    wanted = fit(X, Y, TREES)
    for method in ("to_block", "take_column"):
        monkeypatch.delattr(SparseRows, method)
    path = save(to_libsvm(first), encode=encode)
    model = fit(path, "label", TREES, workers=3)
    assert (model.fingerprint, model.classes) == (wanted.fingerprint, [-1, 1])
    np.testing.assert_array_equal(model.predict_proba(path), wanted.predict_proba(X))
    # A later file may have no labels, and fewer or more columns.
    row = scipy.sparse.csr_array(([0.9], ([0], [5])), (1, 12))
    for line in (f"0 {5 + first}:0.9", f"{5 + first}:0.9 40:1 # a"):
        np.testing.assert_array_equal(model.predict_proba(save(line)), wanted.predict_proba(row))


def test_libsvm_that_counts_from_1_does_not_shift_a_model_that_counts_from_0(save):
    with pytest.raises(sf.DataError, match="seems to count its columns from 1 to 12"):
        fit(X, Y, TREES).predict(save(to_libsvm(1)))


def test_libsvm_queries(save):
    path, ranker = (
        save(to_libsvm(query="q").replace("-1 ", "0 ")),
        sf.BoostedTrees(objective="lambdarank", rounds=2),
    )
    wanted = fit(X, np.maximum(Y, 0), ranker, query=np.arange(200) // 10)
    assert fit(path, "label", ranker, query="qid", workers=2).fingerprint == wanted.fingerprint
    assert "qid" not in fit(path, "label", TREES).features


def test_categories_in_a_sparse_matrix_are_warned_of():
    with pytest.warns(sf.StampflowWarning, match="'f3', a sparse table is binned as a dense one"):
        fit(X.ceil(), Y, TREES, categorical=[3])


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("t.svm", "1 3:x", "'3:x' is not index:value"),
        ("t.svm", "1 3", "'3' is not index:value"),
        ("t.svm", "1,2 3:1", "'1,2' is not a label, or not just one"),
        ("t.svm", "1 3:1 2:1 3:2", "'3:2' repeats an index"),
        ("t.svm", "1 5000000:1", "'5000000:1' has an index outside 0 to 4,999,999"),
        ("t.svm", "1 3:9007199254740993", "'3:9007199254740993' has an integer that float64"),
        ("t.jsonl", '{"x": 1,}', "it is not a line of JSON"),
        ("t.jsonl", "[1]", "it is not a line of JSON .it is not an object"),
        ("t.jsonl", '{"x": 1, "x": 2}', "it is not a line of JSON .a key is repeated"),
        ("t.jsonl", '{"x": ' + "[" * 100_000, "it is not a line of JSON"),
        ("t.jsonl", '{"x": "oops", "label": 1}', "'oops' is not a number"),
        ("t.jsonl", '{"x": 9007199254740993, "label": 1}', "float64 cannot tell"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_with_its_row(save, name, line, message):
    good = "0 1:0.5\n\n1 2:1\n" if "svm" in name else '{"x":0.5,"label":0}\n\n{"x":1,"label":1}\n'
    with pytest.raises(sf.DataError, match=f"{name}, (column 'x', )?row 201: {message}"):
        fit(save(good * 100 + line + "\n" + good, name), "label", workers=2)


def test_json_keys_that_come_late_or_are_nested(save):
    path = save('{"x":1,"y":0,"tags":[1]}\n' * 99 + '{"late":"a","y":1,"tags":{"a":1}}\n')
    with pytest.raises(sf.DataError, match="column 'tags' is list.*--ignore"):
        fit(path, "y")
    assert fit(path, "y", ignore="tags", workers=2).features == ["x", "late"]
    with pytest.raises(sf.DataError, match="is one JSON array"):
        fit(save('[{"x": 1, "y": 0}]'), "y")


def test_too_many_columns(save):
    header = ",".join(f"c{i}" for i in range(100_001))
    for data in (save(header), np.zeros((1, 100_001)), scipy.sparse.csr_array((1, 5_000_001))):
        with pytest.raises(sf.DataError, match="0,001 columns, and the limit is"):
            fit(data, [1])


@pytest.mark.parametrize("encode", [str.encode, lambda text: gzip.compress(text.encode())])
@pytest.mark.parametrize(
    ("format", "start"), [("csv", ""), ("csv", "x,y\n" + "1,2\n" * 9), ("libsvm", "")]
)
def test_too_long_a_line(save, monkeypatch, format, start, encode):
    for module in ("csv", "csv_head", "text"):
        monkeypatch.setattr(f"stampflow.tables.formats.{module}.MAX_LINE_BYTES", 100_000)
    monkeypatch.setattr(csv, "CHUNK_BYTES", 50_000)
    path = save(start + "1" * 300_000, encode=encode)
    with pytest.raises(sf.DataError, match="never ends: it is longer than 64 MiB"):
        fit(sf.Files(path, format=format), "y")
