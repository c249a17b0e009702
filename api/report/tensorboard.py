"""Writing learning curves to a TensorBoard event file."""

import contextlib
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# `SummaryWriter` writes from a thread, which a full disk would end, and then blocks its caller.
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from ..core.errors import SettingError, warn


class TensorBoardLogger:
    """Adds one job's event file to a folder. TensorBoard shows a folder's files as one run."""

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            prefix = str(folder.absolute() / "events")
            self._writer = EventsWriter(prefix, filename_suffix=f".{secrets.token_hex(4)}")
        except OSError as error:
            raise SettingError(f"cannot write to {folder}: {error.strerror}") from error

    def record(self, event: Mapping[str, Any]) -> None:
        """Write the job's `measured` events, and flush them once for each commit."""
        if self._writer is None:
            return
        try:
            if event["event"] == "measured":
                tag = f"{event['metric']}/{event['table']}"
                summary = Summary(value=[Summary.Value(tag=tag, simple_value=event["value"])])
                self._writer.write_event(
                    Event(wall_time=event["time"], step=event["step"], summary=summary)
                )
            elif event["event"] in ("committed", "finished"):
                self._writer.flush()
        except OSError as error:  # The model matters more than its log.
            self.close()
            warn(f"TensorBoard's log ends here, because it cannot be written: {error.strerror}")

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(OSError):
                writer.close()
