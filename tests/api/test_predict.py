"""`stampflow predict`, and the other commands that read a model."""

import csv
import gzip
import json
import os
import signal
import sys
import uuid
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import stampflow as sf
from simulation import CALL_FAULTS, Schedule, SimulatedCluster
from stampflow.actors.scoring import PackedModel
from stampflow.cli import app as cli
from stampflow.cli.flags import run_file
from stampflow.cluster import scoring
from stampflow.cluster.worker_group import LocalWorkerPool, WorkerGroup
from stampflow.progress import ProgressLogger
from stampflow.tables.formats import csv as csv_reader
from stampflow.tables.table_spec import TableSpec
from support import REPOSITORY, fit, make_table, write

FEW = sf.BoostedTrees(rounds=3, max_depth=3)
TABLE = make_table(600).append_column("id", pa.array(2**63 - 1 - np.arange(600)))


def train(label, settings=FEW, **roles):
    used = {*([label] if isinstance(label, str) else label), *roles.values(), "a", "b", "city"}
    return fit(TABLE.select(sorted(used)), label, settings, **roles)


@pytest.fixture(scope="module")
def model():
    return train("grade")


@pytest.fixture(autouse=True)
def _short_spans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scoring, "SPAN_ROWS", 70)
    monkeypatch.setattr(csv_reader, "CHUNK_BYTES", 5000)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(line, status=0):
        monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
        monkeypatch.setattr(sys, "argv", ["stampflow", *line.split()])
        with pytest.raises(SystemExit, check=lambda stop: stop.code == status):
            cli.main()
        return "".join(capsys.readouterr())

    return run


def make_workers(size=1, threads=1):
    return WorkerGroup(LocalWorkerPool(size, threads), threads)


def predict(model, data, out, group=None, **keywords):
    packed, workers = PackedModel(model._schema, model._learned), group or make_workers()
    with ProgressLogger() as logger:
        scoring.ScoringDriver(packed, TableSpec(data), workers, logger, **keywords).write(out)
    return out.read_bytes()


