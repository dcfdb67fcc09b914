"""The command of an Importer on open-source Kubeflow Pipelines, started through `tfx_k8s_trainer.kubeflow`.

It tells KFP's launcher where the files are, and copies nothing.
"""

from __future__ import annotations

import json
import os

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._kubeflow import messages


def main(argv: list[str]) -> None:
    from_kfp, properties = map(json.loads, argv)
    parameters = from_kfp["inputs"]["parameterValues"]
    uri = parameters["artifact_uri"]  # a run may have chosen it, so compiling could not check it
    if not uri.startswith("gs://") and not (os.path.isabs(uri) and os.path.exists(uri)):
        raise ConfigError(f"There is nothing to import at {uri!r}. Name a gs:// URI, or a path on one of the claims.")
    imported = {"artifacts": {parameters["output_key"]: {"artifacts": [{"uri": uri, "metadata": properties}]}}}
    _storage.write(from_kfp["outputs"]["outputFile"], json.dumps(messages.output_for_kfp(imported, from_kfp)).encode())
