"""Tune trees with Ray Tune. It needs `ray[tune]`. First run `stampflow demo --save .`."""

from pathlib import Path

from ray import tune

import stampflow as sf

FOLDER = Path.cwd()  # A trial runs in a folder of its own.


class Trial(tune.Trainable):
    """Tune reuses each actor for many trials, so an actor reads and bins the tables once."""

    def setup(self, config):
        self.data = sf.Dataset(FOLDER / "flights", label="late")
        self.valid = sf.Dataset(FOLDER / "held-out.csv")
        self.n_fits = 0

    def reset_config(self, config):
        return True

    def step(self):
        trees = sf.BoostedTrees(early_stopping=10, **self.config)
        model = sf.train(self.data, model=trees, valid=self.valid, quiet=True)
        self.n_fits += 1
        return model.metrics | {"fits_of_this_actor": self.n_fits, "done": True}


results = tune.Tuner(
    tune.with_resources(Trial, {"cpu": 1}),
    param_space={"learning_rate": tune.loguniform(0.03, 0.5), "max_depth": tune.randint(3, 11)},
    tune_config=tune.TuneConfig(metric="log_loss", mode="min", num_samples=8, reuse_actors=True),
    run_config=tune.RunConfig(
        storage_path=str(FOLDER / "tune"),
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
    ),
).fit()
best = results.get_best_result()
print(best.metrics["log_loss"], best.config)
