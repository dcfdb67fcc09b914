"""The modules in TFX's wheel that define a `run_fn`, and what each needs to run."""

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

TFX_FOLDER = Path(importlib.util.find_spec("tfx").origin).parent

_TAXI = "examples/chicago_taxi_pipeline/taxi_utils.py"
_PENGUIN = "examples/penguin/penguin_utils_base.py"
_TAXI_TEMPLATE = "experimental/templates/taxi/models"


@dataclass(frozen=True)
class Module:
    path: str  # within TFX's folder
    data: str
    # The file with its preprocessing_fn. Modules that have the same one name one file, and so share a Transform.
    preprocessing: str | None
    framework: str = "tensorflow"
    needs_keras_2: bool = False
    package: str | None = None  # one that the development environment lacks


def _with_own_preprocessing(path: str, data: str, **options: bool | str) -> Module:
    return Module(path, data, preprocessing=path, **options)


MODULES = (
    _with_own_preprocessing("examples/chicago_taxi_pipeline/taxi_utils_native_keras.py", "taxi"),
    _with_own_preprocessing(_TAXI, "taxi"),
    Module("components/testdata/module_file/trainer_module.py", "taxi", _TAXI),
    Module("examples/bigquery_ml/taxi_utils_bqml.py", "taxi", _TAXI, needs_keras_2=True),
    Module("examples/custom_components/slack/example/taxi_utils_slack.py", "taxi", _TAXI, needs_keras_2=True),
    _with_own_preprocessing("examples/airflow_workshop/taxi/setup/dags/taxi_utils.py", "taxi", needs_keras_2=True),
    Module(f"{_TAXI_TEMPLATE}/keras_model/model.py", "taxi", f"{_TAXI_TEMPLATE}/preprocessing.py"),
    Module("examples/penguin/penguin_utils_keras.py", "penguin", _PENGUIN),
    Module("experimental/templates/penguin/models/model.py", "penguin", _PENGUIN, needs_keras_2=True),
    Module("examples/penguin/experimental/penguin_utils_sklearn.py", "penguin", preprocessing=None),
    Module("examples/penguin/penguin_utils_flax_experimental.py", "penguin", _PENGUIN, framework="jax", package="flax"),
    Module(
        "examples/penguin/penguin_utils_tfdf_experimental.py",
        "penguin",
        _PENGUIN,
        needs_keras_2=True,
        package="tensorflow_decision_forests",
    ),
    # Only its tuner_fn calls Google Cloud.
    _with_own_preprocessing(
        "examples/penguin/penguin_utils_cloud_tuner.py", "penguin", needs_keras_2=True, package="tensorflow_cloud"
    ),
    _with_own_preprocessing("examples/imdb/imdb_utils_native_keras.py", "imdb"),
    _with_own_preprocessing("examples/mnist/mnist_utils_native_keras.py", "mnist"),
)
NEED_THE_NETWORK = {
    "examples/bert/cola/bert_cola_utils.py": "it downloads BERT from TF Hub",
    "examples/bert/mrpc/bert_mrpc_utils.py": "it downloads BERT from TF Hub",
}


def unlisted() -> list[str]:
    """Modules that another version of TFX has added. They are not run unread, as they may use the network."""
    listed = {module.path for module in MODULES} | set(NEED_THE_NETWORK)
    found = {
        str(file.relative_to(TFX_FOLDER))
        for file in TFX_FOLDER.rglob("*.py")
        if re.search(rb"^def run_fn\b", file.read_bytes(), re.MULTILINE)
    }
    return sorted(found - listed)
