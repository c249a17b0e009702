"""The driver's side of a network. It calls the user's function, and workers get only the plan."""

from collections.abc import Sequence
from typing import Any

from ..core.schedule import Commit, Progress
from ..core.tensors import Parcel
from ..nets.blueprint import draft
from ..nets.describing import describe_plan
from ..nets.fitted import Fitted, from_table
from ..nets.plan import make_plan
from ..nets.scaling import Scaling, find_mean_weight
from ..nets.settings import Training
from ..tables.schema import Schema
from .crew import JobCalls
from .report import Report


class NetworkCourse:
    """A `Course`. It can be planned for any number of workers, but runs only on the job's."""

    unit = "step"

    def __init__(
        self,
        settings: Training,
        schema: Schema,
        n_rows: int,
        job: JobCalls,
        n_workers: int,
        report: Report,
    ) -> None:
        self._n_workers, self._report = n_workers, report
        if len(kinds := sorted(set(job.all("describe_arithmetic")))) > 1:
            report.warn(
                f"the workers' CPUs round differently ({'; '.join(kinds)}), so this model may not "
                "be the one that other workers would give"
            )
        moments = job.all("measure_columns", schema)
        # A loss of the user's own may need the labels as they are, as one for counts does.
        scales_label = not schema.target.classes and not callable(getattr(settings, "loss", None))
        scaling, mean_weight = Scaling.fit(schema, moments, scales_label), find_mean_weight(moments)
        self._blueprint = blueprint = draft(settings, scaling, mean_weight is not None)
        self._plan, self._placed = make_plan(
            settings, blueprint, scaling, mean_weight, n_rows, n_workers
        )
        self.n_steps = self._plan.n_steps
        self._announce(settings)

    def describe(self) -> dict[str, Any]:
        return describe_plan(self._plan, self._placed, self._n_workers)

    def list_recipes(self) -> list[Any]:
        return list(map(self._plan.for_rank, range(self._n_workers)))

    def absorb(self, commit: Commit) -> None:
        """The weights stay with the workers until the end."""

    def finish(self, progress: Progress, collected: Sequence[Parcel]) -> Fitted:
        plan, blueprint = self._plan, self._blueprint
        if plan.early_stopping is not None:
            best, last = (
                n // plan.batching.steps_per_epoch for n in (progress.best_step, progress.step)
            )
            self._report.say(
                f"The validation loss was least after epoch {best} of {last}; the model has those "
                "weights."
            )
        found = {
            name: array for part in collected for name, array in from_table(part.table).items()
        }
        weights = {parameter.name: found[parameter.name] for parameter in blueprint.parameters}
        return Fitted(blueprint.symbol[1], weights, plan.scaling)

    def _announce(self, settings: Training) -> None:
        batching, grid, n_workers = self._plan.batching, self._plan.grid, self._n_workers
        self._report.say(
            f"{sum(p.size for p in self._blueprint.parameters):,} parameters; batches of "
            f"{batching.batch_size} rows in {batching.n_lanes} micro-batch(es); "
            f"{grid.n_replicas} replica(s) of {grid.n_stages} stage(s)."
        )
        if grid.n_stages < settings.stages:
            self._report.say(
                f"There are fewer workers than the {settings.stages} stages asked for. The model "
                "is the same."
            )
        if n_workers // grid.n_stages > grid.n_replicas:
            self._report.warn(
                f"{n_workers - grid.size} of {n_workers} workers idle, since each replica needs a "
                f"micro-batch and there are {batching.n_lanes}; raise micro_batches "
                "(--micro-batches), which changes the model, or stages, which does not"
            )
        elif n_workers > grid.size:
            self._report.warn(
                f"{n_workers - grid.size} of {n_workers} workers idle, since a replica takes "
                f"{grid.n_stages}; choose stages (--stages) to divide the workers"
            )
