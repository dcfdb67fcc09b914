"""Data sets that have been through ExampleGen, StatisticsGen, SchemaGen and Transform, as a pytest plug-in.

Each is computed once in a run of pytest, by whichever of xdist's workers needs it first. Tests only read these files,
and write to a root of their own. The exception is `taxi_root`, which one test holds at a time.
"""

import contextlib
import fcntl
import importlib.resources
import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from pipelines.taxi import create_pipeline
from tests.support import taxi

SPLIT_NAMES = '["train", "eval"]'
_PREPARING_STEPS = ("CsvExampleGen", "StatisticsGen", "SchemaGen", "Transform")
_OUTPUT_TYPES = {
    "examples": "Examples",
    "schema": "Schema",
    "transformed_examples": "Examples",
    "transform_graph": "TransformGraph",
}


@dataclass(frozen=True)
class Prepared:
    root: Path  # what a pod must mount, to read the others
    examples: str
    schema: str
    transformed_examples: str
    transform_graph: str

    def importer(self, output):
        """A step that brings one of the outputs into another pipeline."""
        from tfx import v1 as tfx

        type_name = _OUTPUT_TYPES[output]
        kind = getattr(tfx.types.standard_artifacts, type_name)
        properties = {"split_names": SPLIT_NAMES} if type_name == "Examples" else {}
        return tfx.dsl.Importer(getattr(self, output), kind, properties=properties).with_id(output)


@pytest.fixture(scope="session")
def prepared_folder(cluster, testrun_uid):
    """Named after the run, as a cluster may outlive a change to the preprocessing."""
    folder = cluster.shared / f"prepared-{testrun_uid}"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def our_taxi(prepared_folder):
    """The trips, for the modules in examples/."""
    return _once(prepared_folder / "taxi", _prepare_trips, "keras_fit")


@pytest.fixture(scope="session")
def stock_taxi(prepared_folder):
    """The trips, for tfx.examples.chicago_taxi_pipeline.taxi_utils_native_keras."""
    return _once(prepared_folder / "taxi", _prepare_trips, "stock")


@pytest.fixture(scope="session")
def stock_penguin(prepared_folder):
    """The penguins in TFX's wheel, for tfx.examples.penguin.penguin_utils_keras."""
    return _once(prepared_folder / "penguin", _prepare_penguins, "stock")


@pytest.fixture
def taxi_root(our_taxi):
    """A root in which any example of pipelines.taxi takes the steps up to Transform from TFX's cache.

    A copy would not do, as the root's path is part of Transform's cache key.
    """
    with _locked(our_taxi.root / "in-use.lock"):
        yield our_taxi.root


@contextlib.contextmanager
def _locked(path):
    with open(path, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _once(root, prepare, name):
    index = root / "outputs.json"
    with _locked(root.with_suffix(".lock")):
        if not index.exists():
            root.mkdir(exist_ok=True)
            root.chmod(0o777)
            index.write_text(json.dumps(prepare(root)))
    return Prepared(root, **json.loads(index.read_text())[name])


def _run(root, components):
    """Returns the outputs' URIs."""
    from ml_metadata import MetadataStore

    taxi.run(root, components)
    store = MetadataStore(taxi.database(root))
    uris = {}
    for output, type_name in _OUTPUT_TYPES.items():
        artifacts = [each for each in store.get_artifacts_by_type(type_name) if Path(each.uri).parent.name == output]
        uris[output] = max(artifacts, key=lambda artifact: artifact.id).uri
    return uris


def _prepare_trips(root):
    """The two examples differ only in Transform, so the second takes the other steps from the cache."""
    uris = {}
    for example in ("keras_fit", "stock"):
        # taxi.run adds Beam's arguments, and they are in the cache key.
        whole = create_pipeline(root, {}, example=example, beam_pipeline_args=[])
        components = [component for component in whole.components if component.id in _PREPARING_STEPS]
        for component in components:
            component.downstream_nodes.intersection_update(components)
        uris[example] = _run(root, components)
    return uris


def _prepare_penguins(root):
    from tfx import v1 as tfx

    folder = importlib.resources.files("tfx") / "components/testdata/penguin/data"
    splits = [{"name": name, "pattern": f"Split-{name}/*"} for name in ("train", "eval")]
    source = tfx.components.ImportExampleGen(str(folder), input_config=tfx.proto.Input(splits=splits))
    statistics = tfx.components.StatisticsGen(examples=source.outputs["examples"])
    schema = tfx.components.SchemaGen(statistics=statistics.outputs["statistics"], infer_feature_shape=True)
    transform = tfx.components.Transform(
        examples=source.outputs["examples"],
        schema=schema.outputs["schema"],
        preprocessing_fn="tfx.examples.penguin.penguin_utils_keras.preprocessing_fn",
        disable_statistics=True,
    )
    return {"stock": _run(root, [source, statistics, schema, transform])}
