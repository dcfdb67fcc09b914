"""The `cluster` and `namespace` fixtures, as a pytest plug-in."""

import os

import pytest

from dev.cluster import programs
from dev.cluster.local import LocalCluster, temporary_state_folder
from tests.support import named_cluster

# Where this run's cluster will be and whose it is. xdist's workers inherit both, and the first to need it starts it.
_OWN_STATE = "_TEST_CLUSTER_OWN_STATE"
_OWNER = "_TEST_CLUSTER_OWNER"


def _is_xdist_worker(config):
    return hasattr(config, "workerinput")


def pytest_configure(config):
    named_cluster.remember_kubeconfig()
    # Without the `namespace` fixture, a test finds no cluster at all: least of all the developer's current one.
    os.environ["KUBECONFIG"] = str(config.rootpath / "tests" / "no-such-kubeconfig")
    for variable in ("TFX_K8S_TRAINER_CONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"):
        os.environ.pop(variable, None)
    if not _is_xdist_worker(config):
        folder = temporary_state_folder()
        os.environ.update({_OWN_STATE: str(folder), _OWNER: str(os.getpid())})
        config.add_cleanup(LocalCluster(folder).stop)


def pytest_runtest_setup(item):
    if item.get_closest_marker("disruptive"):
        if _is_xdist_worker(item.config):
            pytest.skip("disruptive tests run alone: leave out -n")
        if named_cluster.is_named():
            pytest.skip("disruptive tests run only on the project's own test cluster")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and os.environ.get("CI") == "true" and "cluster" in item.fixturenames:
        report.outcome = "failed"
        report.longrepr = f"With CI=true, cluster tests must run. {report.longrepr[2]}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """Repairs the cluster before fixtures are torn down, since they need it whole."""
    if item.get_closest_marker("disruptive") and isinstance(cluster := item.funcargs.get("cluster"), LocalCluster):
        cluster.repair()


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    if named_cluster.is_named():
        return named_cluster.NamedCluster(tmp_path_factory.mktemp("cluster"))
    if state := os.environ.get("TEST_CLUSTER_STATE"):
        attached = LocalCluster(state)
        attached.wait_until_ready()
        return attached
    if reason := programs.why_unavailable():
        pytest.skip(f"{reason}; docs/contributing.md says how to name another cluster")
    own = LocalCluster(os.environ[_OWN_STATE])
    own.start(owner=int(os.environ[_OWNER]))
    return own


@pytest.fixture
def namespace(cluster, monkeypatch):
    with cluster.namespace() as fresh:
        monkeypatch.setenv("KUBECONFIG", str(fresh.kubeconfig))
        yield fresh
