"""Runs a server's steps as pods, laid out as Argo and KFP lay them out, with only the shipped Role's rights."""

import json
import signal
import uuid
from pathlib import Path

from tests.support import cli
from tests.support.kubeflow import launcher
from tests.support.kubeflow.servers import merge_output
from tests.support.waiting import wait_for

ACCOUNT = "pipeline-runner"
_RETRIES = 2  # of a step whose pod has vanished: workflowDefaults, in KFP's manifests
_SCRATCH = ("kfp-launcher", "gcs", "s3", "minio", ".local", ".cache", ".config")


class Pods:
    def __init__(self, namespace):
        self.namespace = namespace
        namespace.service_account(ACCOUNT, [*cli.ROLE["rules"], cli.MAY_OWN_JOBS])

    def run_pipeline(self, server):
        waiting = dict(server.tasks)
        while waiting:
            name = next(name for name, task in waiting.items() if not waiting.keys() & task.get("dependentTasks", []))
            del waiting[name]
            self.run(server, server.prepare(name))

    def run(self, server, step):
        hook = step.container.get("lifecycle", {}).get("preCacheCheck")
        if hook and not server.uses_launcher:
            self._succeed(self.start(server, step, hook))
            merge_output(step, json.loads(Path(step.output_file).read_text()))
        return self.finish(server, step, self.start(server, step))

    def start(self, server, step, command=None):
        name = f"{step.name.lower()}-{uuid.uuid4().hex[:8]}"
        self.namespace.apply(_pod(name, step, step.argv(command), server.uses_launcher))
        return name

    def finish(self, server, step, name):
        """Returns the log of the pod that succeeded."""
        for _ in range(_RETRIES if server.uses_launcher else 0):
            if self._last_phase(name):
                break
            name = self.start(server, step)
        log = self._succeed(name)
        answer = log.rpartition(launcher.ANSWER)[2] if server.uses_launcher else Path(step.output_file).read_text()
        server.record(step, json.JSONDecoder().raw_decode(answer)[0])
        return log

    def terminate(self, name):
        """As Argo does when a run is terminated: SIGTERM to process 1, and the pod is kept."""
        self._execute(name, f"os.kill(1, {signal.SIGTERM:d})")

    def kill_step(self, name):
        """Only the step's Python process, as when memory runs out."""
        self._execute(name, f"os.kill(int(open({launcher.PID_FILE!r}).read()), {signal.SIGKILL:d})")

    def phase(self, name):
        """Empty once the pod is gone."""
        return self.namespace.kubectl("get", "pod", name, "--ignore-not-found", "-o", "jsonpath={.status.phase}")

    def log(self, name):
        return self.namespace.kubectl("logs", name, "-c", "main")

    def _execute(self, name, code):
        self.namespace.kubectl("exec", name, "-c", "main", "--", "python", "-c", f"import os; {code}", check=False)

    def _last_phase(self, name):
        wait_for(lambda: self.phase(name) != "Pending", f"the start of {name}", timeout=180)
        if self.phase(name) == "Running":  # cheaper than polling
            self.namespace.kubectl("logs", name, "-c", "main", "--follow", check=False)
        wait_for(lambda: self.phase(name) != "Running", f"the end of {name}", timeout=600)
        return self.phase(name)

    def _succeed(self, name):
        phase, log = self._last_phase(name), self.log(name)
        assert phase == "Succeeded", f"{name} failed:\n{log[-8000:]}"
        return log


def _pod(name, step, argv, uses_launcher):
    volumes, mounts = [], []
    env = [{"name": "NO_GCE_CHECK", "value": "true"}, {"name": "JAX_PLATFORMS", "value": "cpu"}]
    main = {"name": "main", "image": step.container["image"], "env": env, "volumeMounts": mounts, "args": argv}
    for claim in step.settings.get("pvcMount", []):  # makeVolumeMountPatch
        volumes.append({"name": claim["constant"], "persistentVolumeClaim": {"claimName": claim["constant"]}})
        mounts.append({"name": claim["constant"], "mountPath": claim["mountPath"]})
    for secret in step.settings.get("secretAsEnv", []):
        for entry in secret["keyToEnv"]:
            reference = {"name": secret["secretName"], "key": entry["secretKey"]}
            env.append({"name": entry["envVar"], "valueFrom": {"secretKeyRef": reference}})
    spec = {
        "serviceAccountName": ACCOUNT,
        "restartPolicy": "Never",
        "imagePullSecrets": [{"name": secret["secretName"]} for secret in step.settings.get("imagePullSecret", [])],
        "volumes": volumes,
        "containers": [main],
    }
    if uses_launcher:  # addContainerExecutorTemplate
        main["command"] = ["python", "-c", Path(launcher.__file__).read_text(), step.output_file]
        main["envFrom"] = [{"configMapRef": {"name": "metadata-grpc-configmap", "optional": True}}]
        main["securityContext"] = {"allowPrivilegeEscalation": False}
        env.append({"name": "KFP_POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}})
        env.append({"name": "ARGO_CONTAINER_NAME", "value": "main"})
        for folder in _SCRATCH:
            volumes.append({"name": f"{folder.strip('.')}-scratch", "emptyDir": {}})
            mounts.append({"name": volumes[-1]["name"], "mountPath": f"/{folder}"})
        spec["containers"].insert(0, {"name": "wait", "image": main["image"], "command": ["python", "-c", ""]})
    else:
        main["command"] = main.pop("args")
        spec["hostname"] = "not-the-pods-name"
    metadata = {"name": name, **step.settings.get("podMetadata", {})}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
