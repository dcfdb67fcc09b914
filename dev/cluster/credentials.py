"""Writes a certificate authority for one cluster, and kubeconfigs for its administrator. The keeper calls it."""

import base64
import json
from pathlib import Path

from dev.cluster.layout import API_SERVICE_ADDRESS, CONTROL_ADDRESS, State
from dev.cluster.programs import run

_API_NAMES = (
    *(f"IP:{address}" for address in ("127.0.0.1", CONTROL_ADDRESS, API_SERVICE_ADDRESS)),
    *(f"DNS:kubernetes{suffix}" for suffix in ("", ".default", ".default.svc", ".default.svc.cluster.local")),
)


def write(state: State, port: int) -> None:
    keys = state.keys
    keys.mkdir(mode=0o700)
    _certify(keys / "ca", "/CN=test-cluster", "-addext", "keyUsage=critical,keyCertSign")
    signed = ("-CA", keys / "ca.crt", "-CAkey", keys / "ca.key", "-addext", "basicConstraints=CA:FALSE")
    _certify(keys / "api", "/CN=api", *signed, "-addext", f"subjectAltName={','.join(_API_NAMES)}")
    _certify(keys / "admin", "/CN=admin/O=system:masters", *signed)
    run("openssl", "ecparam", "-genkey", "-noout", "-name", "prime256v1", "-out", keys / "tokens.key")
    _write_kubeconfig(state.kubeconfig, f"https://127.0.0.1:{port}", keys)
    _write_kubeconfig(state.node_kubeconfig, f"https://{CONTROL_ADDRESS}:{port}", keys)


def _certify(stem: Path, subject: str, *options: str | Path) -> None:
    run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"),
        *("-days", "365", "-subj", subject, "-keyout", f"{stem}.key", "-out", f"{stem}.crt", *options),
    )


def _write_kubeconfig(path: Path, server: str, keys: Path) -> None:
    def embedded(name: str) -> str:
        return base64.b64encode((keys / name).read_bytes()).decode()

    user = {"client-certificate-data": embedded("admin.crt"), "client-key-data": embedded("admin.key")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority-data": embedded("ca.crt")}}],
        "users": [{"name": "admin", "user": user}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    path.touch(mode=0o600)
    path.write_text(json.dumps(config, indent=2))
