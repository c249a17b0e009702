import dataclasses
import inspect
import json
import sys
import warnings

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

import stampflow as sf
from stampflow.cli import app as cli
from stampflow.cli import training_commands
from support import BUSY_MLP, REPOSITORY, SAMPLED, fit, for_label, make_table, run_python, write

TABLE, VALID = (for_label(make_table(900, seed), "grade", weighted=True) for seed in (0, 1))
TRAIN = "train t.csv --label grade --out m --rounds 8 --max-depth 5"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    write(TABLE, tmp_path / "t.csv")
    write(VALID, tmp_path / "v.parquet")

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["stampflow", *line.split()])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        printed = capsys.readouterr()
        assert caught.value.code == status, printed.err
        return printed

    return run


def test_train_evaluate_predict_and_inspect(run, tmp_path):
    flags = "--subsample 0.7 --colsample 0.7 --seed 3 --weight w --ignore c --categorical count"
    printed = run(f"{TRAIN} {flags} --valid v.parquet --json --log log")
    result = json.loads(printed.out)
    model = fit(TABLE, "grade", SAMPLED, weight="w", ignore=["c"], categorical=["count"])
    assert (result["fingerprint"], result["rows"], result["recoveries"]) == (
        model.fingerprint,
        900,
        0,
    )
    assert result["seconds"] > 0
    assert (
        result["metrics"]
        == model.evaluate(VALID)
        == json.loads(run("evaluate m v.parquet --json").out)
    )
    assert f"round 8/8: valid log_loss {result['metrics']['log_loss']:.6g}" in printed.err

    log = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert (log[0]["event"], log[-1]["event"]) == ("worker_started", "finished")
    assert {"time", "rank", "host", "pid"} <= log[0].keys()
    steps = [entry["step"] for entry in log if entry["event"] == "committed"]
    assert steps == sorted(set(steps))
    assert steps[-1] == 8

    for out, read in (("p.csv", pyarrow.csv.read_csv), ("p.parquet", pyarrow.parquet.read_table)):
        run(f"predict m v.parquet --out {out}")
        assert read(out)["prediction"].to_pylist() == model.predict(VALID).tolist()
        np.testing.assert_array_equal(
            read(out)["probability_top"], model.predict_proba(VALID)[:, 2]
        )
    assert json.loads(run("inspect m --json").out) == sf.load("m").inspect()
    assert model.fingerprint in run("inspect m").out


def test_an_undefined_metric_is_null_in_json(run, tmp_path):
    run(TRAIN)
    write(VALID[:1], tmp_path / "one.csv")
    assert json.loads(run("evaluate m one.csv --json").out)["auc"] is None


