"""A node loses power, and the API server stops."""

import pytest

from tests.support import pods
from tests.support.training import Training
from tests.support.waiting import wait_for

pytestmark = pytest.mark.disruptive


def test_only_the_workers_on_a_powered_off_node_start_again_elsewhere(cluster, namespace):
    """Three runs share the one slow fault: they lose worker 0, a follower, and their only worker."""
    doomed, other = cluster.nodes
    gated = {"spec": {"schedulingGates": [{"name": "example.com/placement"}]}}
    placements = [[doomed, other], [other, doomed], [doomed]]
    runs = [
        Training(namespace.root, {**namespace.args, "num_workers": len(nodes), "pod_template": gated}).start()
        for nodes in placements
    ]

    def place(training, nodes):
        """`nodes` maps the index of each worker that should get a new pod to its node."""
        selector = f"tfx-k8s-trainer/run={training.run_dir.name}"

        def waiting():
            found = [pod for pod in namespace.get("pods", selector) if pod["spec"].get("schedulingGates")]
            return found if len(found) == len(nodes) else None

        for pod in wait_for(waiting, "gated pods", 240):
            node = nodes[int(pod["metadata"]["labels"][pods.INDEX])]
            patch = f'{{"spec": {{"schedulingGates": null, "nodeSelector": {{"kubernetes.io/hostname": "{node}"}}}}}}'
            namespace.kubectl("patch", "pod", pods.name_of(pod), "--type=merge", f"--patch={patch}")

    for training, nodes in zip(runs, placements, strict=True):
        place(training, dict(enumerate(nodes)))
        for rank in range(len(nodes)):
            training.started(rank)
        training.order(0, "open(worker.context().checkpoint_dir + '/step-0', 'w').write('500')")
        wait_for((training.run_dir / "checkpoints" / "step-0").exists, "a checkpoint")
    # A rank can train before its kubelet has said so, and a pod that is lost while Pending takes five minutes to go.
    wait_for(lambda: all(pod["status"]["phase"] == "Running" for pod in namespace.get("pods")), "the pods' status")
    cluster.power_off(doomed)
    for training, nodes in zip(runs, placements, strict=True):
        place(training, {nodes.index(doomed): other})
        chief, *_ = (training.started(rank, 2) for rank in range(len(nodes)))
        assert chief["first_step"] == 500
        training.finish().result()
        assert training.outcomes() == ["preempted", "succeeded"]
        assert f"node {doomed}" in training.record()["attempts"][0]["cause"]
    namespace.assert_empty()


def test_an_api_outage_shorter_than_orphan_timeout_costs_nothing(cluster, namespace, caplog):
    training = Training(namespace.root, {**namespace.args, "num_workers": 2, "orphan_timeout": 45}).start()
    training.started(0), training.started(1)
    cluster.stop_api(15)
    training.order(0, "print('said during the outage')")
    cluster.wait_for_api()
    wait_for(lambda: "said during the outage" in caplog.text, "the log to be followed again", 120)
    training.finish().result()
    assert training.outcomes() == ["succeeded"]
    assert "The Kubernetes API does not answer" in caplog.text
    assert caplog.text.count("[rank 0] rank 0 starts") == 1
    namespace.assert_empty(180)  # the controllers take up to a minute to reconnect
