"""The manual's examples run, and its links lead somewhere."""

import re

from support import REPOSITORY, for_label, make_table, run_python, write

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def test_the_examples_run(tmp_path):
    for seed, path in enumerate(["flights/1.csv", "flights/2.parquet", "held-out.csv"]):
        table = for_label(make_table(500, seed), "high").rename_columns({"high": "late"})
        write(table, tmp_path / path)
    examples = re.findall(r"(?s)```python\n(.*?)```", "".join(p.read_text() for p in PAGES))
    examples += [path.read_text() for path in (REPOSITORY / "examples").glob("*.py")]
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
            headings = [h.lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", text)]
            assert not anchor or anchor in headings, f"{page.name}: {target}#{anchor}"
