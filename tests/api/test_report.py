"""The HTML page, and TensorBoard's logs."""

import dataclasses
import json
import struct
import sys
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
from sklearn import metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stampflow as sf
from stampflow.report.charts import chart_style
from stampflow.report.diagnostics import roc_curve
from stampflow.report.timeline import draw_timeline
from support import BUSY_MLP, SAMPLED, fit, for_label, make_table, run_python

TABLE = make_table(600)
HOSTILE = '<script>alert("&")</script>$\\x$東'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize(
    ("label", "settings", "charts"),
    [
        ("high", SAMPLED, {"Learning curve: log_loss", "Share of the gain", "ROC", "Calibration"}),
        ("value", SAMPLED, {"Learning curve: rmse", "Residuals of value"}),
        ("value", dataclasses.replace(SAMPLED, objective="quantile"), {"Coverage"}),
        ("grade", BUSY_MLP, {"Learning curve: log_loss", "ROC", "low", "mid", "top"}),
    ],
)
def test_a_report_has_its_charts_and_changes_no_model(tmp_path, label, settings, charts):
    table, holdout = for_label(TABLE, label), {"valid_fraction": 0.3}
    model = fit(table, label, settings, workers=2, report=tmp_path / "r.html", **holdout)
    assert model.fingerprint == fit(table, label, settings, **holdout).fingerprint
    texts = Page((tmp_path / "r.html").read_text()).texts
    assert charts | {"Timeline", "worker 1", "city"} <= set(texts)
    assert all(f"{value:.5g}" in texts for value in model.metrics.values())


def test_names_and_values_are_only_ever_text(tmp_path):
    table = {
        HOSTILE: TABLE["value"],
        "</title><img src=x>": np.where(TABLE["high"], HOSTILE, '"><'),
    }
    fit(table, "</title><img src=x>", report=tmp_path / "r.html")
    page = Page((tmp_path / "r.html").read_text())
    assert HOSTILE in page.texts
    assert not page.tags & {"script", "img", "link", "iframe", "a"}
    assert not page.attributes & {"src", "href"}


def test_roc_is_scikit_learns():
    rng = np.random.default_rng(0)
    scores, is_positive, weights = (
        rng.integers(0, 9, 200) / 9,
        rng.random(200) < 0.3,
        rng.random(200),
    )
    expected = metrics.roc_curve(
        is_positive, scores, sample_weight=weights, drop_intermediate=False
    )
    np.testing.assert_allclose(roc_curve(scores, is_positive, weights), expected[:2])


def test_the_timeline_shows_waits_and_recoveries():
    events = [
        *({"event": "worker_started", "time": 0, "rank": rank} for rank in range(2)),
        {"event": "timed", "time": 2, "running_s": [1, 1], "waiting_s": [0.25, 0]},
        {"event": "worker_lost", "time": 3, "rank": 1, "reason": "<it died>"},
        {"event": "recovered", "time": 5, "workers": 2, "seconds": 2},
    ]
    shown = {"computed for 0.750 s", "waited for 0.250 s", "<it died>", "recovered in 2.00 s"}
    with chart_style():
        assert shown <= set(Page(draw_timeline(events)).texts)


def test_a_report_that_cannot_be_written_is_refused_before_training(tmp_path):
    with pytest.raises(sf.SettingError, match="there is no folder"):
        fit(TABLE, "high", report=tmp_path / "nowhere" / "r.html")


def test_a_missing_extra_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(sf.SettingError, match=r"pip install .*\[report\]"):
        fit(TABLE, "high", report=tmp_path / "r.html", log=tmp_path / "log")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error")
def test_a_report_neither_follows_nor_changes_the_users_matplotlib(tmp_path):
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        before = matplotlib.rcParams.copy()
        fit({"東京": TABLE["value"], "$y$": TABLE["b"]}, "$y$", report=tmp_path / "r.html")
        assert dict.__eq__(matplotlib.rcParams, before)
    assert {"prediction", "東京", "Residuals of $y$"} <= set(
        Page((tmp_path / "r.html").read_text()).texts
    )


@pytest.mark.slow
def test_the_libraries_are_imported_only_when_used_and_pyplot_never(tmp_path):
    program = """
import sys
from support import fit, make_table
fit(make_table(100), "high")
assert not {"matplotlib", "tensorboardX"} & set(sys.modules)
fit(make_table(100), "high", report="r.html", tensorboard="run")
assert "matplotlib.pyplot" not in sys.modules
"""
    run_python("-c", program, cwd=tmp_path)


def test_a_full_disk_ends_tensorboards_log_and_not_the_job(tmp_path, monkeypatch):
    def fail(_writer):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tensorboardX.event_file_writer.EventsWriter.flush", fail)
    with pytest.warns(sf.StampflowWarning, match="log ends here.*No space"):
        model = fit(TABLE, "high", tensorboard=tmp_path / "run")
    assert model.fingerprint == fit(TABLE, "high").fingerprint


def test_tensorboard_reads_the_learning_curves(tmp_path):
    table, valid = (for_label(rows, "high") for rows in (TABLE, make_table(300, 1)))
    fit(table, "high", valid=valid, tensorboard=tmp_path / "run", log=tmp_path / "log")
    points = EventAccumulator(str(tmp_path / "run")).Reload().Scalars("log_loss/valid")
    assert [point.step for point in points] == list(range(1, 9))
    three = fit(table, "high", dataclasses.replace(SAMPLED, rounds=3)).evaluate(valid)["log_loss"]
    assert struct.pack("f", points[2].value) == struct.pack("f", three)
    events = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert sum(event["event"] == "measured" for event in events) == 16