def test_a_terminal_gets_a_bar_with_the_metric_and_quiet_gets_nothing(run, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    errors = run(TRAIN).err
    assert all(part in errors for part in ("━", "8/8", "train log_loss", "0:00:"))
    assert run(f"{TRAIN} --quiet").err == ""


def test_every_keyword_is_a_flag_with_the_same_default():
    flags = inspect.signature(training_commands.train).parameters
    for field in (*dataclasses.fields(sf.BoostedTrees), *dataclasses.fields(sf.MLP)):
        shown = flags[field.name].annotation.__metadata__[0].show_default
        is_plain = isinstance(field.default, int | float | str) and field.default is not False
        assert flags[field.name].default is None
        assert not is_plain or shown.startswith(str(field.default))
    assert inspect.signature(sf.train).parameters.keys() - flags.keys() == {"cluster", "callbacks"}
    assert inspect.signature(sf.Cluster).parameters.keys() <= flags.keys()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train t.csv --label grad --out m", 1, "no column 'grad'; did you mean 'grade'?"),
        ("train u.csv --label grade --out m", 1, "no file or folder u.csv"),
        ("train t.csv --label grade --out nowhere/m", 2, "there is no folder nowhere"),
        ("train t.csv --label grade --out t.csv", 2, "also uses it for something else"),
        ("train . --label grade --out t.csv", 2, "also uses it for something else"),
        (f"{TRAIN} --subsample 2", 2, "subsample must be"),
        (f"{TRAIN} --model forest", 2, "no model 'forest'"),
        (f"{TRAIN} --address 127.0.0.1:1", 2, "--address needs --workers"),
        (f"{TRAIN} --min-workers 2", 2, "--min-workers needs --workers"),
        (f"{TRAIN} --monotone a=1 --monotone a=-1", 2, "once for each name"),
        ("inspect t.csv", 1, "t.csv is not a Stampflow model"),
        ("evaluate m t.csv", 1, "cannot read m"),
        (f"{TRAIN} --date-order dym", 2, "there is no date_order 'dym'"),
        (f"{TRAIN} --valid-fraction 2", 2, "valid_fraction must be"),
        (f"{TRAIN} --report t.csv", 2, "also uses it for something else"),
        (f"{TRAIN} --config job.toml", 2, "cannot read job.toml"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(run, tmp_path, line, status, message):
    printed = run(line, status)
    assert printed.out == ""
    assert printed.err.startswith("error: ")
    assert message in printed.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["t.csv", "v.parquet"]


def test_a_misspelt_flag_or_command_gets_a_suggestion(run):
    assert "--max-depth" in run("train t.csv --label grade --max-dept 3", 2).err
    assert "predict" in run("perdict", 2).err


def test_a_fault_of_ours_has_a_traceback_and_a_code_of_its_own(run, monkeypatch):
    monkeypatch.setattr("stampflow.training.train", lambda *_, **__: 1 / 0)
    assert "Traceback" in run(TRAIN, 4).err


def test_help_loads_no_heavy_library():
    done = run_python("-X", "importtime", "-m", "stampflow", "train", "--help")
    assert "--date-order" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "numba", "pyarrow", "ray"}


def test_a_config_gives_flags_and_flags_override_it(run, tmp_path):
    (tmp_path / "job.toml").write_text(
        """
        data = "t.csv"
        label = "grade"
        out = "m"
        rounds = 50
        max-depth = 3
        subsample = 1
        ignore = ["c", "w"]
        missing = []
        valid_fraction = 0.25
        interactions = [["a", "b"], ["count", "city"]]
        class_weight = { top = 2 }
        json = true
        """
    )
    groups = [["a", "b"], ["count", "city"]]
    trees = sf.BoostedTrees(rounds=2, max_depth=3, interactions=groups, class_weight={"top": 2})
    wanted = fit(TABLE, "grade", trees, ignore=["c", "w"], valid_fraction=0.25)
    result = json.loads(run("train --config job.toml --rounds 2").out)
    assert (result["fingerprint"], result["metrics"]) == (wanted.fingerprint, wanted.metrics)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_dept = 3", "job.toml: there is no key 'max_dept'; did you mean 'max_depth'?"),
        ("rounds = 2.5", "rounds takes a whole number, not 2.5"),
        ("quiet = 'no'", "quiet takes true or false"),
        ("weight = ['a', 'b']", "weight takes a string or a number"),
        ("[trees]\nrounds = 3", "take out the line [trees]"),
        ("max_bins = 9\nmax-bins = 8", "max_bins is given twice"),
        ("label = grade", "is not TOML: Invalid value (at line 1"),
    ],
)
def test_a_bad_config(run, tmp_path, text, message):
    (tmp_path / "job.toml").write_text(text)
    assert message in run(f"{TRAIN} --config job.toml", 2).err


def test_flags_settle_a_reading_and_the_run_gives_an_account_of_it(run, tmp_path):
    rows = "".join(f"1,{i:03};0{i % 9 + 1}/02/2024;{i % 2}\n" for i in range(20))
    (tmp_path / "de.csv").write_text(rows)
    line = "train de.csv --valid de.csv --names x,day,y --label y --out m --rounds 1"
    assert "--date-order" in run(line, 1).err
    assert "--decimal" in run(f"{line} --date-order dmy", 1).err
    printed = run(f"{line} --decimal , --date-order dmy --log log --report r.html --tensorboard tb")
    assert "x: decimal comma" in printed.err
    events = map(json.loads, (tmp_path / "log").read_text().splitlines())
    columns = next(event for event in events if event["event"] == "columns")["columns"]
    assert columns[2] == {"name": "day", "role": "feature", "kind": "time", "notes": ["day first"]}
    assert "day first" in (tmp_path / "r.html").read_text()
    assert list((tmp_path / "tb").glob("events.out.tfevents.*"))


