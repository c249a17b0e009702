"""Files that change while they are used, and tables that keep their old files."""

import os
import shutil

import deltalake
import pyarrow as pa
import pytest

import stampflow as sf
from simulation import lose_a_worker
from stampflow.tables.formats.listing import find_files
from support import fit, for_label, make_table, write

TABLE = for_label(make_table(600), "high")
UUID = "0a1b2c3d-0a1b-0a1b-0a1b-0a1b2c3d4e5f"


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
@pytest.mark.parametrize("how", ["in place", "with its old time", "by a rename"])
def test_a_file_that_is_rewritten_during_a_job_is_named(tmp_path, name, how):
    path, other = write(TABLE, tmp_path / name), write(TABLE[::-1], tmp_path / "new" / name)
    assert lose_a_worker(path, "high", 3).recoveries == 1

    def rewrite():
        before = path.stat()
        (os.replace if how == "by a rename" else shutil.copyfile)(other, path)
        if how != "in place":
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    with pytest.raises(sf.DataError, match=f"^{path} has changed"):
        lose_a_worker(path, "high", 3, rewrite)


def test_a_change_in_the_middle_of_a_read_is_noticed(tmp_path):
    (file,) = find_files(path := write(TABLE, tmp_path / "t.csv"))
    with pytest.raises(sf.DataError, match="has changed"), file.open():
        write(TABLE[1:], path)


@pytest.fixture(scope="module")
def delta(tmp_path_factory):
    root = tmp_path_factory.mktemp("lake") / "delta"
    deltalake.write_deltalake(root, TABLE, partition_by=["flag"])
    deltalake.DeltaTable(root).delete("b > 0")
    return root


@pytest.mark.parametrize("rest", ["", "/*", "/**/*.parquet", "/flag=true", "/..", "/../d*"])
def test_a_delta_table_is_refused_by_any_road(delta, rest):
    with pytest.raises(sf.DataError, match=f"^{delta} holds a Delta table"):
        fit(f"{delta}{rest}", "high")


def test_its_old_files_and_links_to_them_are_too(delta, tmp_path):
    (path,) = {*map(str, delta.glob("flag=true/*"))} - {*deltalake.DeltaTable(delta).file_uris()}
    (tmp_path / "link").symlink_to(delta / "flag=true")
    every = list(delta.glob("flag=*/*"))
    for data in (path, every, f"file://{path}", sf.Files(path, format="parquet"), tmp_path):
        with pytest.raises(sf.DataError, match="Delta table"):
            fit(data, "high")


def test_both_remedies_give_its_live_rows(delta):
    table = deltalake.DeltaTable(delta)
    for data in (table.file_uris(), table.scan()):
        assert fit(data, "high").inspect()["rows"] == (TABLE["b"].to_numpy() <= 0).sum()


def test_a_current_file_that_may_hold_deleted_rows_is_refused(tmp_path):
    features = {"delta.enableDeletionVectors": "true"}
    deltalake.write_deltalake(tmp_path, TABLE, configuration=features)
    with pytest.raises(sf.DataError, match="Delta table"):
        fit(deltalake.DeltaTable(tmp_path).file_uris(), "high")


@pytest.mark.parametrize(
    ("name", "path", "log"),
    [
        ("Iceberg", f"data/k=1/00000-0-{UUID}.parquet", f"metadata/00001-{UUID}.metadata.json"),
        ("Iceberg", f"k=1/00000-0-{UUID}.parquet", "metadata/v2.metadata.json"),
        ("Hudi", f"2024/01/{UUID}-0_0-1-2_20240101000000.parquet", ".hoodie/hoodie.properties"),
        ("Paimon", f"k=1/bucket-0/data-{UUID}-0.parquet", "snapshot/snapshot-1"),
        ("DuckLake", f"main/t/ducklake-{UUID}.parquet", None),
        ("Hive ACID", "k=1/delta_0000002_0000002_0000/000000_0.parquet", None),
    ],
)
def test_other_formats_that_keep_old_files(tmp_path, name, path, log):
    file = write(TABLE, tmp_path / path)
    if log:
        assert len(find_files(tmp_path)) == 1
        write(pa.table({"a": [1]}), tmp_path / log)
    for data in (tmp_path, file, file.parent, f"{tmp_path}/**/*.parquet"):
        with pytest.raises(sf.DataError, match=f"{name} table"):
            fit(data, "high")


def test_a_folder_that_is_only_called_metadata_is_no_log(tmp_path):
    write(TABLE, tmp_path / "data" / "t.parquet")
    write(TABLE, tmp_path / "metadata" / "columns.csv")
    assert fit(tmp_path / "data", "high").fingerprint == fit(TABLE, "high").fingerprint
