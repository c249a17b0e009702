"""MLflow, shap, Optuna, Ray Tune and Ray Serve, each with the real package."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import stampflow as sf
from stampflow.trees.binning import dataset
from support import REPOSITORY, fit, for_label, make_table, run_python, write

EXAMPLES = REPOSITORY / "examples"
ISOLATE = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
TABLE = for_label(make_table(600), "high")
ROWS = TABLE.drop_columns("high")[:5].to_pylist()


@pytest.fixture
def flights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, path in enumerate(["flights/1.parquet", "held-out.csv"]):
        table = for_label(make_table(1000, seed), "high").rename_columns({"high": "late"})
        write(table, tmp_path / path)


def run_isolated(folder, *command):
    """Run a command with only loopback and a home of its own. What it starts ends with it."""
    if not shutil.which("ip") or subprocess.run([*ISOLATE, "true"], capture_output=True).returncode:
        pytest.skip("needs ip, and network namespaces")
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks which cloud it is on.
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {"HOME": str(folder), "PATH": path, "RAY_USAGE_STATS_ENABLED": "0"}
    inside = ["sh", "-c", 'ip link set lo up && "$@"', "-", *command]
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short_path:
        env = os.environ | env | {"RAY_TMPDIR": short_path}
        options = {"capture_output": True, "text": True, "timeout": 250}
        done = subprocess.run([*ISOLATE, *inside], cwd=folder, env=env, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


ASKING = """
import json, subprocess, sys, time, requests
command, url, bodies = json.loads(sys.argv[1])
server, deadline = subprocess.Popen(command, stdout=sys.stderr), time.monotonic() + 200
while True:
    try:
        if requests.post(url, json=bodies[0], timeout=60).status_code not in (404, 503):
            break
    except requests.ConnectionError:
        pass
    assert server.poll() is None and time.monotonic() < deadline
    time.sleep(0.5)
