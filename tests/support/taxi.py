"""Runs steps as the taxi pipeline does, and reads their artifacts."""

import warnings
from unittest import mock

from pipelines import taxi


def database(root):
    from tfx import v1 as tfx

    return tfx.orchestration.metadata.sqlite_metadata_connection_config(str(root / "metadata.db"))


def run(root, components):
    from tfx import v1 as tfx

    warnings.filterwarnings("ignore", "Component .* is not found from the registry")  # it may be from a pipeline
    pipeline = tfx.dsl.Pipeline(
        pipeline_name="taxi",
        pipeline_root=str(root / "pipeline"),
        components=components,
        enable_cache=True,
        metadata_connection_config=database(root),
        beam_pipeline_args=list(taxi.BEAM_ARGS),
    )
    with mock.patch("sys.argv", ["pytest"]):  # TFX would take pytest's -v for a flag of its own
        tfx.orchestration.LocalDagRunner().run(pipeline)


def latest(root, type_name):
    from ml_metadata import MetadataStore

    return max(MetadataStore(database(root)).get_artifacts_by_type(type_name), key=lambda artifact: artifact.id)


def properties(artifact):
    return {name: getattr(value, value.WhichOneof("value")) for name, value in artifact.custom_properties.items()}


def arguments(namespace, root):
    """The namespace's training arguments, with `root` mounted too."""
    volumes = {**namespace.args["volumes"], str(root): {"hostPath": {"path": str(root)}}}
    return {**namespace.args, "volumes": volumes}
