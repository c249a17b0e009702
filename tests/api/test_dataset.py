"""A `Dataset` gives the results of its table, and saves reading and binning it again."""

import gc
import gzip
import os
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest

import stampflow as sf
from simulation import Schedule, SimulatedCluster
from stampflow.actors.table_store import LOCAL_TABLES
from stampflow.tables.formats.files import File
from stampflow.tables.shards.shard import Shard
from support import (
    BUSY_MLP,
    SAMPLED,
    InProcessCluster,
    fit,
    for_label,
    in_threads,
    list_open_files,
    make_table,
    write,
)

TABLE, LATER = (for_label(make_table(n, seed), "high") for n, seed in ((3000, 0), (800, 1)))
MANY_LEVELS = TABLE.append_column("shop", pa.array(f"s{i % 400}" for i in range(len(TABLE))))
MANY_LEVELS = MANY_LEVELS.append_column("item", pa.array(f"i{i % 333}" for i in range(len(TABLE))))


class CountingFile:
    """A Python file that adds the bytes that it reads to a list."""

    def __init__(self, path, counts):
        self._file, self._counts = open(path, "rb", buffering=0), counts  # noqa: SIM115

    def read(self, size=-1):
        self._counts.append(len(data := self._file.read(size)))
        return data

    def __getattr__(self, name):
        return getattr(self._file, name)


@pytest.fixture
def count_passes(monkeypatch):
    """Return a function that gives the bytes read of some files since its last call, in passes."""
    counts = []
    monkeypatch.setattr(File, "open", lambda f: pa.PythonFile(CountingFile(f.path, counts), "r"))
    # So that small files have several chunks, and their heads are a small part of them.
    monkeypatch.setattr("stampflow.tables.formats.csv.CHUNK_BYTES", 500_000)

    def count(*paths):
        passes = sum(counts) / sum(map(os.path.getsize, paths))
        counts.clear()
        return passes

    return count


def save(table, path):
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(write(table, path.with_suffix("")).read_bytes()))
    elif path.suffix == ".jsonl":
        table.to_pandas().to_json(path, orient="records", lines=True)
    elif path.suffix == ".arrow":
        pyarrow.feather.write_feather(table, path, chunksize=5000)
    else:
        write(table, path, row_group_size=20_000)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("workers", [None, 3])
@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.parquet", "t.jsonl", "t.arrow"])
def test_no_call_makes_more_than_two_passes(count_passes, tmp_path, name, workers):
    table = for_label(make_table(30_000), "high")
    table = table.append_column("shop", pa.array(f"s{i % 400}" for i in range(len(table))))
    path, settings = save(table, tmp_path / name), replace(SAMPLED, rounds=2)
    cluster, most = workers and InProcessCluster(workers), 2.15  # The head is read apart.
    keywords = {"cluster": cluster, "quiet": True}
    model = sf.train(path, "high", settings, **keywords)
    assert 0.9 < count_passes(path) < most
    sf.train(path, "high", settings, valid_fraction=0.2, checkpoint_dir=tmp_path / "c", **keywords)
    assert count_passes(path) < most
    sf.cross_validate(path, "high", settings, folds=2, **keywords)
    assert count_passes(path) < most
    for method in model.evaluate, model.predict, model.explain:
        method(path)
        assert count_passes(path) < most
    sf.train(path, "high", sf.MLP(hidden=(4,), epochs=1, batch_size=2000), **keywords)
    assert count_passes(path) < most


