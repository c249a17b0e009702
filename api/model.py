"""`Model`, which is what users see of a trained model, and its saved file."""

import contextlib
import functools
import hashlib
import io
import json
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from .actors.families import Settings, find_family
from .actors.scoring import PackedModel
from .cluster import Cluster
from .cluster.datasets import DatasetHandle
from .cluster.loading import evaluate_model
from .cluster.recovery import Recovery
from .core.archive import Archive, decode_archive, encode_archive, read_archive, write_archive
from .core.cpu.jit import Array, Floats2
from .core.errors import ArchiveError, SettingError, UnknownOpError
from .core.public import public
from .core.settings import to_json_values
from .core.tensors import hash_table
from .dataset import borrow_dataset, choose_cluster
from .exporting import export_model
from .objectives.registry import check_stored_target, find_objective
from .predictor import Predictor, open_features, open_table, warn_of_unseen
from .progress import ProgressLogger, say, to_json
from .running import borrow_workers
from .tables.schema.schema import OWN_LOSS, ClassLabel, Schema
from .tables.schema.serialization import restore_schema, store_schema
from .tables.table_spec import TableSpec
from .tables.trained_model import TrainedModel
from .trees.model.explainer import Explainer

_Result = TypeVar("_Result")


@public
class Model:
    """A trained model, as `train` and `load` return it. Threads can share it.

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
        self._packed, self._family = PackedModel(schema, learned), find_family(learned.family)
        self._link_function = find_objective(self.objective).link_function
        self._explainer: Explainer | None = None
        self._predictor = Predictor(schema, learned, settings)

    @property
    def objective(self) -> str:
        """The name of the objective that it was trained with."""
        return self._schema.target.objective

    @property
    def classes(self) -> list[ClassLabel] | None:
        """The class labels as they were in the table: sorted, or with `positive` last."""
        return list(self._schema.target.classes) or None

    @property
    def features(self) -> list[str]:
        """The names of the columns that it predicts from, in order."""
        return [feature.name for feature in self._schema.features]

    @property
    def settings(self) -> Settings:
        """The settings that it was trained with, such as a `BoostedTrees`."""
        return self._settings

    @property
    def weights(self) -> dict[str, Array]:
        """A network's parameters and states by name, as read-only arrays."""
        return self._family.get_weights(self._learned)

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics on the validation table, or on the training table if there was none."""
        metrics = self._run["metrics"]
        return {name: math.nan if value is None else value for name, value in metrics.items()}

    @property
    def history(self) -> dict[str, dict[str, list[float]]]:
        """The value after each round or epoch, as `history[table][metric]`."""
        return {
            table: {name: np.array(values, float).tolist() for name, values in metrics.items()}
            for table, metrics in self._run.get("history", {}).items()
        }

    @property
    def best_round(self) -> int | None:
        """The rounds or epochs after which the watched metric was best, if one was watched."""
        return self._run.get("best_round")

    @property
    def _summary(self) -> dict[str, Any]:
        return {name: value for name, value in self._run.items() if name != "history"}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of all that was learned, and not of names, settings or how the job was run."""
        info, tables = store_schema(self._schema)
        # The class 1 is one class, whether the table had it as 1, 1.0 or true.
        names = self._schema.target.class_names or self._schema.target.classes
        classes = [c if isinstance(c, str) else float(c) for c in names]
        learned = *self._learned.list_learned(), tables["vocabularies"]
        parts = [info["objective"], classes, *map(hash_table, learned)]
        parts += self._schema.target.quantiles
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def predict(
        self,
        data: Any,
        *,
        offset: Any = None,
        threads: int | None = None,
        rounds: int | None = None,
        output: str | None = None,
        device: str | None = None,
    ) -> Array:
        """Return each row's likeliest class, or its value; (rows, outputs) if it has several.

        If training had offsets, `offset` is by default the same columns. With `rounds`, only the
        trees of that many are used. `output` names another output or an inner layer of a network.
        `device="cuda"` scores with trees on a GPU.
        """
        predictor = self._predictor.keep_rounds(rounds).to_device(device)
        if output is not None or self.objective == OWN_LOSS:
            name = ".prediction" if output is None else output
            return predictor.compute_output(data, name, offset, threads)
        predictions = self._link_function.inverse(predictor.score(data, offset, threads))
        if self.classes is None:
            return _by_rows(predictions)
        return np.asarray(self._classes[predictions.argmax(axis=0)])

    @functools.cached_property
    def _classes(self) -> Array:
        classes = self._schema.target.classes
        return np.array(classes, object if isinstance(classes[0], str) else None)

    def predict_proba(
        self,
        data: Any,
        *,
        offset: Any = None,
        threads: int | None = None,
        rounds: int | None = None,
        device: str | None = None,
    ) -> Array:
        """Return probabilities of shape (rows, classes), in the order of `classes`."""
        if self.classes is None:
            raise SettingError(f"a {self.objective} model has no probabilities; use predict")
        scores = self._predictor.keep_rounds(rounds).to_device(device).score(data, offset, threads)
        return _by_rows(self._link_function.inverse(scores))

    def predict_raw(
        self,
        data: Any,
        *,
        offset: Any = None,
        threads: int | None = None,
        rounds: int | None = None,
        device: str | None = None,
    ) -> Array:
        """Return the scores, before any sigmoid, softmax, `exp` or sorting of quantiles."""
        predictor = self._predictor.keep_rounds(rounds).to_device(device)
        if "" in getattr(self._learned, "outputs", ()) and not self._schema.offsets:
            return predictor.compute_output(data, "", offset, threads)
        return _by_rows(predictor.score(data, offset, threads))

    def to_torch(self, module: _Result) -> _Result:
        """Write the weights and buffers into a module like the one imported, and return it."""
        from .nets.torch_module import require_torch

        require_torch("to_torch")
        from .graph.interop.torch.importer import write_weights

        write_weights(module, self.weights)
        return module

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
        the columns that training used; without that weight column, the rows count alike. A
        `Dataset` is measured where its rows are.
        """
        with borrow_dataset(TableSpec(data, label, weight, offset, query)) as dataset:
            cluster = choose_cluster(data)
            return self._run_on(dataset, cluster, threads, evaluate_model, drop_missing_labels)

    def _run_on(
        self,
        dataset: DatasetHandle,
        cluster: Cluster | None,
        threads: int | None,
        function: Callable[..., _Result],
        argument: Any,
    ) -> _Result:
        """Run `evaluate_model` or `score_fold` where the rows of a dataset are."""
        packed, settings = self._packed, self._settings.extract_objective()
        with (
            ProgressLogger() as logger,
            borrow_workers(cluster, threads, say, limits_libraries=False) as workers,
        ):
            attempt = functools.partial(function, packed, settings, dataset, argument, logger)
            return Recovery(workers, logger).run_with_retries(attempt)

    def importance(self, kind: str = "gain") -> dict[str, float]:
        """Return each feature's total "gain" over its splits, or with "split" their number."""
        return self._get_explainer("importance").measure_importance(kind)

    def explain(self, data: Any, *, offset: Any = None, threads: int | None = None) -> Array:
        """Return exact SHAP values, whose last axis sums to `predict_raw`.

        The shape is (rows, features + 1), or (rows, outputs, features + 1) if there are several.
        The last is the bias, which includes any offset.
        """
        explainer = self._get_explainer("explain")
        with open_table(data, offset, self._schema, threads) as (shard, offsets, pool):
            values = warn_of_unseen(*explainer.explain(shard, pool))
            if offsets:
                values[:, :, -1] += shard.read_offsets(offsets).T
        return values if values.shape[1] > 1 else values[:, 0]

    def leaf_indices(self, data: Any, *, threads: int | None = None) -> Array:
        """Return int32 (rows, trees): the node in which each row ends, as `dump` numbers it."""
        explainer = self._get_explainer("leaf_indices")
        with open_features(data, self._schema, threads) as (shard, pool):
            return warn_of_unseen(*explainer.find_leaves(shard, pool))

    def dump(self, tree: int = 0) -> str:
        """Return one tree as text, with a line per node."""
        return self._get_explainer("dump").dump(tree)

    @property
    def _has_gains(self) -> bool:
        with contextlib.suppress(SettingError):
            return bool(self._get_explainer("importance"))
        return False

    def _get_explainer(self, method: str) -> Explainer:
        if self._explainer is None:
            self._explainer = self._family.make_explainer(self._learned, self._schema, method)
        return self._explainer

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
            **json.loads(to_json(self._summary)),
            "settings": self._store_settings(),
            "features": features,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. Whatever was at `path` stays until the new file is complete."""
        write_archive(path, self._to_archive())

    def export(
        self, path: str | os.PathLike[str], format: str = "onnx", *, tolerance: float = 0.0
    ) -> None:
        """Write the model as "onnx", or trees as the JSON of "xgboost", in the way of `save`.

        What the format cannot hold raises `SettingError`. So does a model that XGBoost, which
        rounds its input to float32, would predict otherwise for more than the share `tolerance` of
        the training rows.
        """
        parts = self._schema, self._learned, self._settings, self.fingerprint
        export_model(*parts, path, format, tolerance)

    def _to_archive(self) -> Archive:
        schema, tables = store_schema(self._schema)
        info = {
            "family": self._learned.family,
            "fingerprint": self.fingerprint,
            "schema": schema,
            "settings": self._store_settings(),
            "run": json.loads(to_json(self._run)),
        }
        return Archive("model", info, tables | self._learned.store())

    def _store_settings(self) -> dict[str, Any]:
        return dict(to_json_values(self._family.store_settings(self._settings)))

    def __getstate__(self) -> bytes:
        """Return the bytes of its saved file, whose format has a version."""
        encode_archive(file := io.BytesIO(), self._to_archive())
        return file.getvalue()

    def __setstate__(self, state: bytes) -> None:
        archive = decode_archive(io.BytesIO(state), "the pickle", "model")
        vars(self).update(vars(_from_archive(archive)))

    def _repr_html_(self) -> str:
        """Return the summary that a notebook shows."""
        from .report.notebook import describe_model

        gains = self.importance() if self._has_gains else {}
        return describe_model(self.inspect(), self._learned.describe(), gains)

    def __repr__(self) -> str:
        return (
            f"<stampflow.Model: {self.objective}, {self._learned.describe()}, "
            f"{len(self.features)} features, fingerprint {self.fingerprint[:16]}>"
        )


def _by_rows(values: Floats2) -> Array:
    return np.ascontiguousarray(values.T if len(values) > 1 else values[0])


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


def _from_archive(archive: Archive) -> Model:
    info, tables = archive.info, archive.tables
    schema, family = restore_schema(info["schema"], tables), find_family(info["family"])
    check_stored_target(schema.target)
    learned = family.restore_model(schema, tables)
    model = Model(schema, learned, family.restore_settings(info["settings"]), dict(info["run"]))
    if model.fingerprint != info["fingerprint"]:
        raise ValueError("its contents do not have its fingerprint")
    return model
