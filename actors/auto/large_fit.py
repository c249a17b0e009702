"""`Auto`'s final fit to a table that it searched on a sample. All ranks train it together."""

import math
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ...core.cpu.jit import Array
from ...core.hashing import derive_key
from ...core.steps import Progress, Resume, Window
from ...core.tensors import Parcel
from ...tables.shards.shard import Shard, ShardCache
from ...trees.booster import Booster
from ...trees.model.ensemble import NODE_SCHEMA
from ...trees.plan import make_plan
from .features.rows import Rows
from .model import AutoModel, Member, derive_schema
from .portfolio import Portfolio
from .results import Rounds
from .search import Search

#: It is committed in at most this many steps. They come to twice the rounds that it aims for.
N_STEPS = 40
_RATES, _PATIENCE = (0.03, 0.4), 3.0


class LargeFit:
    """Fits the search's best trees to all the rows but those that stop it early."""

    def __init__(
        self,
        rows: Rows,
        mask: Array,
        valid: Rows | None,
        search: Search,
        portfolio: Portfolio,
        done: Sequence[Rounds],
        job_state: dict[str, Any],
    ) -> None:
        """Without `valid`, the rows outside `mask` are held out."""
        self._schema, outer = rows.schema, rows.settings
        trial = max(search.select(trees_only=True), key=lambda pair: pair[1])[0]
        self._recipe = recipe = trial.recipe
        # More rows bear more rounds, and deeper trees.
        growth = max(rows.count_all() / len(search.masks[0]), 1.0)
        length = search.rate * trial.rounds * math.sqrt(growth)
        rate = min(max(length / portfolio.large_rounds, _RATES[0]), _RATES[1])
        self._step_rounds = math.ceil(2 * portfolio.large_rounds / N_STEPS)
        settings = recipe.make_settings(
            outer,
            rounds=N_STEPS * self._step_rounds,
            learning_rate=rate,
            max_depth=recipe.keywords["max_depth"] + int(growth).bit_length() // 3,
            early_stopping=outer.early_stopping or max(20, math.ceil(_PATIENCE / rate)),
            seed=derive_key(outer.seed, "large"),
        )
        train = rows.select_for_training(mask, recipe.formulas, 0)
        self._statistics = train.statistics
        source, held = (valid, None) if valid else (rows, ~mask)
        shards: dict[str, Shard] = {"train": train}
        shards["valid"] = source.select(held, recipe.formulas, train.statistics)
        self._progress = done[-1].progress if done else Progress()
        nodes = pa.concat_tables([NODE_SCHEMA.empty_table(), *(part.nodes for part in done)])
        schema = derive_schema(rows.schema, recipe.formulas)
        self._booster = Booster(
            make_plan(settings, schema, None),
            schema,
            ShardCache(rows.pool, shards, job_state),
            rows.exchange,
            Resume(self._progress, Parcel(nodes)),
        )

    def run(self, saves: bool) -> tuple[Rounds, bool]:
        """Run one step. Return its rounds, and whether early stopping has ended the fit."""
        start = self._progress.step
        commit = self._booster.run(Window(start, start + self._step_rounds, saves))
        self._progress = commit.progress
        return Rounds(commit.progress, self._booster.nodes[-1]), commit.stopped

    def assemble(self) -> AutoModel:
        member = Member(self._recipe.name, 1.0, self._recipe.formulas, self._booster.assemble())
        return AutoModel(self._schema, [member], self._statistics)