def read_fields(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def write_parts(folder):
    """A plain file in several chunks, a compressed one, and a row group of several spans."""
    plain = write(TABLE[:150], folder / "1.csv")
    packed = write(TABLE[150:350], folder / "2.csv")
    packed.write_bytes(gzip.compress(packed.read_bytes()))
    return [plain, packed, write(TABLE[350:], folder / "3.parquet")]


@pytest.mark.filterwarnings("ignore:the kept column 'id' is string in .* but int64 in")
@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_any_number_of_workers_writes_the_same_bytes(model, tmp_path, name):
    data, out = write_parts(tmp_path), tmp_path / name
    groups = [make_workers(*shape) for shape in ((1, 1), (1, 3), (3, 1), (7, 2))]
    assert len({predict(model, data, out, group, keep=["id", "city"]) for group in groups}) == 1
    nulls = pyarrow.csv.ConvertOptions(strings_can_be_null=True)
    lines = pyarrow.csv.ParseOptions(newlines_in_values=True)
    found = (
        pq.read_table(out) if "parquet" in name else pyarrow.csv.read_csv(out, None, lines, nulls)
    )
    assert found["id"].cast(pa.int64()).equals(TABLE["id"])
    assert found["city"].equals(TABLE["city"])
    assert found["prediction"].to_pylist() == model.predict(TABLE).tolist()
    np.testing.assert_array_equal(np.column_stack(found.columns[3:]), model.predict_proba(TABLE))


def test_rows_are_written_as_they_come_and_a_stream_is_read_once(model, tmp_path, monkeypatch):
    path, steps = write_parts(tmp_path)[1], []
    read = csv_reader.CsvChunk.read

    def read_noting(chunk, names):
        for batch in read(chunk, names):
            steps.append(("read", len(batch)))
            yield batch

    monkeypatch.setattr(csv_reader.CsvChunk, "read", read_noting)
    monkeypatch.setattr(scoring, "SPAN_CELLS", 4 * 25)
    monkeypatch.setattr(
        ProgressLogger, "event", lambda _, name, **f: steps.append((name, f.get("rows")))
    )
    predict(model, path, tmp_path / "out.csv")
    n_read = n_written = 0
    for name, n_rows in steps:
        n_read += n_rows if name == "read" else 0
        n_written = n_rows if name == "written" else n_written
        assert n_read - n_written < 80
    assert n_read == n_written == 200


def test_lost_workers_change_no_byte(model, tmp_path):
    data, out, calm = write_parts(tmp_path), tmp_path / "out.csv", Schedule(0, {}, 0)
    wanted = predict(model, data, out, SimulatedCluster(3, calm)._workers, keep=["id"])
    calls, fired = {point: n for point, n in calm.seen.items() if point[0] == "call"}, Counter()
    for seed in range(12):
        schedule = Schedule(seed, calls, 1 + seed % 2)
        assert (
            predict(model, data, out, SimulatedCluster(3, schedule)._workers, keep=["id"]) == wanted
        )
        assert schedule.fired
        fired.update(schedule.fired)
    assert fired.keys() == set(CALL_FAULTS)


@pytest.mark.parametrize(
    ("label", "settings", "roles", "names", "raw_names"),
    [
        ("high", {}, {}, ["prediction", "probability_false", "probability_true"], ["score"]),
        (["value", "c"], {}, {}, ["prediction_value", "prediction_c"], ["score_value", "score_c"]),
        ("count", {"objective": "poisson"}, {"offset": "w"}, ["prediction"], ["score"]),
        (
            "value",
            {"objective": "quantile", "quantiles": (0.1, 0.9)},
            {},
            ["prediction_0.1", "prediction_0.9"],
            ["score_0.1", "score_0.9"],
        ),
    ],
)
def test_each_kind_of_output(command, tmp_path, label, settings, roles, names, raw_names):
    model = train(label, replace(FEW, **settings), **roles)
    model.save("m")
    write(TABLE, tmp_path / "t.csv")
    assert "Wrote 600 rows to p.parquet" in command("predict m t.csv --out p.parquet")
    command("predict m t.csv --out raw.csv --raw")
    found, raw = pq.read_table("p.parquet"), pyarrow.csv.read_csv("raw.csv")
    assert (found.column_names, raw.column_names) == (names, raw_names)
    predictions = found.columns[:1] if model.classes else found.columns
    np.testing.assert_array_equal(np.column_stack(predictions).squeeze(), model.predict(TABLE))
    np.testing.assert_array_equal(np.column_stack(raw.columns).squeeze(), model.predict_raw(TABLE))


def test_text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers(tmp_path):
    x = np.arange(40.0)
    model = fit({"x": x}, np.where(x < 20, "=low", "-1"), FEW)
    risky = ["=1+1", "+A1", "-2+3", "@SUM(1)", "\tx", "\rx", '=HYPERLINK("a","b")']
    harmless = ["007", "9223372036854775807", "-5", "+1.5e-3", " a ", "NA", "a;=b", "é\n"]
    texts = risky + harmless
    table = pa.table({"x": x[: len(texts)] * 3, "=note": texts, "n": -np.arange(len(texts))})
    guarded = [f"'{text}" for text in risky]
    typed = [f"'{text}" if text in ("-5", "+1.5e-3") else text for text in harmless]
    for name, rest in (("t.csv", harmless), ("t.parquet", typed)):
        path = write(table, tmp_path / name)
        predict(model, path, tmp_path / "out.csv", keep=["=note", "n"])
        header, *rows = read_fields(tmp_path / "out.csv")
        assert header == ["'=note", "n", "prediction", "probability_-1", "probability_=low"]
        notes, numbers, classes, *_ = zip(*rows, strict=True)
        assert list(notes) == guarded + rest
        assert list(map(int, numbers)) == table["n"].to_pylist()
        assert set(classes) == {"'=low", "'-1"}
        predict(model, path, tmp_path / "out.parquet", keep=["=note"])
        exact = pq.read_table(tmp_path / "out.parquet")
        assert exact["=note"].to_pylist() == texts
        assert set(exact["prediction"].to_pylist()) == {"=low", "-1"}


def test_parquet_keeps_any_type_and_csv_refuses_those_without_text(model, tmp_path):
    kept = {
        "when": pa.array([1, None], pa.timestamp("ns", "UTC")),
        "kind": pa.array(["=p", None]).dictionary_encode(),
        "big": pa.array([2**64 - 1, 0], pa.uint64()),
        "key": pa.array([uuid.UUID(int=7).bytes, None], pa.uuid()),
        "tags": pa.array([[1], []]),
    }
    path = write(pa.table(TABLE[:2].to_pydict() | kept), tmp_path / "t.parquet")
    predict(model, path, tmp_path / "out.parquet", keep=list(kept))
    assert pq.read_table(tmp_path / "out.parquet", columns=list(kept)).equals(pa.table(kept))
    predict(model, path, tmp_path / "out.csv", keep=list(kept)[:4])
    assert [row[:4] for row in read_fields(tmp_path / "out.csv")[1:]] == [
        ["1970-01-01 00:00:00.000000001Z", "'=p", str(2**64 - 1), str(uuid.UUID(int=7))],
        ["", "", "0", ""],
    ]
    with pytest.raises(sf.DataError, match="'tags' is list.* in .*t.parquet; CSV cannot hold"):
        predict(model, path, tmp_path / "out.csv", keep=["tags"])


def test_a_table_of_no_rows_gives_the_columns(model, tmp_path):
    path = write(TABLE[:0], tmp_path / "t.csv")
    assert predict(model, path, tmp_path / "out.csv", keep=["id"], raw=True) == (
        b"id,score_low,score_mid,score_top\n"
    )
    predict(model, path, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").shape == (0, 4)


def test_unseen_categories_get_one_warning(model, tmp_path):
    table = TABLE.drop_columns("city").append_column("city", pa.array(["new", None] * 300))
    with pytest.warns(sf.StampflowWarning, match="300 in 'city'") as caught:
        predict(model, write(table, tmp_path / "t.csv"), tmp_path / "out", make_workers(3))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("bad.csv", 1, "bad.csv, column 'b', row 500: 'oops' is not a number"),
        ("t.csv --keep cty", 1, "no column 'cty'"),
        ("t.csv --keep prediction", 2, "cannot keep 'prediction'"),
        ("t.csv --offset w", 2, "trained with 0 offset"),
        ("t.csv --address 127.0.0.1:1", 2, "--address needs --workers"),
    ],
)
def test_a_failure_leaves_the_old_file(model, command, tmp_path, flags, status, message):
    model.save("m")
    write(TABLE.append_column("prediction", TABLE["c"]), tmp_path / "t.csv")
    spoiled = pa.array(["oops" if row == 499 else "1" for row in range(600)])
    write(TABLE.drop_columns("b").append_column("b", spoiled), tmp_path / "bad.csv")
    (tmp_path / "out.parquet").write_text("old")
    assert message in command(f"predict m {flags} --out out.parquet", status)
    assert (tmp_path / "out.parquet").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 4


