"""Runs kubectl against a cluster, ours or any other, and gives tests and benchmarks a fresh namespace."""

import contextlib
import json
import os
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dev.cluster.waiting import wait_for

Manifest = dict[str, Any]
_OURS = "app.kubernetes.io/managed-by=tfx-k8s-trainer"


class KubectlError(Exception):
    """kubectl failed; the message is its own."""


class Cluster:
    image: str
    shared: Path

    def __init__(self, kubeconfig: Path, kubectl_program: Path) -> None:
        """`kubeconfig` is JSON with one context, in a private folder that may be written to."""
        self.kubeconfig = kubeconfig
        self.kubectl_program = kubectl_program

    @property
    def nodes(self) -> list[str]:
        return self.kubectl("get", "nodes", "--output=jsonpath={.items[*].metadata.name}").split()

    def kubectl(self, *args: str | Path, input: str | None = None, check: bool = True) -> str:  # noqa: A002
        """Returns standard output."""
        variables = {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(self.kubeconfig.with_name("cache"))}
        result = subprocess.run(
            [self.kubectl_program, *args],
            input=input or "",
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=600,
            check=False,
        )
        if check and result.returncode:
            raise KubectlError(f"kubectl {' '.join(map(str, args))}\n{result.stderr}")
        return result.stdout

    @contextlib.contextmanager
    def namespace(self) -> Iterator["Namespace"]:
        namespace = Namespace(self)
        try:
            yield namespace
        finally:
            namespace.delete()


class Namespace:
    """A fresh namespace, with a fresh folder that its pods can share."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._volumes: list[str] = []
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        self.root = cluster.shared / self.name
        self.root.mkdir()
        self.root.chmod(0o777)
        self.args: dict[str, Any] = {
            "image": cluster.image,
            "namespace": self.name,
            "volumes": {str(self.root): {"hostPath": {"path": str(self.root)}}},
        }
        self.kubeconfig = self._write_kubeconfig("admin")
        cluster.kubectl("create", "namespace", self.name)
        wait_for(lambda: self.get("serviceaccounts"), "the default service account, which pods need", timeout=180)

    def kubectl(self, *args: str | Path, input: str | None = None, check: bool = True) -> str:  # noqa: A002
        return self._cluster.kubectl(f"--namespace={self.name}", *args, input=input, check=check)

    def get(self, kind: str, selector: str | None = None) -> list[Manifest]:
        found = json.loads(
            self.kubectl("get", kind, "--output=json", *([f"--selector={selector}"] if selector else []))
        )
        return list(found.get("items", [found]))

    def apply(self, *manifests: Manifest) -> None:
        self.kubectl(
            "apply", "--filename=-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        )

    def claim(self, name: str, access_mode: str = "ReadWriteMany") -> dict[str, Manifest]:
        """Binds a claim to `root`, and returns the `volumes` argument that mounts it there."""
        volume = f"{self.name}-{name}"
        self._volumes.append(volume)
        common = {"accessModes": [access_mode], "storageClassName": ""}
        size = {"storage": "1Gi"}
        volume_spec = {**common, "capacity": size, "hostPath": {"path": str(self.root)}}
        claim_spec = {**common, "resources": {"requests": size}, "volumeName": volume}
        self.apply(
            _manifest("v1", "PersistentVolume", volume, spec=volume_spec),
            _manifest("v1", "PersistentVolumeClaim", name, spec=claim_spec),
        )
        self.kubectl("wait", f"pvc/{name}", "--for=jsonpath={.status.phase}=Bound", "--timeout=120s")
        return {str(self.root): {"persistentVolumeClaim": {"claimName": name}}}

    def service_account(self, name: str, rules: list[Manifest]) -> Path:
        """Makes an account that holds only `rules`, and returns a kubeconfig that acts as it."""
        rbac = "rbac.authorization.k8s.io"
        role = {"apiGroup": rbac, "kind": "Role", "name": name}
        account = {"kind": "ServiceAccount", "name": name, "namespace": self.name}
        self.apply(
            _manifest("v1", "ServiceAccount", name),
            _manifest(f"{rbac}/v1", "Role", name, rules=rules),
            _manifest(f"{rbac}/v1", "RoleBinding", name, roleRef=role, subjects=[account]),
        )
        return self._write_kubeconfig(f"account-{name}", token=self.kubectl("create", "token", name).strip())

    def assert_empty(self, timeout: float = 60) -> None:
        """Fails unless every Job, pod, Service and Secret of the trainer's is gone within `timeout`."""

        def remains() -> list[str]:
            return self.kubectl("get", "jobs,pods,services,secrets", f"--selector={_OURS}", "--output=name").split()

        try:
            wait_for(lambda: not remains(), "an empty namespace", timeout)
        except TimeoutError:
            raise AssertionError(f"Left in {self.name} after {timeout:g} s: {', '.join(remains())}") from None

    def delete(self) -> None:
        self.kubectl(
            "delete", f"namespace/{self.name}", *(f"pv/{v}" for v in self._volumes), "--wait=false", check=False
        )
        # Pods that sat out their grace period would take the next test's cores.
        self.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false", check=False)

    def _write_kubeconfig(self, label: str, token: str | None = None) -> Path:
        config = json.loads(self._cluster.kubeconfig.read_text())
        config["contexts"][0]["context"]["namespace"] = self.name
        if token:
            config["users"][0]["user"] = {"token": token}
        path = self._cluster.kubeconfig.with_name(f"{self.name}-{label}.kubeconfig")
        path.touch(mode=0o600)
        path.write_text(json.dumps(config, indent=2))
        return path


def _manifest(api_version: str, kind: str, name: str, **fields: object) -> Manifest:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}
