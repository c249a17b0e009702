"""A Gantt chart of what each worker did, and when."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection

from ..core.cpu.jit import Floats
from .charts import COLOURS, Chart

_MAX_WORKERS = 64
#: Over all workers. More are merged with their neighbours, since each takes time to draw.
_MAX_WINDOWS = 1200
_LEGEND = {
    "loading": "#aab3bf",
    "computing": COLOURS[0],
    "waiting for peers": COLOURS[1],
    "recovering": "#e05252",
    "worker lost": COLOURS[4],
}


def draw_timeline(events: Sequence[dict[str, Any]]) -> str:
    """Return the chart as HTML. A window is drawn as its computing and then its waiting."""
    began = events[0]["time"]
    total_s = max(events[-1]["time"] - began, 1e-3)
    last_rank = max(event["rank"] for event in events if event["event"] == "worker_started")
    n_workers = min(_MAX_WORKERS, last_rank + 1)
    boxes, colours, tooltips = [], [], []

    def add_box(rank: int, start: float, seconds: float, activity: str, tooltip: str) -> None:
        if rank < n_workers:
            left, top, bottom = start - began, rank - 0.36, rank + 0.36
            right = left + seconds
            boxes.append([(left, top), (right, top), (right, bottom), (left, bottom)])
            colours.append(_LEGEND[activity])
            tooltips.append(tooltip)

    for stop, running_s, waiting_s in _merge_windows(events, _MAX_WINDOWS // n_workers):
        start = stop - max(running_s)
        for rank, (busy_s, idle_s) in enumerate(zip(running_s - waiting_s, waiting_s, strict=True)):
            add_box(rank, start, busy_s, "computing", f"computed for {busy_s:.3f} s")
            add_box(rank, start + busy_s, idle_s, "waiting for peers", f"waited for {idle_s:.3f} s")
    for event in events:
        if (name := event["event"]) in ("loaded", "recovered"):
            seconds = event["time"] - began if name == "loaded" else event["seconds"]
            activity = "loading" if name == "loaded" else "recovering"
            for rank in range(event.get("workers", n_workers)):
                tooltip = f"{name} in {seconds:.2f} s"
                add_box(rank, event["time"] - seconds, seconds, activity, tooltip)
    for event in events:  # Last, so that no other box hides these.
        if event["event"] == "worker_lost":
            add_box(event["rank"], event["time"], total_s / 250, "worker lost", event["reason"])

    chart = Chart("Timeline", "seconds", "", width=9.8, height=0.5 + 0.24 * n_workers)
    chart.legend = _LEGEND
    urls = [str(number) for number in range(len(boxes))]
    chart.axes.add_collection(PolyCollection(boxes, facecolors=colours, urls=urls))
    chart.axes.set(xlim=(0, total_s), ylim=(n_workers - 0.5, -0.5))
    chart.axes.set_yticks(range(n_workers), [f"worker {rank}" for rank in range(n_workers)])
    return chart.to_html(tooltips)


def _merge_windows(
    events: Sequence[dict[str, Any]], limit: int
) -> list[tuple[float, Floats, Floats]]:
    """Return each window's end, and how long each rank ran and waited in it."""
    windows: list[tuple[float, Floats, Floats]] = []
    n_timed = sum(event["event"] == "timed" for event in events)
    n_per_window, n_merged = 1 + n_timed // limit, 0
    for event in events:
        if event["event"] == "recovered":
            n_merged = 0
        elif event["event"] == "timed":
            running_s, waiting_s = np.array(event["running_s"]), np.array(event["waiting_s"])
            if n_merged % n_per_window and len(windows[-1][1]) == len(running_s):
                _, ran_s, waited_s = windows.pop()
                running_s, waiting_s = ran_s + running_s, waited_s + waiting_s
            windows.append((event["time"], running_s, waiting_s))
            n_merged += 1
    return windows
