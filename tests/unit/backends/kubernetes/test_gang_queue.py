"""Which runs are rivals for nodes, and what it costs to yield."""

import itertools

import pytest

from tests.support import plans
from tfx_k8s_trainer._backends.events import PodStatus, Queued
from tfx_k8s_trainer._backends.kubernetes import gang_queue, labels, preflight
from tfx_k8s_trainer._backends.kubernetes.manifests import Manifests
from tfx_k8s_trainer._driver.controller import Clocks, Controller, Limits
from tfx_k8s_trainer._driver.launch_state import LaunchState
from tfx_k8s_trainer._protocol.causes import Failure
from tfx_k8s_trainer._protocol.folder import LaunchToken
from tfx_k8s_trainer._protocol.group_status import AttemptResult, GroupStatus
from tfx_k8s_trainer._protocol.policy import Budgets

CPU = {}
GPU = {"num_gpus_per_worker": 1}
TPU = {"framework": "jax", "tpu": {"type": "v5e", "topology": "2x2"}}


def in_pools(*names):
    terms = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": [name]}]} for name in names]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    return {"pod_template": {"spec": {"affinity": affinity}}}


def waiting(name, second, args, is_short_of_room=False):
    plan = plans.plan(name, **args)
    jobs = Manifests(plan, preflight.default_placement(plan, "ml"), "ab12").jobs()
    for job in jobs:
        job["metadata"]["creationTimestamp"] = f"2026-01-01T00:00:0{second}Z"
        job["metadata"]["annotations"] |= {labels.IN_GANG_QUEUE: "", labels.ATTENDED_UNTIL: "200"}
        job["metadata"]["annotations"] |= {labels.SHORT_OF_ROOM: ""} if is_short_of_room else {}
    return jobs


@pytest.mark.parametrize(
    ("own", "older", "is_older_short_of_room", "yields"),
    [
        (CPU, CPU, False, True),
        (GPU, GPU, False, True),
        (CPU, GPU, False, False),
        (CPU, {**GPU, "num_workers": 2, "num_ps": 1}, False, False),
        (CPU, GPU, True, True),
        (GPU, CPU, False, False),
        (GPU, TPU, False, False),
        (in_pools("a"), in_pools("b", "c"), False, False),
        (in_pools("c"), in_pools("b", "c"), False, True),
    ],
)
def test_a_run_yields_only_to_one_that_needs_what_it_holds(own, older, is_older_short_of_room, yields):
    (job,) = waiting("own", 5, own)
    jobs = [job, *waiting("older", 1, older, is_older_short_of_room)]
    assert gang_queue.goes_first(job, jobs, now=100) == ("older" if yields else None)


@pytest.mark.parametrize(
    ("reasons", "only_devices"),
    [
        ("5 Insufficient nvidia.com/gpu", True),
        ("2 Insufficient cpu, 5 Insufficient nvidia.com/gpu", True),
        ("2 Insufficient cpu, 3 Insufficient nvidia.com/gpu", False),
        ("3 Insufficient nvidia.com/gpu, 2 node(s) had untolerated taint {a: b}", True),
        ("1 Too many pods, 4 Insufficient nvidia.com/gpu", False),
        ("5 Insufficient memory", False),
    ],
)
def test_the_schedulers_words_say_whether_a_node_has_devices_and_no_room(reasons, only_devices):
    said = f"0/5 nodes are available: {reasons}. preemption: 0/5 nodes are available: 1 a, 4 No preemption victims."
    assert gang_queue.lacks_only_devices(said) == only_devices


def test_an_attempt_that_begins_just_as_its_run_yields_costs_no_preemption():
    signalled = AttemptResult(1, Failure("preempted", "received SIGTERM", 0, pod="pod-0"), 1, 0.5, (0,))
    events = [
        Queued(True, behind="older"),
        PodStatus(0, "pod-0", "ended", "node", Failure("preempted", "lost its pod, which was deleted", 0)),
        GroupStatus("ab12", 1, 9, "ended", 2, "pod-0", attempt_results=(signalled,)),
    ]
    for order in itertools.permutations(events):
        state = LaunchState(LaunchToken("ab12"), 1)
        for event in (PodStatus(0, "pod-0", "running", "node"), *order):
            state.observe(event, 1)
        assert [result.failure.category for result in state.history(3)] == ["free"]
        assert Controller(state, Limits(Budgets(0, 0), startup=60), Clocks(), 1).decide(3) == []
