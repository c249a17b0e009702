"""What a model of any family is, once it has been trained on a table."""

from typing import Any, Protocol

import pyarrow as pa

from ..core.jit import Floats2


class Learned(Protocol):
    @property
    def family(self) -> str: ...

    @property
    def needs_finite(self) -> bool:
        """Whether an infinite value of a feature must be refused."""

    def score(self, values: Floats2) -> Floats2:
        """Return (outputs, rows) scores for a block that `Shard.stream` gave."""

    def store(self) -> dict[str, pa.Table]:
        """Return the tables that an archive holds."""

    def list_learned(self) -> list[pa.Table]:
        """Return what the fingerprint covers."""

    def describe(self) -> str:
        """Return its size in a few words."""

    def summarize(self) -> dict[str, Any]:
        """Return JSON values about the whole."""

    def describe_features(self) -> list[dict[str, Any]]:
        """Return JSON values about each feature."""
