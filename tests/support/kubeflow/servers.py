"""What Vertex AI and open-source Kubeflow Pipelines hand to a step, and what they keep of its answer.

OpenSource follows KFP 2.17's source; its comments name the functions, under backend/src/v2. Vertex AI's source is
closed, so Vertex follows the pipeline spec's protos and what TFX's entry point says it expects.
"""

import copy
import itertools
import json
import re
import uuid
from dataclasses import dataclass
from pathlib import Path

import yaml
from google.protobuf import json_format
from kfp.pipeline_spec import pipeline_spec_pb2


class _GoLoader(yaml.SafeLoader):
    """Go's YAML reader takes more bare words for numbers than Python's."""


_GoLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\.\d+|\d+(\.\d*)?)([eE][-+]?\d+)?$"), list("+-.0123456789")
)


@dataclass
class Step:
    """One execution of a task. A retry runs the same Step again."""

    name: str
    container: dict
    message: dict
    settings: dict

    def argv(self, container=None):
        container = container or self.container
        return [*container["command"], *(arg.replace("{{$}}", json.dumps(self.message)) for arg in container["args"])]

    @property
    def output_file(self):
        return self.message["outputs"]["outputFile"]


class Server:
    def __init__(self, spec, parameters):
        json_format.ParseDict(spec, pipeline_spec_pb2.PipelineSpec())
        json_format.ParseDict(spec["deploymentSpec"], pipeline_spec_pb2.PipelineDeploymentConfig())
        assert parameters.keys() == spec["root"].get("inputDefinitions", {}).get("parameters", {}).keys()
        self.spec, self.parameters = spec, parameters
        self.tasks = spec["root"]["dag"]["tasks"]
        self.artifacts = {}  # by (task, output key)
        self._ids = itertools.count(1)

    def prepare(self, name):
        task = self.tasks[name]
        component = self.spec["components"][task["componentRef"]["name"]]
        inputs = self._parameters(task["inputs"].get("parameters", {}), component["inputDefinitions"])
        inputs["artifacts"] = {}
        for key, source in task["inputs"].get("artifacts", {}).items():
            output = source["taskOutputArtifact"]
            artifact = self.artifacts[output["producerTask"], output["outputArtifactKey"]]
            inputs["artifacts"][key] = {"artifacts": [self._as_input(copy.deepcopy(artifact))]}
        definitions = component.get("outputDefinitions", {}).get("artifacts", {})
        message = {"inputs": inputs, "outputs": self._outputs(name, definitions)}
        json_format.ParseDict(message, pipeline_spec_pb2.ExecutorInput())
        label = component["executorLabel"]
        container = self.spec["deploymentSpec"]["executors"][label]["container"]
        return Step(name, container, message, self._settings(label))

    def record(self, step, output):
        """Keeps a finished step's artifacts for the steps after it."""
        json_format.ParseDict(output, pipeline_spec_pb2.ExecutorOutput())
        merged = copy.deepcopy(step)
        merge_output(merged, output)
        for key, listed in merged.message["outputs"]["artifacts"].items():
            self.artifacts[step.name, key] = self._stored(key, listed["artifacts"][0])

    def metadata(self, task, key):
        return self.artifacts[task, key]["metadata"]


def merge_output(step, output):
    """As mergeRuntimeArtifacts: the answer's URI wins, and its metadata is added."""
    for key, listed in step.message["outputs"]["artifacts"].items():
        artifact = listed["artifacts"][0]
        answer = output.get("artifacts", {}).get(key, {"artifacts": [{}]})["artifacts"][0]
        artifact["uri"] = answer.get("uri") or artifact["uri"]
        artifact["metadata"] = {**artifact.get("metadata", {}), **answer.get("metadata", {})}


