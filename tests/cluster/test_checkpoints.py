"""Stopping a job, and going on with it somewhere else."""

import dataclasses
import errno
import fcntl
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from dataclasses import replace

import pyarrow as pa
import pytest

import stampflow as sf
from stampflow.cluster import checkpoints
from stampflow.core.settings import setting
from stampflow.progress import ProgressLogger
from support import BUSY_MLP, REPOSITORY, SAMPLED, fit, for_label, make_table, wait_until, write

TABLE, VALID = (for_label(make_table(600, seed), "grade", weighted=True) for seed in (0, 1))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoints"


@pytest.fixture
def train(folder, tmp_path):
    def train(settings, data=TABLE, **keywords):
        (tmp_path / "log").unlink(missing_ok=True)
        keywords = {"weight": "w", "valid": VALID, "checkpoint_dir": folder, **keywords}
        return fit(data, "grade", settings, log=tmp_path / "log", **keywords)

    train.steps = lambda name: [
        event["step"]
        for event in map(json.loads, (tmp_path / "log").read_text().splitlines())
        if event["event"] == name
    ]
    return train


def list_steps(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.iterdir())


def interrupt_at(monkeypatch, step):
    event = ProgressLogger.event

    def interrupt(reporter, name, **fields):
        event(reporter, name, **fields)
        if name == "committed" and fields["step"] == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressLogger, "event", interrupt)


@pytest.mark.parametrize("learning_rate", [0.1, 1.5])
def test_4_rounds_and_then_6_on_other_workers_are_10(train, learning_rate):
    settings = replace(SAMPLED, rounds=10, early_stopping=3, learning_rate=learning_rate)
    wanted = train(settings, checkpoint_dir=None)
    assert (wanted.inspect()["steps"] < 10) == (learning_rate > 1)
    train(replace(settings, rounds=4), workers=2)
    for resumed in ([4], [wanted.inspect()["steps"]]):
        model = train(settings, workers=3)
        assert train.steps("resumed") == resumed
        assert (model.fingerprint, model.metrics) == (wanted.fingerprint, wanted.metrics)


def test_a_network_moves_between_grids_in_mid_epoch(train, monkeypatch):
    settings = replace(
        BUSY_MLP, epochs=6, early_stopping=2, optimizer=sf.nets.Adam(sf.nets.Cosine(0.3))
    )
    wanted = train(settings, checkpoint_dir=None)
    for step, workers, stages in [(9, 4, 2), (18, 3, 1)]:
        with monkeypatch.context() as patch:
            interrupt_at(patch, step)
            with pytest.raises(KeyboardInterrupt):
                train(replace(settings, stages=stages), workers=workers, checkpoint_every=3)
    model = train(settings)
    assert train.steps("resumed") == [18]
    assert (model.fingerprint, model.metrics) == (wanted.fingerprint, wanted.metrics)


@pytest.mark.parametrize("floor", [0, 1e-6])
def test_more_epochs_are_refused_once_the_rate_has_fallen_to_nothing(train, floor):
    settings = replace(BUSY_MLP, optimizer=sf.nets.Adam(sf.nets.Cosine(0.01, floor=floor)))
    first = train(settings)
    with pytest.raises(sf.SettingError, match="more would learn nothing. Keep epochs=2"):
        train(replace(settings, epochs=3))
    assert train(settings).fingerprint == first.fingerprint


def test_more_epochs_learn_at_the_floor_of_the_rate(train):
    settings = replace(BUSY_MLP, optimizer=sf.nets.Adam(sf.nets.Cosine(0.01, floor=0.2)))
    first, longer = train(settings), train(replace(settings, epochs=4))
    assert train.steps("resumed") == [12]
    assert longer.metrics["log_loss"] < first.metrics["log_loss"]


def test_checkpoints_come_as_asked_and_a_damaged_one_is_passed_over(train, folder):
    wanted = train(SAMPLED, checkpoint_every=3)
    assert (train.steps("checkpointed"), list_steps(folder)) == ([0, 3, 6, 8], [3, 6, 8])
    newest = max(folder.iterdir())
    newest.write_bytes(newest.read_bytes()[:-200])
    with pytest.warns(sf.StampflowWarning, match=f"{newest.name} .* going back to step-0+6"):
        assert train(SAMPLED).fingerprint == wanted.fingerprint
    assert (train.steps("resumed"), list_steps(folder)) == ([6], [3, 6, 8])
    for path in folder.iterdir():
        path.write_bytes(b"")
    with pytest.raises(sf.ArchiveError, match="no other is sound"):
        train(SAMPLED)


