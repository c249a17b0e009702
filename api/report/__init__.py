"""Reports of a training run: one HTML page at its end, and TensorBoard's logs as it goes.

Matplotlib and tensorboardX are slow to import, so each is loaded only for a run that needs it.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core.errors import SettingError, warn
from ..core.files import check_local, check_writable, write_atomically
from ..core.steps import Scored


class RunRecorder:
    """Receives a job's events, and writes the page and the logs that were asked for."""

    def __init__(
        self, page: str | os.PathLike[str] | None, tensorboard: str | os.PathLike[str] | None
    ) -> None:
        for keyword, path in (("report", page), ("tensorboard", tensorboard)):
            if not isinstance(path, str | os.PathLike | None):
                raise SettingError(f"{keyword} must be a path, not {path!r}")
        self.is_on = page is not None or tensorboard is not None
        self._events: list[dict[str, Any]] = []
        self._page, self._tensorboard = None, None
        if page is not None:
            self._page = Path(page)
            check_writable(self._page)
            try:
                import matplotlib.figure  # noqa: F401
            except ImportError as error:
                raise SettingError(
                    f'a report needs the `report` extra ({error}): pip install ".[report]" in '
                    "Stampflow's folder, or pip install matplotlib"
                ) from error
        if tensorboard is not None:
            from .tensorboard import TensorBoardLogger

            check_local(tensorboard)
            self._tensorboard = TensorBoardLogger(Path(tensorboard))

    def record(self, event: dict[str, Any]) -> None:
        if self._page is not None:
            self._events.append(event)
        if self._tensorboard is not None:
            self._tensorboard.record(event)

    def finish(self, model: Any, scored: Sequence[Scored]) -> None:
        """Write the page. The model matters more, so a failure is only a warning."""
        if self._page is None:
            return
        from .page import render_page

        try:
            text = render_page(model, scored, self._events)
            with write_atomically(self._page) as file:
                file.write(text.encode(errors="replace"))
        except (OSError, OverflowError, ValueError) as error:  # Axes fail near float64's limits.
            warn(f"cannot write the report {self._page}: {getattr(error, 'strerror', error)}")

    def close(self) -> None:
        if self._tensorboard is not None:
            self._tensorboard.close()
