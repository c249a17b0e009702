"""The search, on rows that every rank has: what each stage fits, and what is kept of it.

A stage is a list of independent tasks, and is planned from the results of the earlier ones alone.
So any rank can run any task, and a job can go on from the results that were committed.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core.cpu.jit import Array, Floats2, Ints
from ...core.cpu.threads import ThreadPool
from ...core.errors import DataError
from ...core.hashing import derive_key
from ...objectives import make_objective
from ...objectives.base import Objective
from ...tables.limits import LARGEST
from ...tables.trained_model import score_shard
from ...trees.model.ensemble import Ensemble
from .features.crosses import propose_crosses
from .features.encodings import encode_categories, list_calendar_parts
from .features.formulas import Formula
from .features.pairs import propose_pairs
from .features.rows import Rows
from .features.screening import Residuals
from .features.shards import join_targets
from .fitting import Recipe, fit_alone, hold_in_memory
from .model import AutoModel, Member, derive_schema
from .portfolio import Portfolio
from .results import Result, Trial

#: The stages before the refits choose encodings, interactions, and models.
N_STAGES, _MODEL_STAGE = 3, 2
_N_SPLITS = 5
#: Features are kept if they lower the loss by this share of it.
_MARGIN = 0.002
#: A trial of trees ends when its rounds without progress, times its rate, come to this.
_PATIENCE = 3.0
_SELECTION_STEPS, _LEAST_WEIGHT = 20, 0.12
#: A refit has more rows and a lower rate than its trial, and is blended. So it can learn longer.
_REFIT_FACTOR = 1.4

Task = Callable[[ThreadPool], Result]


class Search:
    """Plans the stages for a sample of the training rows, and for one of any validation table."""

    def __init__(self, rows: Rows, valid: Rows | None, portfolio: Portfolio) -> None:
        self._rows, self._valid, self._portfolio = rows, valid, portfolio
        self.trials: list[Trial] = []
        #: For each split, which rows train. Without a validation table, the others are held out.
        self.masks = [np.ones(len(rows.ids), bool)]
        if valid is None:
            fifths = _assign_fifths(rows)
            n_splits = math.ceil(_N_SPLITS * portfolio.held_out_rows / len(fifths))
            self.masks = [fifths != k for k in range(min(n_splits, fifths.max() + 1))]
        parts = [valid.select(None)] if valid else [rows.select(~mask) for mask in self.masks]
        target = rows.schema.target
        held_out = join_targets([part.read_targets(target) for part in parts])
        self.objective: Objective = make_objective(
            target, rows.settings, held_out, rows.exchange, rows.pool
        )
        #: What decides: the first metric that was asked for, or else the loss.
        self.metric = next(iter(rows.settings.metrics), self.objective.loss_name)
        self.sign = self.objective.find_sign(self.metric)
        self._n_held_out = held_out.n_rows
        self.rate = portfolio.rate * math.sqrt(math.sqrt(min(max(len(rows.ids) / 1e4, 0.1), 8)))
        self._plain = tuple(map(Formula.column, range(len(rows.schema.features))))
        self._is_sparse = rows.shard.is_sparse(rows.schema.features)

    def plan_stage(self, stage: int) -> list[Task]:
        """Return the tasks of one of the three stages before the refits."""
        recipes = (self._list_encodings, self._list_interactions, self._list_models)[stage]()
        return [functools.partial(self._try, recipe, stage) for recipe in recipes]

    def plan_refits(self) -> list[Task]:
        """Return the fits to all the rows that make up the model."""
        tasks: list[Task] = []
        for trial, weight in self.select():
            is_trees = trial.recipe.family == "trees"
            n_members = max(1, round(weight * self._portfolio.members)) if is_trees else 1
            for _ in range(n_members):
                tasks.append(functools.partial(self._refit, trial, weight / n_members, len(tasks)))
        return tasks

    def list_kept_steps(self) -> list[Trial]:
        """Return the trials whose features were kept, from the one with the table's own on."""
        kept = self.trials[:1]
        for trial in self.trials[1:]:
            rival = [t for t in kept if t.stage == 0][-1]
            if trial.stage < _MODEL_STAGE and trial.loss < rival.loss - _MARGIN * abs(rival.loss):
                kept.append(trial)
        return kept

    def select(self, *, trees_only: bool = False) -> list[tuple[Trial, float]]:
        """Return the trials to blend and their weights, by greedy ensemble selection."""
        last = self.list_kept_steps()[-1]
        trials = [t for t in self.trials if t.stage == _MODEL_STAGE]
        trials = [t for t in trials if t.recipe.family == "trees" or not trees_only]
        if all(trial.recipe.name != self._first_shape for trial in trials):  # It was not repeated.
            trials.insert(0, last)
        counts, total = np.zeros(len(trials)), np.zeros_like(last.scores)
        for n_chosen in range(1, _SELECTION_STEPS + 1):
            best = int(np.argmin([self.measure((total + t.scores) / n_chosen) for t in trials]))
            counts[best], total = counts[best] + 1, total + trials[best].scores
        counts[(counts < _LEAST_WEIGHT * _SELECTION_STEPS) & (counts < counts.max())] = 0
        weights = (counts / counts.sum()).tolist()
        return [(trial, weight) for trial, weight in zip(trials, weights, strict=True) if weight]

    def blend(self) -> Floats2:
        """Return the held-out rows' scores from the trials that are selected."""
        return functools.reduce(np.add, [weight * trial.scores for trial, weight in self.select()])

    def summarize(self) -> dict[str, Any]:
        """Return what was tried and kept, as JSON values."""
        kept = [*self.list_kept_steps()[1:], *(trial for trial, _ in self.select())]
        trials = [
            {"name": t.recipe.name, "features": len(t.recipe.formulas)}
            | {self.metric: self.sign * t.loss, "kept": t in kept}
            for t in self.trials
        ]
        rows = "rows of the validation table" if self._valid else "rows that were held out"
        return {"validation": f"{self._n_held_out:,} {rows}", "trials": trials}

    def measure(self, scores: Floats2) -> float:
        """Return `metric` on the held-out rows, with the sign that makes less better."""
        return self.sign * self.objective.track(scores)[self.metric]

    @property
    def _first_shape(self) -> str:
        return next(iter(self._portfolio.shapes))

    def _make_recipe(self, name: str, formulas: Sequence[Formula], shape: str = "") -> Recipe:
        return Recipe(name, tuple(formulas), self._portfolio.shapes[shape or self._first_shape])

    def _list_encodings(self) -> list[Recipe]:
        recipes = [self._make_recipe("the columns as they are", self._plain)]
        if parts := list_calendar_parts(self._rows):
            recipes.append(self._make_recipe("calendar parts", [*self._plain, *parts]))
        formulas = recipes[-1].formulas
        # A split of categories can fit noise. If they matter little, their means alone do better.
        for name, alone in ("target means and counts", False), ("target means alone", True):
            encoded = encode_categories(formulas, self._rows.schema, replaces_all=alone)
            if tuple(encoded) != recipes[-1].formulas:
                recipes.append(self._make_recipe(name, encoded))
        return recipes

    def _list_interactions(self) -> list[Recipe]:
        if self._is_sparse:
            return []
        best, mask = self.list_kept_steps()[-1], self.masks[0]
        formulas = best.recipe.formulas
        gains = dict(zip(formulas, best.gains, strict=True))
        with np.errstate(all="ignore"):  # A score that overflows is never picked.
            residuals = Residuals(self._rows, mask, best.early_scores, gains)
            proposals = {"crosses": propose_crosses(residuals), "pairs": propose_pairs(residuals)}
        return [self._make_recipe(n, [*formulas, *new]) for n, new in proposals.items() if new]

    def _list_models(self) -> list[Recipe]:
        steps = self.list_kept_steps()
        newest = [t for t in steps if t.stage == 1] or steps[-1:]
        formulas = tuple(dict.fromkeys(f for trial in newest for f in trial.recipe.formulas))
        shapes = list(self._portfolio.shapes)[len(newest) == 1 :]  # The first may be known.
        recipes = [self._make_recipe(shape, formulas, shape) for shape in shapes]
        if self._portfolio.networks and self._suits_networks():
            networks = self._portfolio.networks.items()
            recipes[:0] = [Recipe(name, self._plain, more, "network") for name, more in networks]
        return recipes

    def _suits_networks(self) -> bool:
        tables = filter(None, [self._rows, self._valid])
        if self._is_sparse or not self.objective.suits_networks:
            return False
        values = (rows.read(self._plain, None) for rows in tables)
        return not any((np.abs(array) > LARGEST).any() for array in values)

    def _try(self, recipe: Recipe, stage: int, pool: ThreadPool) -> Trial:
        """Fit a recipe to each split, and score the held-out rows. Trees stop early on those."""
        rows, outer = self._rows.alone(pool), self._rows.settings
        schema, budget = derive_schema(rows.schema, recipe.formulas), dict[str, Any]()
        if recipe.family == "trees":
            budget = {"learning_rate": self.rate, "rounds": self._portfolio.rounds}
            budget["early_stopping"] = outer.early_stopping or math.ceil(_PATIENCE / self.rate)
        scores, rounds, early_scores = [], 0, np.empty((0, 0))
        gains = np.zeros(len(recipe.formulas))
        for split, mask in enumerate(self.masks):
            train = rows.select_for_training(mask, recipe.formulas, split)
            source, held = (self._valid, None) if self._valid else (rows, ~mask)
            valid = hold_in_memory(source.select(held, recipe.formulas, train.statistics), rows)
            shards = {"train": hold_in_memory(train, rows)} | ({"valid": valid} if budget else {})
            settings = recipe.make_settings(outer, **budget, seed=derive_key(outer.seed, "", split))
            model = fit_alone(settings, schema, shards, rows)
            scores.append(score_shard(model, schema, valid)[0])
            if isinstance(model, Ensemble):
                rounds, gains = rounds + model.n_rounds, gains + model.sum_gains()
                if stage == split == 0:
                    early = model.keep_rounds(math.ceil(model.n_rounds / 3))
                    early_scores = score_shard(early, schema, shards["train"])[0]
        joined, rounds = np.concatenate(scores, axis=1), rounds // len(self.masks)
        loss = self.measure(joined)
        return Trial(recipe, stage, loss, rounds, gains.tolist(), joined, early_scores)

    def _refit(self, trial: Trial, weight: float, number: int, pool: ThreadPool) -> AutoModel:
        rows, recipe, budget = self._rows.alone(pool), trial.recipe, {}
        if recipe.family == "trees":
            length = _REFIT_FACTOR * self.rate * trial.rounds
            least_rate = self._portfolio.least_rate
            rate = min(max(length / self._portfolio.member_rounds, least_rate), self.rate)
            budget = {"learning_rate": rate, "rounds": math.ceil(length / rate)}
        seed = derive_key(rows.settings.seed, "refit", number)
        settings = recipe.make_settings(rows.settings, **budget, seed=seed)
        train = rows.select_for_training(None, recipe.formulas, _N_SPLITS + number)
        schema = derive_schema(rows.schema, recipe.formulas)
        model = fit_alone(settings, schema, {"train": hold_in_memory(train, rows)}, rows)
        name = recipe.name if trial.stage == _MODEL_STAGE else self._first_shape
        member = Member(name, weight, recipe.formulas, model)
        return AutoModel(rows.schema, [member], train.statistics)


def _assign_fifths(rows: Rows) -> Ints:
    """Deal the queries, or the rows in the order of their labels, into five parts."""
    targets, draws = rows.shard.read_targets(rows.schema.target), rows.draw("fifths")
    ranks: Array = np.unique(draws, return_inverse=True)[1]
    if not ranks.any():
        what = "row" if targets.queries is None else "query"
        raise DataError(f"Auto cannot hold out rows of a table with one {what}; pass valid")
    if targets.queries is None:
        ranks[np.lexsort([draws, targets.labels[0]])] = np.arange(len(ranks))
    return ranks % _N_SPLITS
