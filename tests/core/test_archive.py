import json
import os
import zipfile

import pyarrow as pa
import pytest

import stampflow as sf
from stampflow.core.archive import FORMAT_VERSIONS, Archive, read_archive, write_archive

ARCHIVE = Archive("model", {"answer": [1, "two"]}, {"t": pa.table({"x": [1.5, 2.5]})})


@pytest.fixture
def path(tmp_path):
    write_archive(tmp_path / "a", ARCHIVE)
    return tmp_path / "a"


def rewrite_manifest(path, **changes):
    with zipfile.ZipFile(path) as bundle:
        members = {name: bundle.read(name) for name in bundle.namelist()}
    members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | changes)
    with zipfile.ZipFile(path, "w") as bundle:
        for name, data in members.items():
            bundle.writestr(name, data)


def test_round_trip_and_equal_bytes(path):
    assert read_archive(path, "model") == ARCHIVE
    write_archive(path.with_name("b"), ARCHIVE)
    assert path.with_name("b").read_bytes() == path.read_bytes()


def test_every_truncation_is_refused_and_no_flipped_byte_changes_the_contents(path):
    whole, n_refused = path.read_bytes(), 0
    for offset in range(len(whole)):
        path.write_bytes(whole[:offset])
        with pytest.raises(sf.ArchiveError, match="damaged"):
            read_archive(path, "model")
        path.write_bytes(whole[:offset] + bytes([whole[offset] ^ 0x11]) + whole[offset + 1 :])
        try:
            assert read_archive(path, "model") == ARCHIVE  # Such as a flip in a ZIP timestamp.
        except sf.ArchiveError:
            n_refused += 1
    assert n_refused > 0.8 * len(whole)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 99}, "format version 99.*upgrade"),
        ({"kind": "graph"}, "holds a graph, not a model"),
        ({"sha256": {"t": "0" * 64}}, "checksum of 't'"),
    ],
)
def test_a_manifest_that_does_not_fit_is_named(path, changes, message):
    rewrite_manifest(path, **changes)
    with pytest.raises(sf.ArchiveError, match=message):
        read_archive(path, "model")


def test_a_failed_write_keeps_the_old_file_and_leaves_no_draft(path, monkeypatch):
    def fill_disk(_descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_disk)
    with pytest.raises(sf.ArchiveError, match="No space left"):
        write_archive(path, Archive("model", {}, {}))
    assert read_archive(path, "model") == ARCHIVE
    assert os.listdir(path.parent) == ["a"]


def test_each_kind_has_a_version_of_its_own(path, monkeypatch):
    monkeypatch.setitem(FORMAT_VERSIONS, "checkpoint", 98)
    write_archive(path, Archive("checkpoint", {}, {}))
    assert read_archive(path, "checkpoint").version == 98
    write_archive(path, Archive("checkpoint", {}, {}, version=1))
    assert read_archive(path, "checkpoint").version == 1
    rewrite_manifest(path, kind="model", version=98)
    with pytest.raises(sf.ArchiveError, match="format version 98.*upgrade"):
        read_archive(path, "model")