@pytest.mark.slow
@pytest.mark.parametrize("workers", [None, 3])
@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.parquet"])
def test_a_dataset_needs_its_files_no_more_and_gives_their_results(tmp_path, name, workers):
    (folder := tmp_path / "data").mkdir()
    train, valid = save(TABLE, folder / name), save(LATER, folder / f"later-{name}")
    cluster = workers and InProcessCluster(workers)
    first = fit(train, "high")

    def run_all(data, label, later):
        keywords = {"label": label, "quiet": True}
        models = [
            sf.train(data, model=SAMPLED, valid=later, **keywords),
            sf.train(data, model=BUSY_MLP, valid=later, **keywords),
            sf.train(data, model=replace(SAMPLED, max_bins=16), **keywords),
            sf.train(data, model=SAMPLED, valid_fraction=0.3, early_stopping=1, **keywords),
            sf.train(data, model=replace(SAMPLED, objective="squared_error"), **keywords),
            sf.train(data, init_model=first, valid=later, **keywords),
            *sf.cross_validate(data, model=SAMPLED, folds=2, **keywords).models,
            sf.train(data, model=SAMPLED, **keywords),
        ]
        return [(m.fingerprint, m.metrics, m.evaluate(later), m.evaluate(data)) for m in models]

    wanted = run_all(train, "high", valid)
    datasets = sf.Dataset(train, "high", cluster=cluster), sf.Dataset(valid, cluster=cluster)
    shutil.rmtree(folder)
    assert run_all(datasets[0], None, datasets[1]) == wanted


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("table", [TABLE, MANY_LEVELS], ids=["plain", "grouped"])
def test_a_second_fit_with_the_same_bins_reads_no_row(monkeypatch, table, workers):
    later = table.slice(0, 500)
    cluster = workers and InProcessCluster(workers)
    data, valid = (sf.Dataset(rows, "high", cluster=cluster) for rows in (table, later))
    deeper = replace(SAMPLED, max_depth=7, learning_rate=0.3, rounds=5)
    wanted = fit(table, "high", deeper, valid=later)
    sf.train(data, model=SAMPLED, valid=valid, quiet=True)
    with monkeypatch.context() as patch:
        for method in "scan", "scan_labels":
            patch.setattr(Shard, method, lambda *_, **__: pytest.fail("it read the rows"))
        again = sf.train(data, model=deeper, valid=valid, quiet=True, threads=1)
        alone = sf.train(data, model=deeper, quiet=True)
    assert (again.fingerprint, again.metrics) == (wanted.fingerprint, wanted.metrics)
    assert alone.fingerprint == wanted.fingerprint
    for other in replace(deeper, max_bins=9), replace(deeper, seed=8, class_weight="balanced"):
        model, wanted = (
            sf.train(data, model=other, valid=valid, quiet=True),
            fit(table, "high", other, valid=later),
        )
        assert (model.fingerprint, model.metrics) == (wanted.fingerprint, wanted.metrics)


def test_one_validation_dataset_serves_two_training_tables():
    valid = sf.Dataset(LATER, "high")
    for table in TABLE, TABLE.slice(1000), TABLE:
        assert fit(table, "high", valid=valid).metrics == fit(table, "high", valid=LATER).metrics


def test_fits_in_threads_share_a_dataset():
    data = sf.Dataset(MANY_LEVELS, "high")
    settings = [replace(SAMPLED, max_bins=bins, seed=bins % 2) for bins in (255, 40, 255, 41)] * 2
    models = in_threads(lambda model: fit(data, None, model).fingerprint, settings)
    assert models == [fit(MANY_LEVELS, "high", model).fingerprint for model in settings]


@pytest.mark.slow
def test_a_dataset_outlives_its_workers(monkeypatch, tmp_path):
    monkeypatch.setattr("stampflow.cluster.driver._WINDOW_S", 1e6)
    path, settings = save(TABLE, tmp_path / "t.csv.gz"), replace(SAMPLED, rounds=3, max_depth=2)
    wanted = fit(path, "high", settings, valid_fraction=0.2)

    def run(schedule):
        data = sf.Dataset(path, "high", cluster=SimulatedCluster(3, schedule, waits=(0, 0, 1)))
        models = [sf.train(data, model=settings, valid_fraction=0.2, quiet=True) for _ in range(2)]
        return [(m.fingerprint, m.metrics) for m in models], models[0].evaluate(data)

    calm = Schedule(0, {}, 0)
    results = [(wanted.fingerprint, wanted.metrics)] * 2, wanted.evaluate(path)
    assert run(calm) == results
    for seed in range(25):
        schedule = Schedule(seed, calm.seen, 1 + seed % 2)
        assert run(schedule) == results, seed
        assert schedule.fired


