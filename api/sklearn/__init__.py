"""Estimators for scikit-learn's pipelines and searches."""

try:
    import sklearn as _sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        "stampflow.sklearn needs scikit-learn, which Stampflow's `sklearn` extra installs: "
        'pip install "scikit-learn>=1.7.2"',
        name="sklearn",
    ) from error

from ..core.public import publish_names
from .nets import MLPClassifier, MLPRegressor, TabularNetClassifier, TabularNetRegressor
from .trees import BoostedTreesClassifier, BoostedTreesRegressor

__all__ = [
    "BoostedTreesClassifier",
    "BoostedTreesRegressor",
    "MLPClassifier",
    "MLPRegressor",
    "TabularNetClassifier",
    "TabularNetRegressor",
]

publish_names(globals())
