"""The pipeline steps whose runs lie in `stored`, as a user of release 0.1.0 called them."""

import json
from pathlib import Path

import keras_tuner
from tfx.types import Channel, standard_artifacts

import tfx_k8s_trainer
from tfx_k8s_trainer import executor

# A root's path is part of what names a run, so the runs are found only in the place where they were made.
ROOT = Path("/tmp/released")
PROGRAMS = Path(__file__).parent / "programs"
STORED = Path(__file__).parent / "stored"


def failed(execution):
    args = {"framework": "pytorch", "num_workers": 1, "max_restarts": 2}
    return _train("Failed", execution, "crashing.py", args)


def unpublished(execution):
    return _train("Unpublished", execution, "saving.py", {"framework": "jax", "num_workers": 2})


def search(execution):
    space = keras_tuner.HyperParameters()
    space.Choice("rate", [0.3, 0.6, 9.0])
    tuner = tfx_k8s_trainer.Tuner(
        examples=Channel(type=standard_artifacts.Examples),
        module_file=str(PROGRAMS / "saving.py"),
        search_space=space,
        minimize="loss",
        max_trials=3,
        early_stopping=False,
    )
    best = _artifact("HyperParameters", f"Search/best_hyperparameters/{execution}")
    results = _artifact("TunerResults", f"Search/tuner_results/{execution}")
    properties = _properties("saving.py", {"framework": "jax", "num_workers": 1})
    properties["search"] = tuner.exec_properties["search"]
    outputs = {"best_hyperparameters": [best], "tuner_results": [results]}
    tuner.executor_spec.executor_class().Do(_inputs(), outputs, properties)
    return best


def _train(node, execution, program, args):
    model = _artifact("Model", f"{node}/model/{execution}")
    model_run = _artifact("ModelRun", f"{node}/model_run/{execution}")
    outputs = {"model": [model], "model_run": [model_run]}
    executor.GenericExecutor().Do(_inputs(), outputs, _properties(program, args))
    return model


def _inputs():
    examples = _artifact("Examples", "examples")
    examples.split_names = '["train", "eval"]'
    return {"examples": [examples]}


def _properties(program, args):
    config = {executor.TRAINING_ARGS_KEY: {"backend": "local", **args}}
    return {
        "module_file": str(PROGRAMS / program),
        "train_args": "{}",
        "eval_args": "{}",
        "custom_config": json.dumps(config),
    }


def _artifact(kind, path):
    artifact = getattr(standard_artifacts, kind)()
    artifact.uri = str(ROOT / path)
    return artifact
