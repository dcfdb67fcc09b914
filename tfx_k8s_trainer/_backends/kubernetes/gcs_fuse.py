"""GKE mounts a bucket through a sidecar, which it adds only to pods that ask for it by an annotation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tfx_k8s_trainer._backends.kubernetes.client.api import Object

SIDECAR = "gke-gcsfuse-sidecar"
NO_SIDECAR = "failed to find the sidecar container"  # in the driver's words
_DRIVER = "gcsfuse.csi.storage.gke.io"
_PREFIX = "gke-gcsfuse/"
_ENABLE = f"{_PREFIX}volumes"
CURE = f'Add {{"metadata": {{"annotations": {{"{_ENABLE}": "true"}}}}}} to pod_template.'


def annotations_for(volumes: Iterable[Object]) -> dict[str, str]:
    """A claim does not show its driver, so there the user must ask."""
    return {_ENABLE: "true"} if any(volume.get("csi", {}).get("driver") == _DRIVER for volume in volumes) else {}


def settings_among(annotations: Mapping[str, str]) -> dict[str, str]:
    """Less the one that names volumes of the sidecar's own, which another pod does not have."""
    ours = {name: value for name, value in annotations.items() if name.startswith(_PREFIX)}
    ours.pop(f"{_PREFIX}additional-volume-mounts", None)
    return ours
