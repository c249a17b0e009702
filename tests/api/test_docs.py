"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import shlex
from dataclasses import replace

import numpy as np
import pytest

import stampflow as sf
from support import REPOSITORY, fit, for_label, make_table, run_python, write

EXAMPLES = REPOSITORY / "examples"
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


MANUAL = "".join(page.read_text() for page in PAGES)
#: A shell block that has only these commands needs no more than the tables.
LOCAL_COMMANDS = re.compile(r"(stampflow (train|cv|plan|predict|evaluate|inspect|export) .*\n)+")


def write_inputs(folder):
    """Write small stand-ins for the files that the examples read."""
    for seed, path in enumerate(["flights/1.csv", "flights/2.parquet", "held-out.csv"]):
        table = for_label(make_table(500, seed), "high")
        table = table.rename_columns({"high": "late", "count": "distance"})
        table = table.append_column("carrier", table["city"].fill_null("other"))
        write(table, folder / path)
    write(table.drop_columns("late"), folder / "tomorrow.csv")
    (folder / "job.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", MANUAL)[1])

    symbols = runpy.run_path(REPOSITORY / "tests" / "graph" / "test_mxnet.py")
    params = runpy.run_path(REPOSITORY / "tests" / "graph" / "test_mxnet_params.py")
    layer = symbols["node"]("FullyConnected", "fc", 0, 1, num_hidden=2, no_bias=True)
    symbol = symbols["dump"](symbols["var"]("data"), symbols["var"]("w"), layer)
    weight = params["record"](np.ones((2, 3 * 224 * 224), "float32"))
    (folder / "resnet-symbol.json").write_text(symbol)
    (folder / "resnet-0000.params").write_bytes(params["pack"]([weight], [b"arg:w"]))


def list_examples():
    """Yield the manual's blocks of Python and of local commands, in order, each as a program."""
    for language, block in re.findall(r"(?s)```(\w+)\n(.*?)```", MANUAL):
        if language == "python":
            yield block
        elif language == "sh" and LOCAL_COMMANDS.fullmatch(block):
            for line in block.splitlines():
                call = f"app({shlex.split(line)[1:]}, standalone_mode=False)"
                yield f"from stampflow.cli.app import app\nassert not {call}"
    for name in ("flights.py", "custom_op.py", "tree_from_tasks.py"):
        yield (EXAMPLES / name).read_text()


@pytest.mark.slow
def test_the_examples_run(tmp_path):
    write_inputs(tmp_path)
    # An outer cluster keeps one private Ray alive for them all, which saves starting each its own.
    program = f"""
import stampflow
with stampflow.Cluster(1):
    for example in {list(list_examples())!r}:
        exec(example, {{"__name__": "__main__"}})
"""
    assert "log_loss" in run_python("-c", program, cwd=tmp_path).stdout
    for name in ("trees.stampflow", "auto.stampflow", "predictions.csv", "late.html", "late.onnx"):
        assert (tmp_path / name).exists()


def test_the_commands_that_are_shown_have_those_flags():
    public = set((REPOSITORY / "tests" / "public.txt").read_text().splitlines())
    blocks = "".join(re.findall(r"(?s)```(?:sh|text|yaml)\n(.*?)```", MANUAL))
    pattern = r"(?<![.\w])stampflow (?:submit )?((?:cluster |job )?[a-z]+)([^|#\n]*)"
    commands = re.findall(pattern, blocks)
    assert len(commands) > 30
    for command, rest in commands:
        assert f"stampflow {command}" in public
        for flag in re.findall(r"--[\w-]+", rest):
            assert f"stampflow {command} {flag}" in public


def test_the_api_reference_has_every_class_and_function():
    shown = re.findall(r"(?m)^::: stampflow\.(\w+)$", MANUAL)
    assert set(sf.__all__) - set(shown) == {"__version__"}


def test_links_lead_to_pages_and_headings():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target).read_text() if target else page.read_text()
            titles = re.findall(r"(?m)^#+ (.*)", text.lower())
            headings = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
            assert not anchor or anchor in headings, f"{page.name}: {target}#{anchor}"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:in the validation table")
def test_the_wide_and_deep_example_learns():
    metrics = runpy.run_path(EXAMPLES / "wide_and_deep.py", run_name="__main__")["model"].metrics
    assert metrics["auc"] > 0.78


@pytest.mark.slow
@pytest.mark.parametrize(("name", "accuracy"), [("mlp", 0.82), ("cnn", 0.82)])
def test_the_fashion_mnist_examples_learn_from_a_part_of_the_data(name, accuracy):
    example = runpy.run_path(EXAMPLES / "fashion_mnist.py")
    if not example["FOLDER"].exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    training, test = example["read"]("train")[:10_000], example["read"]("t10k")[:2000]
    model = fit(training, "label", replace(example[name], epochs=2), valid=test)
    assert model.metrics["accuracy"] > accuracy


def test_the_charts_show_the_tables_beside_them():
    charts = runpy.run_path(REPOSITORY / "scripts" / "benchmarks" / "charts.py")["render_charts"]()
    assert set(charts) == set((REPOSITORY / "docs" / "charts").iterdir())
    for path, chart in charts.items():
        assert path.read_text() == chart, "run scripts/benchmarks/charts.py"
