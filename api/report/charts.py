"""Matplotlib charts as HTML figures.

Titles, legends and tooltips hold the user's text, so they are escaped HTML. Matplotlib never sees
them: it would read `$` as mathematics, and its font lacks most scripts.
"""

import contextlib
import io
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

COLOURS = "#2f6fde", "#e8960c", "#1a9e77", "#c4459a", "#7a5cd6", "#17a2b8", "#8c6d31", "#74808f"
_MAX_POINTS = 600
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.linewidth": 0,
    "grid.color": "#88888840",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.markersize": 4,
}
_STYLE_LOCK = threading.Lock()


@contextlib.contextmanager
def chart_style() -> Iterator[None]:
    """Draw charts within this block, which sets the user's Matplotlib settings aside."""
    with _STYLE_LOCK, matplotlib.style.context(["default", _STYLE]):
        yield


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


class Chart:
    """One pair of axes, with a title and a legend. The size is in inches."""

    def __init__(
        self, title: str, x_label: str, y_label: str, width: float = 4.8, height: float = 3.0
    ) -> None:
        self._title, self._figure = title, Figure((width, height), layout="constrained")
        self.axes: Axes = self._figure.add_subplot(xlabel=x_label, ylabel=y_label)
        #: The colour of each name.
        self.legend: dict[str, str] = {}

    def plot(self, x: ArrayLike, y: ArrayLike, name: str = "", **style: Any) -> None:
        """Draw a line in the next colour, thinned to a few hundred points."""
        points = np.array([x, y], float)
        n_points = points.shape[1]
        points = points[:, np.linspace(0, n_points - 1, min(n_points, _MAX_POINTS), dtype=int)]
        colour = COLOURS[len(self.legend) % len(COLOURS)]
        self.axes.plot(*points, **{"color": colour, "marker": "o" * (n_points == 1), **style})
        if name:
            self.legend[name] = colour

    def plot_reference(self, x: ArrayLike = (0, 1), y: ArrayLike = (0, 1)) -> None:
        """Draw a dashed line to compare with, by default the diagonal."""
        self.axes.plot(x, y, "--", color="grey", linewidth=1)

    def to_html(self, tooltips: Sequence[str] = ()) -> str:
        """Return the figure. A shape whose URL is the number `i` gets `tooltips[i]`."""
        file, no_metadata = io.StringIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
        self._figure.savefig(file, format="svg", transparent=True, metadata=no_metadata)
        svg = re.sub(
            r'<a xlink:href="(\d+)"[^>]*>',
            lambda link: f"<g><title>{escape(tooltips[int(link[1])])}</title>",
            file.getvalue().partition("<svg")[2].replace("</a>", "</g>"),
        )
        body = f'<svg role="img" aria-label="{escape(self._title)}"{svg}'
        return render_figure(self._title, body, self.legend)


def render_figure(title: str, body: str, legend: Mapping[str, str]) -> str:
    """Put a title above some HTML, and below it the colour of each name."""
    keys = "".join(
        f'<span><i style="background:{colour}"></i>{escape(shorten(name, 40))}</span>'
        for name, colour in legend.items()
    )
    caption = f"<figcaption>{escape(title)}</figcaption>"
    return f'<figure>{caption}{body}<div class="legend">{keys}</div></figure>'
