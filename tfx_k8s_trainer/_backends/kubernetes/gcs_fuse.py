"""The annotations with which a pod asks GKE for the sidecar that mounts buckets.

The pod template and `calling_pod` set them, and `status` names them when a mount fails.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tfx_k8s_trainer._backends.kubernetes.client.api import Object

SIDECAR = "gke-gcsfuse-sidecar"
NO_SIDECAR = "failed to find the sidecar container"  # the CSI driver's message
_DRIVER = "gcsfuse.csi.storage.gke.io"
_PREFIX = "gke-gcsfuse/"
_ENABLE = f"{_PREFIX}volumes"
CURE = f'Add {{"metadata": {{"annotations": {{"{_ENABLE}": "true"}}}}}} to pod_template.'


def annotations_for(volumes: Iterable[Object]) -> dict[str, str]:
    """Only for inline volumes. A claim does not show its CSI driver, so its user must add the annotation."""
    return {_ENABLE: "true"} if any(volume.get("csi", {}).get("driver") == _DRIVER for volume in volumes) else {}


def settings_among(annotations: Mapping[str, str]) -> dict[str, str]:
    """The sidecar's annotations, except the one that names extra volumes, which another pod does not have."""
    ours = {name: value for name, value in annotations.items() if name.startswith(_PREFIX)}
    ours.pop(f"{_PREFIX}additional-volume-mounts", None)
    return ours
