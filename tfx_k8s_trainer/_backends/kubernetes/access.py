"""Finds the API server and the credentials for it, through the official client."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import urllib3

from tfx_k8s_trainer._errors import ConfigError

NO_CLUSTER_CURE = 'Point KUBECONFIG at a cluster, or set "backend": "local" to use the local backend on this machine.'
CONTEXT_VARIABLE = "TFX_K8S_TRAINER_KUBE_CONTEXT"
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclasses.dataclass(frozen=True)
class Access:
    server: str
    namespace: str
    pool: urllib3.PoolManager
    credentials: Callable[[], dict[str, str]]  # headers; the client renews a token that it knows to have expired


def load(context: str | None, in_cluster: bool, connections: int) -> Access:
    from kubernetes import client, config

    settings = client.Configuration()
    cluster: dict[str, Any] = {}
    try:
        if in_cluster:
            config.load_incluster_config(client_configuration=settings)
            namespace = _OWN_NAMESPACE.read_text().strip()
        else:
            namespace, cluster = _load_kubeconfig(context, settings)
    except Exception as error:  # the client raises whatever a broken file makes it, and YAML errors quote the file
        reason = error if isinstance(error, config.ConfigException | ValueError | OSError) else "invalid kubeconfig"
        raise ConfigError(f"No Kubernetes cluster is configured ({reason}). {NO_CLUSTER_CURE}") from None
    # The release of the client that TFX pins knows neither of these two fields.
    settings.proxy = cluster.get("proxy-url")
    pool = client.rest.RESTClientObject(settings, maxsize=connections).pool_manager
    if cluster.get("tls-server-name"):
        pool.connection_pool_kw["server_hostname"] = cluster["tls-server-name"]

    def credentials() -> dict[str, str]:
        return {auth["key"]: auth["value"] for auth in settings.auth_settings().values() if auth["value"]}

    return Access(str(settings.host), namespace, pool, credentials)


def _load_kubeconfig(context: str | None, settings: Any) -> tuple[str, dict[str, Any]]:
    """Returns the context's namespace and its cluster's entry."""
    from kubernetes.config import kube_config

    path = os.environ.get("KUBECONFIG") or "~/.kube/config"  # the client reads the variable only on import
    files = kube_config.KubeConfigMerger(path).config
    if files is None:
        raise ValueError(f"there is no {path}")
    loader = kube_config.KubeConfigLoader(files, active_context=context, config_base_path=None)
    loader.load_and_set(settings)
    chosen = loader.current_context["context"]
    return chosen.get("namespace") or "default", files["clusters"].get_with_name(chosen["cluster"])["cluster"].value