def test_without_room_for_the_parsed_rows_the_files_are_read_again(monkeypatch, tmp_path):
    path = save(TABLE, tmp_path / "t.csv")
    wanted = fit(path, "high").fingerprint
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    data = sf.Dataset(path, "high", cluster=InProcessCluster(2))
    assert sf.train(data, model=SAMPLED, quiet=True).fingerprint == wanted
    path.unlink()
    with pytest.raises(sf.DataError, match="cannot read .*t.csv"):
        sf.train(data, model=replace(SAMPLED, max_bins=9), quiet=True)


def test_rows_are_freed_with_the_dataset_and_with_a_plain_call(monkeypatch, tmp_path):
    path = save(TABLE, tmp_path / "t.csv")
    (spools := tmp_path / "spools").mkdir()
    monkeypatch.setenv("TMPDIR", str(spools))

    def count_open():
        return sum(name.startswith(str(spools)) for name in list_open_files())

    gc.collect()
    before = set(LOCAL_TABLES._datasets)
    fit(path, "high").evaluate(path)
    assert not count_open()
    with sf.Dataset(path, "high") as closed:
        dropped = sf.Dataset(path, "high", cluster=InProcessCluster(2))
        fit(closed, None), fit(dropped, None)
        assert (count_open(), list(spools.iterdir())) == (3, [])
    del dropped
    assert not count_open()
    assert set(LOCAL_TABLES._datasets) == before
    with pytest.raises(sf.SettingError, match="the Dataset has been closed"):
        fit(closed, None)


def test_a_closed_dataset_keeps_no_rows_of_a_stream():
    batches = (pa.record_batch({"x": pa.array(range(100_000))}) for _ in range(4))
    stream = pa.RecordBatchReader.from_batches(pa.schema({"x": pa.int64()}), batches)
    gc.collect()
    before = pa.total_allocated_bytes()
    with sf.Dataset(stream) as data:
        assert pa.total_allocated_bytes() > before + 3_000_000
    gc.collect()
    assert pa.total_allocated_bytes() < before + 100_000
    with pytest.raises(sf.SettingError, match="the Dataset has been closed"):
        fit(TABLE, "high").predict(data)


def test_roles_belong_to_the_dataset():
    weights = np.linspace(1, 2, len(TABLE))
    data = sf.Dataset(TABLE.to_reader(), "high", weight=weights, ignore="c", categorical=["count"])
    wanted = fit(TABLE, "high", weight=weights, ignore="c", categorical=["count"])
    assert (len(data), data.n_rows, data.features) == (3000, 3000, wanted.features)
    assert fit(data, "high", ignore=["c"]).fingerprint == wanted.fingerprint
    assert wanted.evaluate(data) == wanted.evaluate(TABLE, weight=weights)
    assert np.array_equal(wanted.predict_raw(data), wanted.predict_raw(TABLE))
    for keywords in {"label": "flag"}, {"weight": "b"}, {"ignore": "a"}:
        with pytest.raises(sf.SettingError, match=f"give {next(iter(keywords))} to that"):
            sf.train(data, **keywords)
    with pytest.raises(sf.SettingError, match="pass those as model="):
        sf.train(data, SAMPLED)
    with pytest.raises(sf.SettingError, match="and be given to the Dataset"):
        sf.train(sf.Dataset(TABLE))
    with pytest.raises(sf.DataError, match="has no column 'hihg'"):
        sf.Dataset(TABLE, "hihg")


def test_each_objective_checks_the_labels_of_a_dataset_that_another_has_loaded():
    data = sf.Dataset(for_label(make_table(200), "value"), "value")
    fit(data, None)
    with pytest.raises(sf.DataError, match="row .*must be 0 or more for poisson"):
        fit(data, None, sf.BoostedTrees(objective="poisson"))
