"""Spilling: the same models, a real limit, and a disk that is full."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.sparse

import stampflow as sf
from stampflow.core.cpu import memory, spill
from stampflow.core.cpu.spill import MemoryLimit, spilling
from stampflow.nets.training import data_loader, row_pages
from stampflow.trees.backends.cpu import histograms
from support import BUSY_MLP, SAMPLED, fit, for_label, make_table, run_python, write


def list_spilled(folder):
    return [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    ]


@pytest.fixture
def limited(monkeypatch, tmp_path):
    """The keywords of a limit under which all but tiny arrays spill, in pages of one chunk."""
    monkeypatch.setattr(spill, "_LARGE_BYTES", 1 << 16)
    monkeypatch.setattr(spill, "_RESERVED_SHARE", 1.0)
    monkeypatch.setattr(histograms, "_PAGES_IN_LIMIT", 1 << 40)
    return {"memory_limit": "1GB", "spill_dir": tmp_path / "spilled"}


def check_same(limited, data, label, settings, workers=None, **keywords):
    seen = []
    keywords["callbacks"] = lambda *_: seen.extend(list_spilled(limited["spill_dir"]))
    expected = fit(data, label, settings, **keywords)
    assert not seen
    model = fit(data, label, settings, workers=workers, **limited, **keywords)
    assert seen
    assert (model.fingerprint, model.metrics) == (expected.fingerprint, expected.metrics)
    assert not os.listdir(limited["spill_dir"])


@pytest.mark.filterwarnings("ignore:.*not seen in training")
@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize(
    ("label", "changes"),
    [("high", {}), ("grade", {"max_leaves": 9}), ("value", {"objective": "absolute_error"})],
)
def test_trees_with_many_categories_are_the_same(limited, tmp_path, label, changes, workers):
    table = for_label(make_table(70_000), label, weighted=True)
    ids = np.random.default_rng(0).zipf(1.3, len(table)) % 5000
    path = tmp_path / "table.parquet"
    write(table.append_column("id", [ids]), path, row_group_size=9000)
    settings = replace(SAMPLED, rounds=3, **changes)
    keywords = {"weight": "w", "valid_fraction": 0.1, "categorical": "id"}
    check_same(limited, path, label, settings, workers, **keywords)


@pytest.mark.parametrize(("workers", "stages"), [(None, 1), (3, 1), (2, 2)])
def test_a_network_is_the_same(limited, tmp_path, monkeypatch, workers, stages):
    for module in (row_pages, data_loader):
        monkeypatch.setattr(module, "PAGES_IN_LIMIT", 20_000)
    monkeypatch.setattr(spill, "_LARGE_BYTES", 1 << 15)
    table = for_label(make_table(7000), "high")
    for part in range(4):
        write(table[1750 * part :][:1750], tmp_path / "data" / f"{part}.parquet")
    settings = replace(BUSY_MLP, batch_size=500, stages=stages)
    check_same(limited, tmp_path / "data", "high", settings, workers, valid_fraction=0.2)


def test_sparse_rows_are_the_same(limited):
    x = scipy.sparse.random(70_000, 70, 0.05, "csr", random_state=0)
    check_same(limited, x, x @ np.arange(70.0), replace(SAMPLED, rounds=2))


def test_auto_is_the_same(limited, monkeypatch):
    monkeypatch.setattr(spill, "_LARGE_BYTES", 1 << 19)
    monkeypatch.setattr(
        "stampflow.actors.auto.portfolio.Portfolio.count_sample_rows", lambda *_: 600
    )
    check_same(limited, for_label(make_table(70_000), "high").drop_columns("c"), "high", sf.Auto())


def test_spilled_arrays_can_be_resized_outlive_the_limit_and_free_their_files(limited):
    limit = MemoryLimit.parse(**limited)
    limit.check_disk(0, "")
    with spilling(limit):
        numbers, zeros = np.arange(100_000), np.zeros(100_000)
        numbers.resize(200_000, refcheck=False)
        with pytest.raises(ZeroDivisionError):
            np.ones(100_000) + 1 // 0  # It is freed as the error unwinds.
    assert len(list_spilled(limit.folder)) == 2
    assert (numbers.sum(), zeros.any()) == (sum(range(100_000)), False)
    del numbers, zeros
    later = np.ones(100_000)
    assert later.any()
    assert not list_spilled(limit.folder)


def test_an_array_that_the_disk_cannot_hold_is_a_clear_error(limited):
    limit = MemoryLimit.parse(**limited)
    message = r"spilled is too full: .* \(64.0 TiB\).*spill_dir"
    with pytest.raises(sf.SettingError, match=message), spilling(limit):
        np.zeros(1 << 43)


@pytest.fixture
def tall(tmp_path):
    """2.5M rows of 200 features, which take 500 MB as bins and little as a file."""
    rows = np.arange(100_000)
    columns = {f"x{j}": (rows // (j + 40) % 7).astype(np.int8) for j in range(200)}
    write(pa.table(columns | {"y": columns["x0"] > columns["x9"]}), tmp_path / "0.parquet")
    for part in range(1, 25):
        os.link(tmp_path / "0.parquet", tmp_path / f"{part}.parquet")
    return tmp_path


def test_a_table_that_cannot_fit_is_refused_before_it_is_read(tall, monkeypatch):
    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", None)
    monkeypatch.setattr(memory, "machine_memory", lambda: 6 * 10**8)
    with pytest.raises(sf.SettingError, match=r"605,000,000 bytes .* memory_limit .* workers"):
        fit(tall, "y", sf.BoostedTrees())
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 10**8}))
    with pytest.raises(sf.SettingError, match=r"too full: .* 605,000,000 bytes"):
        fit(tall, "y", sf.BoostedTrees(), memory_limit="500MB")


@pytest.mark.slow
def test_a_process_stays_within_its_limit(tall):
    program = (
        "import sys, stampflow as sf;"
        "trees = sf.BoostedTrees(rounds=1, max_depth=2);"
        "model = sf.train(sys.argv[1], 'y', trees, memory_limit='500MB', threads=1);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    run_python("-c", program, tall / "0.parquet")  # Compiling takes memory of its own.
    assert int(run_python("-c", program, tall).stdout) * 1024 < 500e6


@pytest.mark.parametrize(
    ("size", "n_bytes"),
    [
        ("4GB", 4 * 10**9),
        ("1.5 gib", 3 << 29),
        ("600M", 6 * 10**8),
        (1e9, 10**9),
        (1 << 30, 1 << 30),
    ],
)
def test_sizes(size, n_bytes):
    assert MemoryLimit.parse(size, None).n_bytes == n_bytes


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"memory_limit": "lots"}, 'such as "4GB"'),
        ({"memory_limit": 4}, "4 bytes, .* 500MB"),
        ({"memory_limit": True}, "whole number"),
        ({"spill_dir": "here"}, "needs a memory_limit"),
        ({"memory_limit": "1GB", "spill_dir": __file__}, "cannot spill to"),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises(sf.SettingError, match=message):
        fit(np.eye(4), np.arange(4.0), **keywords)