class Vertex(Server):
    """Its root is a folder in place of a bucket, on the claim that `settings` mounts."""

    uses_launcher = False

    def __init__(self, path, settings=None, **parameters):
        job = json.loads(Path(path).read_text())
        config = json_format.ParseDict(job, pipeline_spec_pb2.PipelineJob()).runtime_config
        defaults = {name: getattr(value, value.WhichOneof("value")) for name, value in config.parameters.items()}
        defaults.update(job["runtimeConfig"].get("parameterValues", {}))
        super().__init__(job["pipelineSpec"], {**defaults, **parameters})
        self._root, self._pod_settings = Path(config.gcs_output_directory), settings or {}

    def _parameters(self, sources, definitions):
        if self.spec["schemaVersion"] == "2.1.0":
            return {"parameterValues": _values(sources, self.parameters)}
        typed = {}
        for key, source in sources.items():
            if "runtimeValue" in source:
                typed[key] = source["runtimeValue"]["constantValue"]
            else:
                kind = definitions["parameters"][key]["type"].lower()
                typed[key] = {f"{kind}Value": self.parameters[source["componentInputParameter"]]}
        return {"parameters": typed}

    def _outputs(self, name, definitions):
        folder = self._root / "123" / "job" / f"{name}_{uuid.uuid4().int >> 65}"
        artifacts = {}
        for key, definition in definitions.items():
            (folder / key).mkdir(parents=True)  # a bucket would need no folder
            artifact = {
                "name": f"projects/123/locations/here/metadataStores/default/artifacts/{next(self._ids)}",
                "type": definition["artifactType"],
                "uri": str(folder / key),
            }
            artifacts[key] = {"artifacts": [artifact]}
        return {"artifacts": artifacts, "outputFile": str(folder / "executor_output.json")}

    def _as_input(self, artifact):
        return artifact

    def _stored(self, key, artifact):
        return artifact

    def _settings(self, label):
        return self._pod_settings


class OpenSource(Server):
    """A default installation: its root is on MinIO, and it publishes each step's log."""

    uses_launcher = True

    def __init__(self, path, scratch="/minio", **parameters):
        spec, *platform = yaml.load_all(Path(path).read_text(), _GoLoader)
        assert spec["schemaVersion"] == "2.1.0"  # NewV2SpecTemplate, in the API server
        definitions = spec["root"].get("inputDefinitions", {}).get("parameters", {})
        defaults = {name: value["defaultValue"] for name, value in definitions.items() if "defaultValue" in value}
        super().__init__(spec, {**defaults, **parameters})
        self._platform = {}
        for document in platform:
            json_format.ParseDict(document, pipeline_spec_pb2.PlatformSpec())
            self._platform = document["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
        self._run_id = str(uuid.uuid4())
        self._run = f"mlpipeline/v2/artifacts/{spec['pipelineInfo']['name']}/{self._run_id}"
        self._scratch = scratch

    def cache_key(self, name):  # GenerateCacheKey; a client can turn caching on for every step
        step = self.prepare(name)
        inputs = step.message["inputs"]
        artifacts = {key: listed["artifacts"][0]["name"] for key, listed in inputs["artifacts"].items()}
        return json.dumps([artifacts, inputs["parameterValues"], step.container], sort_keys=True)

    def _parameters(self, sources, definitions):
        values = _values(sources, self.parameters)
        values.update({key: self._run_id for key, value in values.items() if value == "{{$.pipeline_job_uuid}}"})
        for key, definition in definitions.get("parameters", {}).items():  # resolveInputs
            assert isinstance(values[key], str) == (definition["parameterType"] == "STRING")
        return {"parameterValues": values}

    def _outputs(self, name, definitions):  # provisionOutputs
        folder = f"{self._run}/{name}/{uuid.uuid4()}"
        definitions = {**definitions, "executor-logs": {"artifactType": {"schemaTitle": "system.Artifact"}}}
        artifacts = {
            key: {"artifacts": [{"name": key, "type": definition["artifactType"], "uri": f"minio://{folder}/{key}"}]}
            for key, definition in definitions.items()
        }
        return {"artifacts": artifacts, "outputFile": f"{self._scratch}/{folder}/output_metadata.json"}

    def _as_input(self, artifact):
        assert artifact["uri"].startswith(("gs://", "s3://", "minio://"))  # fetchNonDefaultBuckets
        return {**artifact, "type": {"instanceSchema": ""}}  # GetOutputArtifactsByExecutionId

    def _stored(self, key, artifact):  # RecordArtifact
        metadata = {name: _through_ml_metadata(value) for name, value in artifact["metadata"].items()}
        metadata = {"display_name": key, "store_session_info": '{"Provider":"minio"}', **metadata}
        return {**artifact, "name": str(next(self._ids)), "metadata": metadata}

    def _settings(self, label):
        return self._platform.get(label, {})

    def location(self, task, key):
        return Path(self.metadata(task, key)["tfx_uri"])


def _values(sources, parameters):
    return {
        key: source["runtimeValue"]["constant"]
        if "runtimeValue" in source
        else parameters[source["componentInputParameter"]]
        for key, source in sources.items()
    }


def _through_ml_metadata(value):  # StructValueToMLMDValue, then toRuntimeArtifact
    assert value is not None
    if isinstance(value, (list, dict)):
        return {"list" if isinstance(value, list) else "struct": value}
    return value if isinstance(value, str) else float(value)