@pytest.mark.parametrize("harm", ["damaged", "gone"])
def test_a_bad_file_amid_a_chain_costs_only_the_rounds_after_it(train, folder, harm):
    wanted = train(SAMPLED, checkpoint_every=2)
    (path,) = folder.glob("step-*04-*")
    path.unlink() if harm == "gone" else path.write_bytes(path.read_bytes()[:-200])
    with pytest.warns(sf.StampflowWarning, match=f"{path.name}.*{harm}.* going back to step-0+2"):
        assert train(SAMPLED).fingerprint == wanted.fingerprint
    assert (train.steps("resumed"), list_steps(folder)) == ([2], [2, 8])
    assert train(SAMPLED).fingerprint == wanted.fingerprint


def test_a_job_whose_old_checkpoints_are_tidied_away_writes_a_whole_one(train, folder):
    def tidy(step, _losses):
        if step == 5:
            min(folder.glob("step-*")).unlink()

    wanted = train(SAMPLED, checkpoint_every=1, callbacks=tidy)
    assert list_steps(folder) == [5, 6, 7, 8]
    assert train(SAMPLED).fingerprint == wanted.fingerprint
    assert train.steps("resumed") == [8]


def test_the_bytes_written_grow_with_the_rounds(train, folder, monkeypatch):
    sizes, encode = [], checkpoints.encode_archive

    def count(file, archive):
        encode(file, archive)
        sizes.append(file.tell())

    monkeypatch.setattr(checkpoints, "encode_archive", count)
    train(replace(SAMPLED, rounds=40), checkpoint_every=2)
    assert len(sizes) == 21
    assert sum(sizes[11:]) < 1.2 * sum(sizes[:11])


def test_a_network_keeps_its_newest_two(train, folder):
    train(BUSY_MLP, checkpoint_every=2)
    assert list_steps(folder) == [10, 12]


def test_an_error_in_a_callback_saves_the_last_commit(train, folder):
    with pytest.raises(ZeroDivisionError):
        train(SAMPLED, callbacks=lambda step, _losses: 1 / (5 - step) is None)
    assert list_steps(folder) == [0, 5]


def test_the_lock_is_of_a_kind_that_nfs_shares(train, folder, monkeypatch):
    """NFS passes a lock to its server only for a regular file, which must be open for writing."""
    flock, refused = fcntl.flock, []

    def flock_between_hosts(descriptor, operation):
        is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and is_writable:
            flock(descriptor, operation)

    def start_another(step, _losses):
        with pytest.raises(sf.SettingError, match="another job is using"):
            fit(TABLE, "grade", checkpoint_dir=folder)
        refused.append(step)

    monkeypatch.setattr(fcntl, "flock", flock_between_hosts)
    train(replace(SAMPLED, rounds=2), callbacks=start_another)
    assert refused == [1, 2]


def change(name, row, value):
    values = TABLE[name].to_pylist()
    values[row] = value
    return TABLE.set_column(TABLE.column_names.index(name), name, pa.array(values))


@pytest.mark.parametrize(
    ("settings", "keywords", "message"),
    [
        (replace(SAMPLED, max_depth=4), {}, "max_depth was 5, and is 4"),
        (replace(SAMPLED, rounds=7), {}, "has 8 rounds, and this job has only 7"),
        (
            SAMPLED,
            {"data": change("b", 17, 0.5)},
            "job: column 'b' of the training table has changed. Undo",
        ),
        (
            SAMPLED,
            {"data": change("w", 0, 2.0)},
            "job: the weight of the training table has changed",
        ),
        (SAMPLED, {"data": TABLE[::-1]}, "column 'a' of the training table has changed"),
        (SAMPLED, {"valid": VALID[1:]}, "rows of the validation table was 600, and is 599"),
        (SAMPLED, {"ignore": ["c"]}, "column 'c' of the training table is gone"),
        (BUSY_MLP, {}, "learning_rate was 0.1"),
    ],
)
def test_another_job_is_refused_by_its_difference(train, folder, settings, keywords, message):
    train(SAMPLED)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(sf.SettingError, match=message):
        train(settings, **keywords)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_job_that_learned_nothing_leaves_the_folder_to_its_correction(train, folder):
    with pytest.raises(sf.TrainingError, match="lower learning_rate"):
        train(replace(SAMPLED, learning_rate=1e200))
    assert list_steps(folder) == [0]
    assert train(SAMPLED).fingerprint == train(SAMPLED, checkpoint_dir=None).fingerprint
    assert list_steps(folder) == [0, 8]


