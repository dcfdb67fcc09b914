"""A trial that only waits, and notes when it did. As a run_fn, as a tuner_fn, and for Ray Tune."""

import json
import time
import types


def wait(config, x):
    began = time.time()
    time.sleep(config["seconds"])
    with open(config["marks"], "a") as marks:
        marks.write(json.dumps([x, began, time.time()]) + "\n")
    return x


def run_fn(fn_args):
    from tfx_k8s_trainer import worker

    worker.report(loss=wait(fn_args.custom_config, fn_args.hyperparameters["values"]["x"]))


def tuner_fn(fn_args):
    import keras_tuner
    from keras_tuner.engine.base_tuner import BaseTuner

    class Waiting(BaseTuner):
        def run_trial(self, trial):
            return wait(fn_args.custom_config, trial.hyperparameters["x"])

    space = keras_tuner.HyperParameters()
    space.Choice("x", list(range(fn_args.custom_config["trials"])))
    tuner = Waiting(keras_tuner.oracles.GridSearchOracle(hyperparameters=space), directory=fn_args.working_dir)
    return types.SimpleNamespace(tuner=tuner, fit_kwargs={})
