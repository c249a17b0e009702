"""The settings of `Auto`. It imports little, since `--help` reads it."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ...core.checks import one_of
from ...core.public import public
from ...core.settings import ModelSettings, setting, to_keywords


@public
@dataclass(frozen=True, kw_only=True)
class Auto(ModelSettings):
    """Settings for a model that needs no tuning. Pass them to `train` as `model`.

    Training then derives features, chooses settings by validation, and blends the best models. Its
    budgets count work and never seconds, so it gives the same model on any number of workers.
    """

    family: ClassVar[str] = "auto"
    holds_out: ClassVar[bool] = True

    effort: str = setting(
        "default",
        one_of("default", "best"),
        "default blends trees only. best tries more kinds of trees, and networks too.",
    )

    def __post_init__(self) -> None:
        from ...objectives.registry import check_objective

        super().__post_init__()
        check_objective(self)

    @property
    def rounds_like(self) -> str:
        return "network" if self.effort == "best" else "trees"

    def __getstate__(self) -> dict[str, Any]:
        return store_settings(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(restore_settings(state)))


def store_settings(settings: Auto) -> dict[str, Any]:
    from ...objectives.registry import store_objective

    return to_keywords(settings) | {"objective": store_objective(settings.objective)}


def restore_settings(stored: Any) -> Auto:
    from ...objectives.registry import restore_objective

    return Auto(**{**stored, "objective": restore_objective(stored["objective"])})