@pytest.mark.parametrize(
    ("location", "message"),
    [("", "is empty"), ("s4://key:hush@bucket/a", "use s4"), ("s4://key:hush@a b/c", "use s4")],
)
def test_a_wrong_folder_is_refused_without_its_credentials(train, location, message):
    with pytest.raises(sf.SettingError, match=message) as caught:
        train(SAMPLED, checkpoint_dir=location)
    assert "hush" not in str(caught.value)


def test_the_same_rows_in_other_files_are_the_same_data(train, tmp_path):
    train(SAMPLED)
    write(TABLE[:100], tmp_path / "data" / "1.csv")
    write(TABLE[100:], tmp_path / "data" / "2.parquet")
    train(SAMPLED, tmp_path / "data", workers=2)
    assert train.steps("resumed") == [8]


def test_a_full_disk_costs_neither_the_model_nor_the_last_checkpoint(train, folder, monkeypatch):
    train(replace(SAMPLED, rounds=4))

    def fill_up(file, archive):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("stampflow.cluster.checkpoints.encode_archive", fill_up)
        with pytest.warns(sf.StampflowWarning, match="No space.* step 4"):
            model = train(SAMPLED)
    assert list_steps(folder) == [0, 4]
    assert train(SAMPLED).fingerprint == model.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize(("blow", "status"), [("SIGTERM", 143), ("SIGINT", 130), ("SIGKILL", -9)])
def test_the_same_command_goes_on_after_a_signal(tmp_path, folder, blow, status):
    data, log = write(TABLE, tmp_path / "t.csv"), tmp_path / "log"
    flags = ["--label", "grade", "--out", tmp_path / "m", "--checkpoint-dir", folder, "--log", log]
    flags += ["--rounds", "1000000", "--max-depth", "1"] + ["--checkpoint-every", "9"] * (
        status < 0
    )
    with subprocess.Popen([sys.executable, "-m", "stampflow", "train", data, *flags]) as job:
        try:
            wait_until(lambda: log.exists() and log.read_text().count("committed") > 2, 200)
            with pytest.raises(sf.SettingError, match="another job is using"):
                fit(data, "grade", checkpoint_dir=folder)
            job.send_signal(getattr(signal, blow))
            assert job.wait(60) == status
        finally:
            job.kill()
    step = max(int(path.name.split("-")[1]) for path in folder.glob("step-*"))
    events = list(map(json.loads, log.read_text().split("\n")[:-1]))
    assert (
        step >= max(e["step"] for e in events if e["event"] == "committed") - 9 * (status < 0) > -1
    )
    settings = sf.BoostedTrees(rounds=step + 2, max_depth=1)
    assert (
        fit(data, "grade", settings, checkpoint_dir=folder).fingerprint
        == fit(data, "grade", settings).fingerprint
    )


@pytest.mark.parametrize(
    ("name", "step", "settings"),
    [
        ("trees-checkpoint-v1", 3, replace(SAMPLED, max_depth=2)),
        ("trees-checkpoint-v2", 3, replace(SAMPLED, max_depth=2)),
        (
            "network-checkpoint-v1",
            6,
            replace(BUSY_MLP, hidden=(4,), epochs=3, optimizer=sf.nets.Adam()),
        ),
    ],
)
def test_a_checkpoint_of_each_format_resumes(train, folder, name, step, settings):
    shutil.copytree(REPOSITORY / "tests" / "saved" / name, folder)
    model = train(settings)
    assert train.steps("resumed") == [step]
    assert model.metrics == pytest.approx(train(settings, checkpoint_dir=None).metrics, 1e-4)


def test_a_checkpoint_from_before_a_setting_was_added_resumes_at_its_default(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(sf.BoostedTrees):
        novelty: int = setting(3, None, "A setting of a later version.")

    table = for_label(make_table(300), "high")
    fit(table, "high", sf.BoostedTrees(rounds=2), checkpoint_dir=tmp_path)
    with pytest.raises(sf.SettingError, match="novelty was None, and is 4"):
        fit(table, "high", Later(rounds=4, novelty=4), checkpoint_dir=tmp_path)
    resumed = fit(table, "high", Later(rounds=4), checkpoint_dir=tmp_path, log=tmp_path / "log")
    assert '"resumed"' in (tmp_path / "log").read_text()
    assert resumed.fingerprint == fit(table, "high", sf.BoostedTrees(rounds=4)).fingerprint
