"""The first peer: an Indexed Job with ClusterIP Services made first, applied and awaited with kubectl."""

import json
import time
from collections.abc import Sequence

from benchmarks.harness.trial import Trial
from dev.cluster.client import KubectlError, Manifest, Namespace

LABEL = "trial"
INDEX = "batch.kubernetes.io/job-completion-index"
_PORT = 2222


def run(trial: Trial, namespace: Namespace) -> tuple[float, float]:
    """When it was submitted, and when `kubectl wait` returned. Cleaning up is left to the caller, off the clock."""
    template = {"metadata": {"labels": {LABEL: trial.name}}, "spec": pod_spec(trial, namespace, trial.by_hand())}
    size = {"completions": trial.workers, "parallelism": trial.workers}
    spec = {"completionMode": "Indexed", **size, "backoffLimit": 0, "template": template}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": trial.name}, "spec": spec}
    submitted = time.time()
    namespace.apply(*services(trial), job)
    try:
        namespace.kubectl("wait", f"job/{trial.name}", "--for=condition=Complete", "--timeout=400s")
    except KubectlError as error:
        logs = namespace.kubectl("logs", f"--selector={LABEL}={trial.name}", "--tail=20", check=False)
        raise RuntimeError(f"The hand-written Job did not complete:\n{logs}") from error
    return submitted, time.time()


def services(trial: Trial) -> list[Manifest]:
    """TensorFlow dials every worker; JAX and PyTorch look up only the first."""
    return [
        {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": f"{trial.name}-{index}", "labels": {LABEL: trial.name}},
            "spec": {
                "selector": {LABEL: trial.name, INDEX: str(index)},
                "publishNotReadyAddresses": True,
                "ports": [{"port": _PORT}],
            },
        }
        for index in range(trial.workers if trial.framework == "tensorflow" else 1)
    ]


def pod_spec(trial: Trial, namespace: Namespace, arguments: Sequence[str]) -> Manifest:
    ((path, source),) = namespace.args["volumes"].items()
    index = {"name": "RANK", "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{INDEX}']"}}}
    variables = {"PYTHONUNBUFFERED": "1", **_rendezvous(trial)}
    container = {
        "name": "worker",
        "image": namespace.args["image"],
        "command": ["python3", *arguments],
        "env": [index, *({"name": name, "value": value} for name, value in variables.items())],
        "volumeMounts": [{"name": "root", "mountPath": path}],
    }
    return {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "containers": [container],
        "volumes": [{"name": "root", **source}],
    }


def _rendezvous(trial: Trial) -> dict[str, str]:
    addresses = [f"{trial.name}-{index}:{_PORT}" for index in range(trial.workers)]
    if trial.framework == "tensorflow":
        config = json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": "?"}})
        return {"TF_CONFIG": config.replace('"?"', "$(RANK)")}
    if trial.framework == "jax":
        return {"JAX_COORDINATOR_ADDRESS": addresses[0], "WORLD_SIZE": str(trial.workers)}
    return {"MASTER_ADDR": f"{trial.name}-0", "MASTER_PORT": str(_PORT), "WORLD_SIZE": str(trial.workers)}
