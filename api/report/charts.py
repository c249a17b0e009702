"""Charts as inline SVG. All text passes through `escape` here."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

_WIDTH, _HEIGHT = 460, 290
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 16, 10, 42
#: The page's style sheet has this many colours, as the classes c0, c1 and so on.
N_COLOURS = 8
_MOST_POINTS = 600


def escape(value: object) -> str:
    return html.escape(str(value))


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


@dataclass(frozen=True)
class Series:
    name: str
    x: ArrayLike
    y: ArrayLike
    #: "line", "marked" for a line with dots, or "dots".
    style: str = "line"


@dataclass(frozen=True)
class Axis:
    """Maps values onto the pixels from `start` to `stop`."""

    low: float
    high: float
    start: float
    stop: float

    @classmethod
    def fitting(cls, values: Iterable[float], start: float, stop: float) -> "Axis":
        listed = list(values)
        low, high = min(listed, default=0.0), max(listed, default=1.0)
        margin = 0.0 if high - low > 1e-9 * abs(high) else max(abs(high), 1e-300) / 10
        return cls(low - margin, high + margin, start, stop)

    def place(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.stop - self.start), 1)

    def list_ticks(self) -> list[float]:
        rough = (self.high - self.low) / 6
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first, last = math.ceil(self.low / step), math.floor(self.high / step + 1e-9)
        return [number * step for number in range(first, last + 1)]


def figure(title: str, body: str, size: tuple[int, int], legend: Mapping[str, str]) -> str:
    """`legend` has the class of each name."""
    keys = "".join(
        f'<span><i class="{c}"></i>{escape(shorten(n, 40))}</span>' for n, c in legend.items()
    )
    return (
        f'<figure class="{"wide" * (size[0] > _WIDTH)}"><figcaption>{escape(title)}</figcaption>'
        f'<svg viewBox="0 0 {size[0]} {size[1]}" role="img" aria-label="{escape(title)}">{body}'
        f'</svg><div class="legend">{keys}</div></figure>'
    )


def text(x: float, y: float, content: object, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}"{more}>{escape(content)}</text>'


def box(x: float, y: float, width: float, height: float, kind: str, tip: str) -> str:
    shape = f'x="{x:.1f}" y="{y:.1f}" width="{max(width, 0):.1f}" height="{height:.1f}"'
    return f'<rect class="{kind}" {shape}><title>{escape(tip)}</title></rect>'


def rule(start: tuple[float, float], stop: tuple[float, float], kind: str = "grid") -> str:
    return f'<path class="{kind}" d="M{start[0]} {start[1]}L{stop[0]} {stop[1]}"/>'


def draw_x_axis(axis: Axis, top: float, bottom: float, name: str) -> str:
    parts = [text((axis.start + axis.stop) / 2, bottom + 36, name)]
    for tick in axis.list_ticks():
        x = axis.place(tick)
        parts += [rule((x, top), (x, bottom)), text(x, bottom + 16, f"{tick:.6g}")]
    return "".join(parts)


def plot(
    title: str, names: tuple[str, str], series: Sequence[Series], guide: Sequence[float] = ()
) -> str:
    """`guide` is a dashed line to compare with, as x, y, x, y."""
    points = [np.array([own.x, own.y], float).reshape(2, -1) for own in series]
    points = [own[:, np.isfinite(own).all(axis=0)] for own in points]
    xs, ys = np.hstack([*points, np.reshape(guide, (-1, 2)).T]).tolist()
    x = Axis.fitting(xs, _LEFT, _WIDTH - _RIGHT)
    y = Axis.fitting(ys, _HEIGHT - _BOTTOM, _TOP)
    parts = [draw_x_axis(x, y.stop, y.start, names[0])]
    parts.append(text(-(y.start + y.stop) / 2, 12, names[1], more=' transform="rotate(-90)"'))
    for tick in y.list_ticks():
        at = y.place(tick)
        parts += [
            rule((x.start, at), (x.stop, at)),
            text(x.start - 6, at + 4, f"{tick:.5g}", "end"),
        ]
    if guide:
        ends = [(x.place(a), y.place(b)) for a, b in (guide[:2], guide[2:])]
        parts.append(rule(ends[0], ends[1], "guide"))
    for index, (own, found) in enumerate(zip(series, points, strict=True)):
        picks = np.unique(
            np.linspace(0, found.shape[1] - 1, min(found.shape[1], _MOST_POINTS), dtype=int)
        )
        places = [f"{x.place(a)} {y.place(b)}" for a, b in found[:, picks].T.tolist()]
        colour = f"c{index % N_COLOURS}"
        if own.style != "dots" and places:
            parts.append(f'<path class="line {colour}" d="M{"L".join(places)}"/>')
        if own.style != "line" or len(places) == 1:
            dots = "".join(f"M{place}h0" for place in places)
            parts.append(f'<path class="point {own.style} {colour}" d="{dots}"/>')
    legend = {own.name: f"c{i % N_COLOURS}" for i, own in enumerate(series) if own.name}
    return figure(title, "".join(parts), (_WIDTH, _HEIGHT), legend)


def bars(title: str, shares: Mapping[str, float]) -> str:
    axis, parts = Axis(0, max(shares.values()), 170, _WIDTH - 52), []
    for row, (name, share) in enumerate(shares.items()):
        y, end = 4 + 20 * row, axis.place(share)
        parts += [
            text(axis.start - 8, y + 12, shorten(name, 24), "end"),
            box(axis.start, y, end - axis.start, 15, "c0", name),
            text(end + 5, y + 12, f"{share:.1%}", "start"),
        ]
    return figure(title, "".join(parts), (_WIDTH, 8 + 20 * len(shares)), {})
