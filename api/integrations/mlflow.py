"""The MLflow flavour `stampflow`, and a callback that logs a job's metrics."""

import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mlflow
from mlflow.exceptions import MlflowException

from .. import __version__
from ..core.checks import check_choice
from ..core.errors import DataError, SettingError
from ..model import Model, load
from ..tables.formats.sources import list_locations

__all__ = ["FLAVOR_NAME", "MLflowCallback", "load_model", "log_model", "save_model"]

FLAVOR_NAME = "stampflow"
_FILE = "model.stampflow"
_METHODS = "predict", "predict_proba", "predict_raw"


def save_model(
    model: Model,
    path: str | Path,
    *,
    method: str = "predict",
    pip_requirements: Sequence[str] | str | None = None,
    mlflow_model: Any = None,
    **options: Any,
) -> None:
    """Write a model as an MLflow model, with the flavours `stampflow` and `python_function`.

    Args:
        method: What `python_function`, and so `mlflow models serve`, answers with: "predict",
            "predict_proba" or "predict_raw".
        pip_requirements: By default, this version of Stampflow.
        options: Other keywords of `mlflow.pyfunc.save_model`, such as `input_example`.
    """
    if not isinstance(model, Model):
        raise SettingError(f"model must be what train or load returns, not {model!r}")
    check_choice("method", method, _METHODS)
    if method == "predict_proba" and model.classes is None:
        raise SettingError(f"a {model.objective} model has no probabilities; use predict")
    if pip_requirements is None and "conda_env" not in options:
        pip_requirements = [f"stampflow=={__version__}", *options.pop("extra_pip_requirements", ())]
    described = mlflow.models.Model() if mlflow_model is None else mlflow_model
    described.add_flavor(FLAVOR_NAME, stampflow_version=__version__, fingerprint=model.fingerprint)
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, _FILE))
        mlflow.pyfunc.save_model(
            str(path),
            loader_module=__name__,
            data_path=str(Path(folder, _FILE)),
            mlflow_model=described,
            model_config={"method": method},
            pip_requirements=pip_requirements,
            **options,
        )


def log_model(model: Model, name: str = "model", **options: Any) -> Any:
    """Log a model, with its settings as parameters, and return MLflow's `ModelInfo`.

    `options` are keywords of `save_model`, or of MLflow's own, such as `registered_model_name`.
    """
    if isinstance(model, Model):
        settings = model.inspect()["settings"].items()
        options.setdefault("params", {k: v for k, v in settings if not isinstance(v, dict)})
    flavor = sys.modules[__name__]
    return mlflow.models.Model.log(None, flavor, name=name, model=model, **options)


def load_model(model_uri: str, dst_path: str | None = None) -> Model:
    """Return the model at a path, or at a URI such as `models:/NAME/1`. None of its code runs."""
    folder = mlflow.artifacts.download_artifacts(str(model_uri), dst_path=dst_path)
    if FLAVOR_NAME not in mlflow.models.Model.load(folder).flavors:
        raise SettingError(f"{model_uri} has no {FLAVOR_NAME} flavour")
    return load(Path(folder, "data", _FILE))


class MLflowCallback:
    """A callback of `train` that logs each round's or epoch's metrics to a run.

    By default that is the active run, which MLflow starts if there is none.
    """

    def __init__(self, run_id: str | None = None) -> None:
        self._run_id = run_id

    def __call__(self, step: int, losses: Mapping[str, float]) -> None:
        metrics = {re.sub(r"[^\w\-. :/]", "_", name): value for name, value in losses.items()}
        mlflow.log_metrics(metrics, step=step, run_id=self._run_id)


class _PythonFunction:
    def __init__(self, model: Model, method: str) -> None:
        check_choice("method", method, _METHODS)
        self._model, self._method = model, method

    def get_raw_model(self) -> Model:
        return self._model

    def predict(self, data: Any, params: Any = None) -> Any:
        try:
            if list_locations(data):  # A request must not make the server open a file or a URI.
                raise DataError("the input must be rows, not a path")
            return getattr(self._model, self._method)(data)
        except DataError as error:  # The server then answers 400, with the reason.
            raise MlflowException.invalid_parameter_value(str(error)) from error


def _load_pyfunc(path: str, model_config: Mapping[str, Any]) -> _PythonFunction:
    """MLflow calls this by its name."""
    return _PythonFunction(load(path), model_config["method"])
