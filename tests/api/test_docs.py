"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
from dataclasses import replace

import pytest

from support import REPOSITORY, fit, for_label, make_table, run_python, write

EXAMPLES = REPOSITORY / "examples"
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


@pytest.mark.slow
def test_the_examples_run(tmp_path):
    for seed, path in enumerate(["flights/1.csv", "flights/2.parquet", "held-out.csv"]):
        table = for_label(make_table(500, seed), "high").rename_columns({"high": "late"})
        write(table.append_column("carrier", table["city"].fill_null("other")), tmp_path / path)
    examples = re.findall(r"(?s)```python\n(.*?)```", "".join(p.read_text() for p in PAGES))
    examples += [
        (EXAMPLES / name).read_text()
        for name in ("flights.py", "custom_op.py", "tree_from_tasks.py")
    ]
    assert len(examples) >= 6
    # An outer cluster keeps one private Ray alive for them all, which saves starting each its own.
    program = f"""
import stampflow
with stampflow.Cluster(1):
    for example in {examples!r}:
        exec(example, {{"__name__": "__main__"}})
"""
    assert "log_loss" in run_python("-c", program, cwd=tmp_path).stdout
    assert (tmp_path / "late.stampflow").exists()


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