def test_evaluate_takes_other_columns_for_each_role(command, tmp_path):
    names = {"value": "y1", "c": "y2", "w": "o", "count": "q"}
    write(TABLE.rename_columns(names), tmp_path / "t.csv")
    ranking = train("flag", replace(FEW, objective="lambdarank"), query="count")
    for model, flags in (
        (train(["value", "c"], offset="w"), "--label y1 --label y2 --offset o"),
        (ranking, "--query q"),
    ):
        model.save("m")
        assert json.loads(command(f"evaluate m t.csv {flags} --json")) == model.evaluate(TABLE)


def test_reading_flags_reach_predict_and_evaluate(command, tmp_path):
    x = np.arange(-20, 20) + 0.125
    model = fit({"x": x, "y": x}, "y", FEW)
    model.save("m")
    fields = [str(value).replace(".", ",") for value in x]
    (tmp_path / "t.txt").write_text("".join(f"{field}:{field}\n" for field in fields))
    flags = "t.txt --delimiter : --decimal , --names x,y"
    assert json.loads(command(f"evaluate m {flags} --json")) == model.metrics
    command(f"predict m {flags} --keep x --out p.csv")
    kept, predictions = zip(*read_fields(tmp_path / "p.csv")[1:], strict=True)
    assert list(kept) == fields
    assert list(map(float, predictions)) == model.predict({"x": x}).tolist()
    assert "also uses it" in command(f"predict m {flags} --out t.txt", 2)


