"""One class is all that a new objective takes."""

import numpy as np
import pytest

import stampflow as sf
from stampflow.objectives.base import OBJECTIVES, copy_weighted
from stampflow.objectives.regression import Regression
from stampflow.tables.schema.label_stats import LabelRange
from support import fit


@pytest.fixture
def doubling():
    class Doubling(Regression):
        """Its best score is twice the label."""

        name = loss_name = "doubling"
        label_range = LabelRange(-9, 9, "a digit")

        @classmethod
        def build_loss(cls, inputs):
            return (inputs.scores - 2 * inputs.labels) ** 2

        def base_score(self):
            return self._optimize_constant(np.zeros(1))

        def _compute_row_losses(self, scores, labels):
            return (scores - 2 * labels) ** 2 / 2

        _choose_formula = None  # NumPy does the work.

        def _derive(self, scores, gradients, hessians, peaks):
            gradients[:], hessians[:] = scores - 2 * self._rows.labels, 1
            self._pool.run(
                copy_weighted, gradients, hessians, self._weights, gradients, hessians, peaks
            )

    yield Doubling.name
    del OBJECTIVES[Doubling.name]


@pytest.mark.parametrize("family", [sf.BoostedTrees, sf.MLP])
def test_both_families_train_save_and_check_labels_by_it(doubling, tmp_path, family):
    x = np.linspace(-1, 1, 2000)[:, None]
    model = fit(x, x[:, 0], family(objective=doubling))
    model.save(tmp_path / "model")
    assert sf.load(tmp_path / "model").predict(x) == pytest.approx(2 * x[:, 0], abs=0.1)
    assert model.metrics["doubling"] < 1e-3
    with pytest.raises(sf.DataError, match="it must be a digit"):
        fit(x, 10 * x[:, 0], family(objective=doubling))
    with pytest.raises(sf.SettingError, match="XGBoost"):
        model.export(tmp_path / "model.json", "xgboost")
