"""`ObjectiveSettings` lies in `core`, where `--help` can read it without loading the kernels."""

from ..core.settings import ObjectiveSettings as ObjectiveSettings
