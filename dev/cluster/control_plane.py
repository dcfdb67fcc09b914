"""The command lines with which the keeper starts the control plane.

Settings are Kubernetes' own unless a comment says why not.
"""

from pathlib import Path

from dev.cluster.layout import CONTROL_ADDRESS, SERVICE_RANGE, State

_ETCD = "http://127.0.0.1:2379"
# As on a stock cluster, answers are cached for 30 s, "no such name" too. Outside names do not exist.
_COREFILE = """\
cluster.local in-addr.arpa {{
  bind {address}
  errors
  kubernetes {{
    kubeconfig {kubeconfig} test
    pods insecure
    ttl 30
  }}
  cache 30
}}
. {{
  bind {address}
  template ANY ANY {{
    rcode NXDOMAIN
  }}
}}
"""


def etcd(state: State) -> list[str | Path]:
    return [
        *("etcd", f"--data-dir={state.folder / 'etcd'}"),
        *(f"--listen-client-urls={_ETCD}", f"--advertise-client-urls={_ETCD}"),
        "--unsafe-no-fsync",  # The data is thrown away.
    ]


def api_server(state: State, port: int) -> list[str | Path]:
    keys = state.keys
    return [
        *("kube-apiserver", f"--etcd-servers={_ETCD}", f"--service-cluster-ip-range={SERVICE_RANGE}"),
        # The relay's port, so that one kubeconfig works inside the cluster's network and outside.
        *(f"--advertise-address={CONTROL_ADDRESS}", f"--secure-port={port}"),
        *(f"--tls-cert-file={keys}/api.crt", f"--tls-private-key-file={keys}/api.key"),
        *(f"--client-ca-file={keys}/ca.crt", "--authorization-mode=RBAC", "--allow-privileged"),
        "--service-account-issuer=https://kubernetes.default.svc",
        *(f"--service-account-key-file={keys}/tokens.key", f"--service-account-signing-key-file={keys}/tokens.key"),
        *(f"--kubelet-client-certificate={keys}/admin.crt", f"--kubelet-client-key={keys}/admin.key"),
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",  # As on OpenShift: the stricter case.
        "--kubelet-preferred-address-types=InternalIP",
    ]


def api_clients(state: State) -> dict[str, list[str | Path]]:
    """The parts that start once the API server answers."""
    corefile = state.folder / "Corefile"
    corefile.write_text(_COREFILE.format(address=CONTROL_ADDRESS, kubeconfig=state.kubeconfig))
    common = [f"--kubeconfig={state.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
    return {
        "controllers": [
            *("kube-controller-manager", *common, f"--root-ca-file={state.keys}/ca.crt"),
            f"--service-account-private-key-file={state.keys}/tokens.key",
            f"--flex-volume-plugin-dir={state.folder}/volume-plugins",  # Otherwise it makes a folder under /usr.
            *("--node-monitor-grace-period=20s", "--pvclaimbinder-sync-period=2s"),  # Tests wait for these.
        ],
        "scheduler": ["kube-scheduler", *common],
        "dns": ["coredns", "-conf", corefile],
    }