@pytest.mark.slow
def test_the_demo_trains_the_same_model_twice_though_it_kills_a_worker():
    done = run_python("-m", "stampflow", "demo")
    pid = done.stderr.partition("Killed worker 1 (pid ")[2].partition(")")[0]
    assert f"Going back to the last commit, since worker 1 (pid {pid} on" in done.stderr
    assert "raylet" not in done.stdout + done.stderr
    assert "constant column" not in done.stderr
    lines = done.stdout.splitlines()
    alone, on_ray = (next(x for x in lines if x.startswith(n)).split() for n in ("one", "2 Ray"))
    assert alone[-1] == on_ray[-1]
    assert float(alone[-3]) == float(on_ray[-3]) > 0.788


def test_flags_make_a_network_and_plan_shows_it(run):
    flags = (
        "t.csv --label grade --weight w --model mlp --hidden 16,8 --dropout 0.1 --batch-norm "
        "--clip-norm 0.5 --epochs 2 --batch-size 100 --micro-batches 5 --optimizer adamw "
        "--learning-rate 0.01 --decay cosine --warmup-steps 3 --out m"
    )
    result = json.loads(run(f"train {flags} --json").out)
    assert sf.load("m").settings == BUSY_MLP
    assert result["fingerprint"] == fit(TABLE, "grade", BUSY_MLP, weight="w").fingerprint
    assert result["steps"] == 18
    assert "hidden1_weight=[8, 16]" in run("inspect m").out

    plan = json.loads(run(f"plan {flags} --workers 4 --stages 2 --json").out)
    assert (
        sum(stage["parameters"] for stage in plan["stages"]) == sf.load("m").inspect()["parameters"]
    )
    assert [worker["schedule"] for worker in plan["workers"]][2] == "F2 F3 B2 F4 B3 B4"
    printed = run(f"plan {flags} --workers 2 --stages 2 --schedule gpipe").out
    for part in ("stage 1: ", "Memory", "Sent per step", "F3 F4 B0 B1"):
        assert part in printed


def test_a_network_takes_quantiles_and_a_loss_from_a_file(run, tmp_path):
    write(for_label(make_table(300), "value"), tmp_path / "r.csv")
    (tmp_path / "mine.py").write_text("def square(label, score): return (score - label) ** 2")
    train = "train r.csv --label value --out m --model mlp --hidden 4 --epochs 1 --objective"
    run(f"{train} quantile --quantiles 0.1,0.9")
    assert sf.load("m").settings.quantiles == (0.1, 0.9)
    assert sf.load("m").predict("r.csv").shape == (300, 2)
    assert json.loads(run(f"{train} mine.py:square --json").out)["objective"] == "custom"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model mlp --max-depth 3", "MLP has no use for --max-depth"),
        ("--epochs 3", "BoostedTrees has no use for --epochs"),
        ("--model mlp --momentum 0.9", "Adam has no use for --momentum"),
        ("--model mlp --decay step", "needs --decay-epochs"),
        ("--model mlp --hidden 8x8", "as in 256,128"),
        ("--model absent.py:net", "cannot read absent.py"),
        ("--model mine.py:nett", "did you mean 'net'"),
        ("--model mine.py:net", "must be settings"),
        ("--model broken.py:net", 'broken.py", line 1'),
    ],
)
def test_flags_that_do_not_fit_the_model(run, tmp_path, flags, message):
    (tmp_path / "mine.py").write_text("net = 3")
    (tmp_path / "broken.py").write_text("1 / 0")
    assert message in run(f"train t.csv --label grade --out m {flags}", 2).err


@pytest.mark.slow
def test_a_model_with_a_custom_op_trains_on_workers_and_needs_its_file_later(run, tmp_path):
    def command(line, **options):
        return run_python("-m", "stampflow", *line.split(), cwd=tmp_path, **options)

    example = REPOSITORY / "examples" / "custom_op.py"
    train = f"train t.csv --label grade --model {example}:network --epochs 2 --out m --json"
    on_workers = json.loads(command(f"{train} --workers 2").stdout)
    refused = command("inspect m", check=False).stderr
    assert "no op named 'softsign'" in refused
    assert "--ops FILE.py" in refused
    assert (
        json.loads(command(f"evaluate m t.csv --json --ops {example}").stdout)
        == on_workers["metrics"]
    )
