"""Draw the charts of docs/benchmarks.md, each from the ratios in the table that follows it."""

import io
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from stampflow.report.charts import COLOURS, chart_style

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def read_ratios(table):
    """Return, for each row's name, the ratio under each column that has one."""
    headers, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table)
    return {
        row[0]: {
            header.replace("`", ""): float(ratio[1])
            for header, cell in zip(headers, row, strict=True)
            if (ratio := re.search(r"\(([\d.]+)x\)", cell))
        }
        for row in rows
    }


def draw(title, ratios):
    """Return a figure with a group of bars for each row, and a colour for each peer."""
    bars, centres, y = {}, [], 0
    for row in ratios.values():
        for offset, (peer, ratio) in enumerate(row.items()):
            bars.setdefault(peer, {})[y + offset] = ratio
        centres.append(y + (len(row) - 1) / 2)
        y += len(row) + 1
    figure = Figure((7.5, 0.9 + 0.12 * y), layout="constrained")
    axes = figure.add_subplot(title=title, ylim=(y - 1, -1))
    for (peer, widths), colour in zip(bars.items(), COLOURS, strict=False):
        axes.barh(list(widths), list(widths.values()), color=colour, label=peer)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(centres, list(ratios))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.yaxis.grid(False)
    figure.legend(loc="outside lower center", ncols=len(bars), frameon=False)
    return figure


def render_charts():
    """Return the SVG text of each chart, by its path. The same table gives the same text."""
    charts = {}
    pattern = r"!\[(.*)\]\((.*\.svg)\)\n\n((?:\|.*\n)+)"
    with chart_style(), matplotlib.rc_context({"svg.hashsalt": "stampflow"}):
        for title, path, table in re.findall(pattern, PAGE.read_text()):
            file, figure = io.StringIO(), draw(title, read_ratios(table.splitlines()))
            figure.savefig(file, format="svg", metadata={"Creator": None, "Date": None})
            charts[PAGE.parent / path] = file.getvalue()
    return charts


if __name__ == "__main__":
    for path, chart in render_charts().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(chart)
