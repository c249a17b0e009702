"""Ways to look at a run: one HTML page at its end, and TensorBoard's logs as it goes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..core.errors import SettingError, warn
from ..core.files import check_writable, write_atomically
from ..core.steps import Scored
from .page import render_page
from .tensorboard import ScalarLog

if TYPE_CHECKING:
    from ..tables.schema.schema import Target


class RunRecorder:
    """Takes a job's events, and writes the page and the logs that were asked for."""

    def __init__(
        self, page: str | os.PathLike[str] | None, tensorboard: str | os.PathLike[str] | None
    ) -> None:
        for keyword, path in (("report", page), ("tensorboard", tensorboard)):
            if not isinstance(path, str | os.PathLike | None):
                raise SettingError(f"{keyword} must be a path, not {path!r}")
        self.is_on = page is not None or tensorboard is not None
        self._page = None if page is None else Path(page)
        if self._page is not None:
            check_writable(self._page)
        self._scalars = None if tensorboard is None else ScalarLog(Path(tensorboard))
        self._events: list[dict[str, Any]] = []

    def record(self, event: dict[str, Any]) -> None:
        if self._page is not None:
            self._events.append(event)
        if self._scalars is not None and event["event"] == "measured":
            tag = f"{event['metric']}/{event['table']}"
            self._scalars.add(event["time"], event["step"], tag, event["value"])

    def finish(self, model: Any, scored: Sequence[Scored]) -> None:
        """Write the page. The model matters more, so a failure is only a warning."""
        if self._page is None:
            return
        target: Target = model._schema.target
        about = model.inspect()
        gains = model.importance("gain") if about["model"] == "trees" else {}
        text = render_page(about, gains, target, scored, self._events)
        try:
            with write_atomically(self._page) as file:
                file.write(text.encode(errors="replace"))
        except OSError as error:
            warn(f"cannot write the report {self._page}: {error.strerror}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._scalars is not None:
            self._scalars.close()