answers = [requests.post(url, json=body, timeout=60) for body in bodies]
print(json.dumps([[answer.status_code, answer.json()] for answer in answers]))
"""


def ask_server(folder, command, url, bodies):
    """Start a server, and return its status and its answer for each body."""
    arguments = json.dumps([command, url, bodies])
    return json.loads(run_isolated(folder, sys.executable, "-c", ASKING, arguments))


@pytest.mark.slow
def test_mlflow_logs_loads_and_serves(tmp_path, monkeypatch):
    import mlflow

    from stampflow.integrations.mlflow import MLflowCallback, load_model, log_model, save_model

    monkeypatch.chdir(tmp_path)
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    with mlflow.start_run() as run:
        valid = {"may (all)": TABLE[:200], "june": TABLE[200:]}
        model = fit(TABLE, "high", valid=valid, callbacks=MLflowCallback())
        logged = log_model(model, registered_model_name="high", input_example=TABLE[:2].to_pandas())
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "log_loss")
    assert [(m.step, m.value) for m in history] == [
        *enumerate(model.history["june"]["log_loss"], 1)
    ]
    assert mlflow.get_logged_model(logged.model_id).params["max_depth"] == "5"
    assert load_model("models:/high/1").fingerprint == model.fingerprint
    served = mlflow.pyfunc.load_model(logged.model_uri)
    np.testing.assert_array_equal(served.predict(TABLE.to_pandas()), model.predict(TABLE))
    with pytest.raises(sf.SettingError, match="method"):
        save_model(model, "unused", method="save")

    save_model(model, "saved", method="predict_proba")
    assert load_model("saved").fingerprint == model.fingerprint
    path = str(write(TABLE, tmp_path / "secret.csv"))
    with pytest.raises(mlflow.MlflowException, match="not a path"):
        mlflow.pyfunc.load_model("saved").predict(path)
    command = ["mlflow", "models", "serve", "-m", "saved", "--env-manager", "local"]
    bodies = [{"dataframe_records": ROWS}, {"dataframe_records": [{"a": 1}]}, {"inputs": [path]}]
    good, lacking, by_path = ask_server(
        tmp_path, command, "http://127.0.0.1:5000/invocations", bodies
    )
    assert good == [200, {"predictions": model.predict_proba(ROWS).tolist()}]
    assert lacking[0] == by_path[0] == 400
    assert "'b'" in lacking[1]["message"]


@pytest.mark.slow
def test_the_example_of_ray_serve(tmp_path):
    (model := fit(TABLE, "high")).save(tmp_path / "model")
    command = ["serve", "run", "--app-dir", str(EXAMPLES), "ray_serve:build", "path=model"]
    bodies = [ROWS, ROWS[0], {"a": 1}, str(write(TABLE, tmp_path / "secret.csv"))]
    several, one, lacking, by_path = ask_server(tmp_path, command, "http://127.0.0.1:8000", bodies)
    expected = model.predict_proba(ROWS).tolist()
    assert several == [200, {"classes": [False, True], "probabilities": expected}]
    assert one[1]["probabilities"] == expected[:1]
    assert lacking[0] == by_path[0] == 400


@pytest.mark.slow
@pytest.mark.usefixtures("flights")
def test_the_example_of_optuna_prunes_and_bins_once(monkeypatch):
    calls, bin_shard = [], dataset.bin_shard
    monkeypatch.setattr(dataset, "bin_shard", lambda *given: calls.append(1) or bin_shard(*given))
    study = runpy.run_path(EXAMPLES / "tune_optuna.py")["study"]
    assert len(calls) == 2
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    best = sf.BoostedTrees(early_stopping=10, **study.best_params)
    assert (
        fit("flights", "late", best, valid="held-out.csv").metrics["log_loss"] == study.best_value
    )


TUNING = """
import json, runpy, sys, ray
ray.init(num_cpus=1, include_dashboard=False)
results = runpy.run_path(sys.argv[1], run_name="__main__")["results"]
trials = [[r.config, r.metrics["log_loss"], r.metrics["fits_of_this_actor"]] for r in results]
open("trials.json", "w").write(json.dumps(trials))
"""


@pytest.mark.slow
@pytest.mark.usefixtures("flights")
def test_the_example_of_ray_tune_keeps_its_datasets(tmp_path):
    run_isolated(tmp_path, sys.executable, "-c", TUNING, EXAMPLES / "tune_ray.py")
    trials = json.loads((tmp_path / "trials.json").read_text())
    assert sorted(n_fits for _, _, n_fits in trials) == list(range(1, 9))
    trees = sf.BoostedTrees(early_stopping=10, **trials[-1][0])
    assert fit("flights", "late", trees, valid="held-out.csv").metrics["log_loss"] == trials[-1][1]


@pytest.mark.slow
@pytest.mark.parametrize("label", ["high", "grade"])
def test_shap_plots_an_explanation(label):
    import matplotlib.pyplot as plt
    import shap

    from stampflow.integrations.shap import explain

    table = for_label(make_table(300), label)
    model = fit(table, label)
    whole = explain(model, table)
    np.testing.assert_allclose(whole.values.sum(1) + whole.base_values, model.predict_raw(table))
    one = whole if label == "high" else whole[:, :, "top"]
    frame = table.to_pandas()[model.features]
    shares = model.explain(table)[:, :-1] if label == "high" else model.explain(table)[:, 2, :-1]
    np.testing.assert_array_equal(one.values, shares)
    for draw, expected in [
        (lambda: shap.summary_plot(shares, frame, show=False), "city"),
        (lambda: shap.summary_plot(one, show=False), "city"),
        (lambda: shap.plots.beeswarm(one, show=False), "city"),
        (lambda: shap.plots.bar(one, show=False), "city"),
        (lambda: shap.plots.waterfall(one[0], show=False), table["city"][0].as_py()),
        (lambda: shap.plots.scatter(one[:, "b"], show=False), "b"),
    ]:
        draw()
        assert any(expected in text.get_text() for text in plt.gcf().findobj(plt.Text))
        plt.close("all")


@pytest.mark.parametrize("settings", [sf.BoostedTrees(rounds=3), sf.MLP(hidden=(4,), epochs=1)])
def test_a_notebooks_summary_keeps_names_as_text(settings):
    table = TABLE.rename_columns({"city": "<script>city", "high": "<b>"})
    model, tags, texts = fit(table, "<b>", settings), set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(model._repr_html_())
    assert tags == {"div", "table", "caption", "tr", "th", "td"}
    assert {"<b>", "600", f"{model.metrics['auc']:.6g}", model.fingerprint[:16]} <= set(texts)
    assert ("<script>city" in texts) == (settings.family == "trees")


@pytest.mark.slow
def test_the_readmes_commands_run_as_pasted(tmp_path):
    blocks = re.findall(r"(?s)```sh\n(stampflow .*?)```", (REPOSITORY / "README.md").read_text())
    run_isolated(tmp_path, "sh", "-ec", "".join(blocks))
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 201
    assert sf.load(tmp_path / "late.stampflow").metrics["auc"] > 0.7
    again = run_python("-m", "stampflow", "demo", "--save", tmp_path, check=False)
    assert (again.returncode, "exists already" in again.stderr) == (2, True)
