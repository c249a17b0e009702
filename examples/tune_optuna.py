"""Tune trees with Optuna, which prunes poor trials. First run `stampflow demo --save .`."""

import optuna

import stampflow as sf

data, valid = sf.Dataset("flights/", label="late"), sf.Dataset("held-out.csv")


def objective(trial):
    def prune(step, losses):
        trial.report(losses["log_loss"], step)
        if trial.should_prune():
            raise optuna.TrialPruned

    trees = sf.BoostedTrees(
        learning_rate=trial.suggest_float("learning_rate", 0.01, 0.5, log=True),
        max_depth=trial.suggest_int("max_depth", 3, 10),
        l2=trial.suggest_float("l2", 0.1, 100, log=True),
        early_stopping=10,
    )
    return sf.train(data, model=trees, valid=valid, callbacks=prune, quiet=True).metrics["log_loss"]


study = optuna.create_study(
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=5),
)
study.optimize(objective, n_trials=15)
print(study.best_value, study.best_params)
