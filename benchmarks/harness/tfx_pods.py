"""The second peer: pods that run TFX's stock executor through `run_executor`, and `wait_pod` polling the chief."""

import json
import time

from benchmarks.harness import hand_written, ours
from benchmarks.harness.child import Child
from benchmarks.harness.trial import Trial
from dev.cluster.client import Namespace


def run(trial: Trial, namespace: Namespace) -> tuple[float, float]:
    submitted, returned = Child(_submit, trial, namespace, log=trial.log, kubeconfig=namespace.kubeconfig).result()
    return submitted, returned


def _submit(trial: Trial, namespace: Namespace) -> tuple[float, float]:
    from kubernetes import client, config
    from tfx.types import artifact_utils
    from tfx.utils import kube_utils

    inputs, outputs = ours.artifacts(trial)
    arguments = [
        *("-m", "tfx.scripts.run_executor"),
        "--executor_class_path=tfx.components.trainer.executor.GenericExecutor",
        f"--inputs={artifact_utils.jsonify_artifact_dict(inputs)}",
        f"--outputs={artifact_utils.jsonify_artifact_dict(outputs)}",
        f"--exec-properties={json.dumps({**ours.properties(trial), 'module_file': str(trial.code / 'by_hand.py')})}",
    ]
    spec = hand_written.pod_spec(trial, namespace, arguments)
    variables = {"PYTHONPATH": str(trial.code), "WORKLOAD": trial.workload}
    spec["containers"][0]["env"] += [{"name": name, "value": value} for name, value in variables.items()]

    submitted = time.time()
    core = client.CoreV1Api(config.new_client_from_config(str(namespace.kubeconfig)))
    for service in hand_written.services(trial):
        core.create_namespaced_service(namespace.name, service)
    for index in range(trial.workers):
        labels = {hand_written.LABEL: trial.name, hand_written.INDEX: str(index)}
        metadata = {"name": f"{trial.name}-{index}", "labels": labels}
        core.create_namespaced_pod(namespace.name, {"metadata": metadata, "spec": spec})
    chief = kube_utils.wait_pod(
        core, f"{trial.name}-0", namespace.name, kube_utils.pod_is_done, "done", 400, exponential_backoff=True
    )
    if chief.status.phase != "Succeeded":
        raise RuntimeError(namespace.kubectl("logs", f"{trial.name}-0", "--tail=30"))
    return submitted, time.time()
