"""Builds partial pod specs for the worker's container, for `pod` and `accelerators`. Pure."""

from __future__ import annotations

from typing import Any

from tfx_k8s_trainer._backends.kubernetes.client.api import Object
from tfx_k8s_trainer._config.pods import CONTAINER


def in_worker(**fields: Any) -> Object:
    return {"containers": [{"name": CONTAINER, **fields}]}


def resources(amounts: Object) -> Object:
    given = {name: str(amount) for name, amount in amounts.items() if amount}
    return {"requests": given, "limits": dict(given)} if given else {}