def test_sparse_rows_are_not_made_dense(tmp_path, monkeypatch):
    path = tmp_path / "t.svm"
    path.write_text("".join(f"{i % 5} {1 + i % 5}:{i % 3 + 1} 900:1\n" for i in range(200)))
    model = fit(path, "label", FEW)
    wanted = model.predict(path)
    monkeypatch.delattr(type(model._learned), "score")
    predict(model, path, tmp_path / "p.parquet", make_workers(2), keep=["label"])
    found = pq.read_table(tmp_path / "p.parquet")
    np.testing.assert_array_equal(found["prediction"], wanted)
    np.testing.assert_array_equal(found["label"], np.arange(200) % 5)


def test_export_writes_what_the_model_does(command, tmp_path):
    model = fit(TABLE.select(["b", "value"]), "value", FEW)
    model.save("m")
    for flags, chosen in (("x", "onnx"), ("x.json", "xgboost"), ("y --format xgboost", "xgboost")):
        assert f"in the {chosen} format" in command(f"export m --out {flags}")
        model.export("wanted", format=chosen)
        assert (tmp_path / flags.split()[0]).read_bytes() == (tmp_path / "wanted").read_bytes()
    assert "did you mean 'onnx'" in command("export m --out z --format onx", 2)
    assert "also uses it" in command("export m --out m", 2)


def test_inspect_shows_gains_and_a_tree(model, command):
    model.save("m")
    (line,) = (line for line in command("inspect m").splitlines() if line.startswith("b "))
    assert format(model.importance("gain")["b"], ".6g") in line.split()
    assert command("inspect m --tree 2").strip() == model.dump(2).strip()
    assert json.loads(command("inspect m --tree 0 --json"))["dump"] == model.dump(0)
    assert "not 9" in command("inspect m --tree 9", 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*so they share them")
def test_a_network_with_a_custom_op_outlives_a_killed_actor(command, tmp_path, monkeypatch):
    example = REPOSITORY / "examples" / "custom_op.py"
    network = train("grade", replace(run_file(example)["network"], epochs=1))
    network.save("m")
    write_parts(tmp_path / "parts")
    event, pids, events = ProgressLogger.event, [], []

    def kill_once(report, name, **fields):
        event(report, name, **fields)
        pids.extend([fields["pid"]] if name == "worker_started" else [])
        if name == "written" and name not in events:
            os.kill(pids[1], signal.SIGKILL)
        events.append(name)

    line = f"predict m parts --ops {example} --keep city --out"
    command(f"{line} alone.parquet")
    monkeypatch.setattr(ProgressLogger, "event", kill_once)
    command(f"{line} ray.parquet --workers 2")
    assert "worker_lost" in events
    assert (tmp_path / "ray.parquet").read_bytes() == (tmp_path / "alone.parquet").read_bytes()
    found = pq.read_table("ray.parquet")["probability_top"]
    np.testing.assert_array_equal(found, network.predict_proba(TABLE)[:, 2])


def test_a_network_s_tensors_are_lists_in_parquet_and_columns_in_csv(command):
    def tag(inputs):
        return sf.nets.embedding(inputs["words"], 9, 3, name="vectors")

    words = np.random.default_rng(0).integers(0, 9, (150, 2))
    model = fit({"words": words, "y": words % 3}, "y", sf.Network(tag, raw="words", epochs=1))
    model.save("model")
    pq.write_table(
        pa.table({"words": pa.array(words.tolist(), pa.list_(pa.int64(), 2)), "id": range(150)}),
        "rows.parquet",
    )
    rows = {"words": words}
    command("predict model rows.parquet --out out.csv --keep id")
    written = pyarrow.csv.read_csv("out.csv")
    assert written.column_names == ["id", "prediction_0", "prediction_1"]
    assert written["prediction_1"].to_pylist() == model.predict(rows)[:, 1].tolist()
    for flags, column in ("--raw", "score"), ("--output vectors", "prediction"):
        command(f"predict model rows.parquet --out out.parquet {flags}")
        assert pq.read_table("out.parquet")[column].to_pylist() == model.predict_raw(rows).tolist()
