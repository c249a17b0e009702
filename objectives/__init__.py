"""The losses that trees can be fitted to."""

from ..accumulators.exchange import Exchange
from ..core.cpu.threads import ThreadPool
from ..tables.schema.schema import Target
from ..tables.shards.targets import Targets
from ..trees.settings import BoostedTrees
from .base import Objective
from .classification import Classification
from .ranking import LambdaRank
from .regression import Regression


def make_objective(
    target: Target, settings: BoostedTrees, rows: Targets, exchange: Exchange, pool: ThreadPool
) -> Objective:
    kind: type[Objective] = Classification if target.classes else Regression
    if target.objective == "lambdarank":
        kind = LambdaRank
    elif target.objective == "custom":
        from .custom import Custom as kind  # Only now: it loads the graph library.
    return kind(target, settings, rows, exchange, pool)
