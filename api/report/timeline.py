"""What each worker did, and when."""

from collections.abc import Sequence
from typing import Any

from .charts import Axis, box, draw_x_axis, figure, text

_WIDTH, _LANE = 940, 22
_MOST_LANES = 64
#: More windows than this are merged with their neighbours.
_MOST_WINDOWS = 300
_LEGEND = {"loading": "idle", "computing": "c0", "waiting for peers": "c1", "recovering": "lost"}


def draw_timeline(events: Sequence[dict[str, Any]]) -> str:
    """A window is drawn as its computing and then its waiting. In truth the two alternate."""
    began = events[0]["time"]
    n_lanes = min(_MOST_LANES, 1 + max(e["rank"] for e in events if e["event"] == "worker_started"))
    axis, bottom = Axis(0, max(events[-1]["time"] - began, 1e-3), 76, _WIDTH - 16), _LANE * n_lanes
    parts = [draw_x_axis(axis, 0, bottom, "seconds")]
    parts += [text(68, _LANE * rank + 15, f"worker {rank}", "end") for rank in range(n_lanes)]

    def span(rank: int, start: float, seconds: float, kind: str, tip: str) -> None:
        left, right = (axis.place(max(at - began, 0)) for at in (start, start + seconds))
        if rank < n_lanes:
            parts.append(box(left, _LANE * rank + 3, right - left, _LANE - 6, kind, tip))

    for stop, running, waiting in _list_windows(events):
        start = stop - max(running)
        for rank, (whole, waited) in enumerate(zip(running, waiting, strict=True)):
            span(rank, start, whole - waited, "c0", f"computed for {whole - waited:.3f} s")
            span(rank, start + whole - waited, waited, "c1", f"waited for {waited:.3f} s")
    for event in events:
        name, when = event["event"], event["time"]
        if name in ("loaded", "recovered"):
            seconds, kind = (
                (when - began, "idle") if name == "loaded" else (event["seconds"], "lost")
            )
            for rank in range(event.get("workers", n_lanes)):
                span(rank, when - seconds, seconds, kind, f"{name} in {seconds:.2f} s")
    for event in events:
        if event["event"] == "worker_lost" and event["rank"] < n_lanes:
            x, y = axis.place(event["time"] - began), _LANE * event["rank"]
            parts.append(box(x - 1.5, y, 3, _LANE, "mark", event["reason"]))
    legend = _LEGEND | {"worker lost": "mark"}
    return figure("Timeline", "".join(parts), (_WIDTH, bottom + 44), legend)


def _list_windows(events: Sequence[dict[str, Any]]) -> list[tuple[float, list[float], list[float]]]:
    """Return each window's end, and how long each rank ran and waited in it."""
    windows: list[tuple[float, list[float], list[float]]] = []
    at_once, n_merged = 1 + sum(e["event"] == "timed" for e in events) // _MOST_WINDOWS, 0
    for event in events:
        if event["event"] == "recovered":
            n_merged = 0
        if event["event"] != "timed":
            continue
        running, waiting = list(event["running_s"]), list(event["waiting_s"])
        if n_merged % at_once and len(windows[-1][1]) == len(running):
            _, *before = windows.pop()
            running, waiting = (
                [a + b for a, b in zip(*pair, strict=True)]
                for pair in zip(before, (running, waiting), strict=True)
            )
        windows.append((event["time"], running, waiting))
        n_merged += 1
    return windows
