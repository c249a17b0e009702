"""Draw the charts of docs/benchmarks.md, each from the ratios in the table that follows it."""

import html
import math
import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
COLOURS = "#2f6fde", "#e8960c", "#1a9e77", "#c4459a", "#7a5cd6"
WIDTH, LEFT, TOP, BAR = 720, 200, 54, 11


def text(x, y, content, anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{html.escape(content)}</text>'


def box(x, y, width, colour):
    return f'<rect x="{x:.0f}" y="{y}" width="{width:.1f}" height="{BAR - 2}" fill="{colour}"/>'


def read_ratios(table):
    """Return, for each row's name, the ratio under each column that has one."""
    heads, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table)
    return {
        row[0]: {
            head.replace("`", ""): float(found[1])
            for head, cell in zip(heads, row, strict=True)
            if (found := re.search(r"\(([\d.]+)x\)", cell))
        }
        for row in rows
    }


def draw(title, ratios):
    peers = list(dict.fromkeys(peer for own in ratios.values() for peer in own))
    most = math.ceil(max(ratio for own in ratios.values() for ratio in own.values()))
    unit, y, x, parts = (WIDTH - LEFT - 20) / most, TOP, 10, [text(10, 18, title)]
    for peer, colour in zip(peers, COLOURS, strict=False):
        parts += [box(x, 30, BAR, colour), text(x + BAR + 4, 39, peer)]
        x += 7 * len(peer) + 30
    for name, own in ratios.items():
        parts.append(text(LEFT - 8, y + BAR * len(own) // 2 + 3, name, "end"))
        for peer, ratio in own.items():
            parts.append(box(LEFT, y, unit * ratio, COLOURS[peers.index(peer)]))
            y += BAR
        y += BAR
    for tick in sorted({1, *range(0, most + 1, -(-most // 12))}):
        colour, x = "#1c2430" if tick == 1 else "#0002", LEFT + unit * tick
        parts.append(f'<path d="M{x:.0f} {TOP - 4}V{y - 4}" stroke="{colour}"/>')
        parts.append(text(x, y + 10, f"{tick}x", "middle"))
    frame = (
        f'viewBox="0 0 {WIDTH} {y + 20}" width="{WIDTH}" font-family="sans-serif" font-size="12"'
    )
    paper = '<rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', paper, *parts, "</svg>\n"]
    )


def list_charts():
    found = re.findall(r"!\[(.*)\]\((.*\.svg)\)\n\n((?:\|.*\n)+)", PAGE.read_text())
    return {
        PAGE.parent / path: draw(title, read_ratios(table.splitlines()))
        for title, path, table in found
    }


if __name__ == "__main__":
    for path, chart in list_charts().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(chart)
