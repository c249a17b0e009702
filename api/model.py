"""A trained model: prediction, evaluation, explanation, saving and loading."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .accumulators.exchange import Exchange
from .actors.group import LinkedGroup
from .cluster.courses import Settings
from .core.archive import Archive, read_archive, write_archive
from .core.cpu.jit import Array, Floats2, announcing_compiles
from .core.cpu.threads import ThreadPool, resolve_threads
from .core.errors import ArchiveError, SettingError, UnknownOpError, warn
from .core.tensors import hash_table
from .export import export_model
from .objectives import make_objective
from .progress import say, to_json
from .tables.labelled import Labelled, index_for_schema, index_for_scoring
from .tables.schema.schema import ClassLabel, Schema, describe_unseen
from .tables.schema.serialization import restore_schema, store_schema
from .tables.shards.shard import Shard
from .tables.trained_model import TrainedModel, score_shard
from .trees import BoostedTrees
from .trees import settings as tree_settings
from .trees.model.ensemble import Ensemble
from .trees.model.explainer import Explainer


class Model:
    """What `train` and `load` return. It does not change, so threads can share it.

    Its methods take any `data` that `train` does. Columns are matched by name, and an array's by
    position. A category that training did not see is treated as missing, with a warning.
    """

    def __init__(
        self,
        schema: Schema,
        learned: TrainedModel,
        settings: Settings,
        run: Mapping[str, Any],
        recoveries: int = 0,
    ) -> None:
        #: How often the job that made it went back to a commit. It is not saved.
        self.recoveries = recoveries
        self._schema, self._learned, self._settings, self._run = schema, learned, settings, run

    @property
    def objective(self) -> str:
        return self._schema.target.objective

    @property
    def classes(self) -> list[ClassLabel] | None:
        """The class labels, sorted, and as they were in the table. None for regression."""
        return list(self._schema.target.classes) or None

    @property
    def features(self) -> list[str]:
        return [feature.name for feature in self._schema.features]

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def weights(self) -> dict[str, Array]:
        """A network's parameters and states by name, as read-only arrays."""
        if (weights := getattr(self._learned, "weights", None)) is None:
            raise SettingError("only a network has weights")
        return dict(weights)

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics on the validation table, or on the training table if there was none."""
        metrics = self._run["metrics"]
        return {name: math.nan if value is None else value for name, value in metrics.items()}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of all that was learned, and not of names, settings or how the job was run."""
        info, tables = store_schema(self._schema)
        # The class 1 is one class, whether the table had it as 1, 1.0 or true.
        classes = [c if isinstance(c, str) else float(c) for c in self._schema.target.classes]
        learned = *self._learned.list_learned(), tables["vocabularies"]
        parts = [info["objective"], classes, *map(hash_table, learned)]
        parts += self._schema.target.quantiles
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def predict(self, data: Any, *, offset: Any = None, threads: int | None = None) -> Array:
        """Return each row's likeliest class, or its value; (rows, outputs) if it has several.

        If training had offsets, `offset` is by default the same columns.
        """
        found = self._schema.target.inverse_link(self._score_table(data, offset, threads))
        return np.asarray(self._classes[found.argmax(axis=0)]) if self.classes else _by_rows(found)

    @functools.cached_property
    def _classes(self) -> Array:
        classes = self._schema.target.classes
        return np.array(classes, object if isinstance(classes[0], str) else None)

    def predict_proba(self, data: Any, *, offset: Any = None, threads: int | None = None) -> Array:
        """Return probabilities of shape (rows, classes), in the order of `classes`."""
        if self.classes is None:
            raise SettingError(f"a {self.objective} model has no probabilities; use predict")
        return _by_rows(self._schema.target.inverse_link(self._score_table(data, offset, threads)))

    def predict_raw(self, data: Any, *, offset: Any = None, threads: int | None = None) -> Array:
        """Return the scores, before any sigmoid, softmax, `exp` or sorting of quantiles."""
        return _by_rows(self._score_table(data, offset, threads))

    def evaluate(
        self,
        data: Any,
        label: Any = None,
        *,
        weight: Any = None,
        offset: Any = None,
        query: Any = None,
        drop_missing_labels: bool = False,
        threads: int | None = None,
    ) -> dict[str, float]:
        """Return the objective's metrics, such as auc, log_loss and accuracy, or rmse and mae.

        `label`, `weight`, `offset` and `query` are a column's name or an array. By default they are
        the columns that training used; without that weight column, the rows count alike.
        """
        schema, table = self._schema, Labelled(data, label, weight, offset, query)
        with _working(threads) as pool:
            index, roles = index_for_schema(table, schema, pool.map, "the table")
            shard = Shard(index.shard(0, 1), pool)
            roles = dataclasses.replace(roles, drop_missing_labels=drop_missing_labels)
            for warning in shard.survey(roles).review("the table"):
                warn(warning)
            settings = (
                self._settings if isinstance(self._settings, BoostedTrees) else BoostedTrees()
            )
            rows, alone = shard.read_targets(schema.target), Exchange(LinkedGroup(), 0)
            objective = make_objective(schema.target, settings, rows, alone, pool)
            return objective.measure(self._score_shard(shard))

    def importance(self, kind: str = "gain") -> dict[str, float]:
        """Return each feature's total "gain" over its splits, or with "split" their number."""
        return self._get_explainer("importance").measure_importance(kind)

    def explain(self, data: Any, *, offset: Any = None, threads: int | None = None) -> Array:
        """Return exact SHAP values, whose last axis sums to `predict_raw`.

        The shape is (rows, features + 1), or (rows, outputs, features + 1) if there are several.
        The last is the bias, which includes any offset.
        """
        explainer = self._get_explainer("explain")
        with _working(threads) as pool:
            shard, offsets = _open(data, offset, self._schema, pool)
            values = _report_unseen(*explainer.explain(shard, pool))
            if offsets:
                values[:, :, -1] += shard.read_offsets(offsets).T
        return values if values.shape[1] > 1 else values[:, 0]

    def leaf_indices(self, data: Any, *, threads: int | None = None) -> Array:
        """Return int32 (rows, trees): the node in which each row ends, as `dump` numbers it."""
        explainer = self._get_explainer("leaf_indices")
        with _working(threads) as pool:
            shard, _ = _open(data, None, dataclasses.replace(self._schema, offsets=()), pool)
            return _report_unseen(*explainer.find_leaves(shard, pool))

    def dump(self, tree: int = 0) -> str:
        """Return one tree as text, with a line per node."""
        return self._get_explainer("dump").dump(tree)

    def _get_explainer(self, method: str) -> Explainer:
        if self._explainer is None:
            raise SettingError(f"{method} is for trees, and this model is a network")
        return self._explainer

    @functools.cached_property
    def _explainer(self) -> Explainer | None:
        learned = self._learned
        return Explainer(learned, self._schema) if isinstance(learned, Ensemble) else None

    def inspect(self) -> dict[str, Any]:
        """Return what the model is and how it was trained, as plain JSON values."""
        features = [
            {"name": feature.name, "kind": str(feature.kind), **more}
            | ({} if feature.vocabulary is None else {"categories": len(feature.vocabulary)})
            | ({"shape": list(feature.shape)} if feature.shape else {})
            for feature, more in zip(
                self._schema.features, self._learned.describe_features(), strict=True
            )
        ]
        labels = [label.name for label in self._schema.target.labels]
        return {
            "model": self._learned.family,
            "fingerprint": self.fingerprint,
            "objective": self.objective,
            "label": labels if len(labels) > 1 else labels[0],
            "classes": self.classes,
            **self._learned.summarize(),
            **json.loads(to_json(self._run)),
            "settings": _store_settings(self._settings),
            "features": features,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. Whatever was at `path` stays until the new file is complete."""
        write_archive(path, self._to_archive())

    def export(self, path: str | os.PathLike[str], format: str = "onnx") -> None:
        """Write the model as "onnx", or trees as the JSON of "xgboost", in the way of `save`.

        What the format cannot hold raises `SettingError`.
        """
        export_model(path, format, self._schema, self._learned, self._settings, self.fingerprint)

    def _to_archive(self) -> Archive:
        schema, tables = store_schema(self._schema)
        info = {
            "family": self._learned.family,
            "fingerprint": self.fingerprint,
            "schema": schema,
            "settings": _store_settings(self._settings),
            "run": json.loads(to_json(self._run)),
        }
        return Archive("model", info, tables | self._learned.store())

    def _score_table(self, data: Any, offset: Any, threads: int | None) -> Floats2:
        if offset is None and (values := self._schema.encode_few(data)) is not None:
            if threads is not None:
                resolve_threads(threads)
            return self._learned.score(values)
        with _working(threads) as pool:
            return self._score_shard(*_open(data, offset, self._schema, pool))

    def _score_shard(self, shard: Shard, offsets: Sequence[str] = ()) -> Floats2:
        return _report_unseen(*score_shard(self._learned, self._schema, shard, offsets))

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_archive, (self._to_archive(),)

    def __repr__(self) -> str:
        return (
            f"<stampflow.Model: {self.objective}, {self._learned.describe()}, "
            f"{len(self.features)} features, fingerprint {self.fingerprint[:16]}>"
        )


def _open(data: Any, offset: Any, schema: Schema, pool: ThreadPool) -> tuple[Shard, Sequence[str]]:
    """Return a table to predict, and the names of its offsets."""
    index, offsets = index_for_scoring(Labelled(data, offset=offset), schema, pool.map)
    return Shard(index.shard(0, 1), pool), offsets


def _report_unseen(result: Array, unseen: Counter[str]) -> Array:
    if unseen:
        warn(describe_unseen(unseen))
    return result


def _by_rows(values: Floats2) -> Array:
    return np.ascontiguousarray(values.T if len(values) > 1 else values[0])


@contextlib.contextmanager
def _working(threads: int | None) -> Iterator[ThreadPool]:
    with announcing_compiles(say), ThreadPool(resolve_threads(threads)) as pool:
        yield pool


def load(path: str | os.PathLike[str]) -> Model:
    """Read a saved model. It is checked in full, and no code in the file can run."""
    archive = read_archive(path, "model")
    try:
        return _from_archive(archive)
    except UnknownOpError as error:
        raise ArchiveError(
            f"{path} needs a custom op: {error}; on the command line, pass --ops FILE.py"
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ArchiveError(f"{path} is not a sound model: {error}") from error


def _store_settings(settings: Settings) -> dict[str, Any]:
    if isinstance(settings, BoostedTrees):
        stored = tree_settings.store_settings(settings)
    else:
        from .nets.settings import store_settings

        stored = store_settings(settings)
    return dict(json.loads(json.dumps(stored)))


def _from_archive(archive: Archive) -> Model:
    info, tables = archive.info, archive.tables
    schema = restore_schema(info["schema"], tables)
    parts: tuple[TrainedModel, Settings]
    if info["family"] == "trees":
        parts = Ensemble.restore(schema, tables), tree_settings.restore_settings(info["settings"])
    elif info["family"] == "network":
        from .nets.model.network import TrainedNetwork
        from .nets.settings import restore_settings

        parts = TrainedNetwork.restore(schema, tables), restore_settings(info["settings"])
    else:
        raise ValueError(f"this Stampflow has no model family {info['family']!r}")
    model = Model(schema, parts[0], parts[1], dict(info["run"]))
    if model.fingerprint != info["fingerprint"]:
        raise ValueError("its contents do not have its fingerprint")
    return model
