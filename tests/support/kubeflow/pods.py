"""Runs a server's steps as pods, laid out as Argo and KFP lay them out, with only the shipped Role's rights."""

import json
import uuid
from pathlib import Path

from tests.support import cli
from tests.support.kubeflow import launcher
from tests.support.kubeflow.servers import merge_output
from tests.support.waiting import wait_for

ACCOUNT = "pipeline-runner"
_SCRATCH = ("kfp-launcher", "gcs", "s3", "minio", ".local", ".cache", ".config")


class Pods:
    def __init__(self, namespace):
        self.namespace = namespace
        namespace.service_account(ACCOUNT, cli.ROLE["rules"])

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
        self.finish(server, step, self.start(server, step))

    def start(self, server, step, command=None):
        name = f"{step.name.lower()}-{uuid.uuid4().hex[:8]}"
        self.namespace.apply(_pod(name, step, step.argv(command), server.uses_launcher))
        return name

    def finish(self, server, step, name):
        log = self._succeed(name)
        answer = log.rpartition(launcher.ANSWER)[2] if server.uses_launcher else Path(step.output_file).read_text()
        server.record(step, json.JSONDecoder().raw_decode(answer)[0])

    def signal(self, name, number):
        """Signals the step's Python process, and not the launcher."""
        code = f"import os; os.kill(int(open({launcher.PID_FILE!r}).read()), {int(number)})"
        self.namespace.kubectl("exec", name, "-c", "main", "--", "python", "-c", code, check=False)

    def phase(self, name):
        return self.namespace.kubectl("get", "pod", name, "-o", "jsonpath={.status.phase}")

    def log(self, name):
        return self.namespace.kubectl("logs", name, "-c", "main")

    def _succeed(self, name):
        wait_for(lambda: self.phase(name) != "Pending", f"the start of {name}", timeout=180)
        self.namespace.kubectl("logs", name, "-c", "main", "--follow", check=False)  # cheaper than polling
        wait_for(lambda: self.phase(name) in ("Succeeded", "Failed"), f"the end of {name}", timeout=600)
        log = self.log(name)
        assert self.phase(name) == "Succeeded", f"{name} failed:\n{log[-8000:]}"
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
