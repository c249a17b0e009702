"""Showing a job to its user: notices and a progress bar on standard error, and the JSON log."""

import contextlib
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TextIO

from rich import progress
from rich.console import Console

from .core.errors import SettingError, hide_credentials, warn

#: Without a terminal, progress is a plain line this often.
_LINE_INTERVAL_S = 5.0
#: Held by the one job that shows a bar, which replaces `sys.stderr`. Others show plain lines.
_bar_lock = threading.Lock()


def to_json(value: Any, **options: Any) -> str:
    """Return strict JSON, in which a number that is not finite is null."""
    lenient = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(lenient, **options)


def describe_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(
        f"{name} {'undefined' if math.isnan(value) else format(value, '.6g')}"
        for name, value in metrics.items()
    )


def say(message: str) -> None:
    print(hide_credentials(message), file=sys.stderr, flush=True)


class ProgressLogger:
    """The `EventLogger` of a job. With `quiet`, only warnings reach standard error."""

    def __init__(
        self,
        log: str | os.PathLike[str] | None = None,
        measured_on: str = "",
        quiet: bool = True,
        listen: Callable[[dict[str, Any]], None] = lambda _event: None,
    ) -> None:
        self._listen = listen
        self._measured_on, self._quiet = measured_on, quiet
        self._said: set[str] = set()
        self._bar: progress.Progress | None = None
        self._log: TextIO | None = None
        self._n_steps, self._first_step, self._unit = 0, 0, ""
        self._began = self._last_line = time.monotonic()
        if log is not None:
            try:
                self._log = Path(log).open("a", encoding="utf-8")  # noqa: SIM115 - see __exit__.
            except OSError as error:
                raise SettingError(f"cannot write the log {log}: {error.strerror}") from None

    def event(self, name: str, **fields: Any) -> None:
        self._write(name, fields)
        if self._quiet:
            return
        if name == "loaded":
            self._start(fields["steps"], fields["unit"])
        elif name == "recovered":  # The pace so far says little about the workers from now on.
            self._first_step = 0
        elif name == "committed":
            self._advance(fields.pop("step"), fields)

    def say(self, message: str) -> None:
        if not self._quiet and message not in self._said:
            self._said.add(message)
            say(message)

    def warn(self, message: str) -> None:
        if message not in self._said:  # A recovery may do some work again.
            self._said.add(message)
            self._write("warning", {"message": hide_credentials(message)})
            warn(message)

    def _write(self, name: str, fields: dict[str, Any]) -> None:
        event = {"event": name, "time": time.time(), **fields}
        self._listen(event)
        if self._log is None:
            return
        try:
            print(to_json(event), file=self._log, flush=True)
        except OSError as error:  # The model matters more than its log.
            self._close_log()
            warn(f"the log ends here, because it cannot be written: {error.strerror}")

    def _start(self, n_steps: int, unit: str) -> None:
        self._n_steps, self._unit = n_steps, unit
        console = Console(stderr=True)
        if console.is_terminal and _bar_lock.acquire(blocking=False):
            self._bar = progress.Progress(
                progress.TextColumn(unit),
                progress.MofNCompleteColumn(),
                progress.BarColumn(),
                progress.TextColumn("{task.description}"),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                console=console,
                refresh_per_second=2,
                redirect_stdout=False,
            )
            self._bar.add_task("", total=n_steps)
            self._bar.start()

    def _advance(self, step: int, loss: dict[str, float]) -> None:
        is_plain = {name: name != "batch_loss" and "/" not in name for name in loss}
        named = {f"{self._measured_on} " * is_plain[n] + n: x for n, x in loss.items()}
        figures, now = describe_metrics(named), time.monotonic()
        if not self._first_step:  # Its time says little, since kernels compile in it.
            self._first_step, self._began, self._last_line = step, now, now
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=step, description=figures)
        elif step == self._n_steps or now - self._last_line >= _LINE_INTERVAL_S:
            left_s = (now - self._began) * (self._n_steps - step) / max(step - self._first_step, 1)
            say(f"{self._unit} {step}/{self._n_steps}: {figures}, {left_s:.0f} s left")
            self._last_line = now

    def _close_log(self) -> None:
        log, self._log = self._log, None
        if log is not None:
            with contextlib.suppress(OSError):
                log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()
            _bar_lock.release()
        self._close_log()
