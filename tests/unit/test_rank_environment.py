import json

import pytest

from tests.support import plans
from tfx_k8s_trainer._protocol.messages import Start
from tfx_k8s_trainer._runtime import devices, environment
from tfx_k8s_trainer._runtime.devices import Hardware


def variables(rank, gpus=None, inherited=None, placement=None, members=None, **args):
    briefing, inherited = plans.briefing(placement, **args), inherited or {}
    return inherited | environment.for_rank(briefing, Start(briefing.membership(1, members), ""), rank, inherited, gpus)


def test_ranks_are_numbered_among_the_members_and_keep_their_workers_addresses():
    config = json.loads(variables(1, members=(0, 3), num_workers=4, min_workers=2)["TF_CONFIG"])
    assert config == {"cluster": {"worker": ["host-0:2222", "host-3:2222"]}, "task": {"type": "worker", "index": 1}}


def test_tf_config_lists_every_rank():
    config = json.loads(variables(3, num_workers=2, processes_per_worker=2)["TF_CONFIG"])
    assert config["cluster"] == {"worker": ["host-0:2222", "host-0:2223", "host-1:2222", "host-1:2223"]}
    assert config["task"] == {"type": "worker", "index": 3}


def test_with_parameter_servers_worker_0_is_the_chief():
    tasks = [json.loads(variables(rank, num_workers=2, num_ps=2)["TF_CONFIG"])["task"] for rank in range(4)]
    assert [(task["type"], task["index"]) for task in tasks] == [("chief", 0), ("worker", 0), ("ps", 0), ("ps", 1)]


def test_pytorch_ranks_see_all_their_workers_gpus_and_others_a_share():
    args = {"num_workers": 2, "num_gpus_per_worker": 4, "processes_per_worker": 2, "gpus": list("abcd")}
    torch, jax = variables(3, framework="pytorch", **args), variables(3, framework="jax", **args)
    assert (torch["CUDA_VISIBLE_DEVICES"], jax["CUDA_VISIBLE_DEVICES"]) == ("a,b,c,d", "c,d")
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR")
    assert [torch[name] for name in names] == ["3", "4", "1", "2", "1", "host-0"]


def test_the_users_variables_win_but_stale_inherited_ones_do_not():
    inherited = {"RANK": "9", "MASTER_PORT": "1", "OMP_NUM_THREADS": "7", "TFX_K8S_TRAINER_CPUS": "2"}
    result = variables(0, None, inherited, {"user_variables": ("MASTER_PORT",)}, framework="pytorch")
    assert [result[name] for name in ("RANK", "MASTER_PORT", "OMP_NUM_THREADS")] == ["0", "1", "7"]


@pytest.mark.parametrize(
    ("count", "privileged", "env", "hardware", "expected"),
    [
        (2, True, {"NVIDIA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, Hardware(8), ["GPU-a", "GPU-b"]),
        (1, True, {"NVIDIA_VISIBLE_DEVICES": "void"}, Hardware(8, mounted=("GPU-c",)), ["GPU-c"]),
        (2, True, {"NVIDIA_VISIBLE_DEVICES": "all"}, Hardware(2), ["0", "1"]),
        (2, False, {"NVIDIA_VISIBLE_DEVICES": "5,6"}, Hardware(2), ["0", "1"]),
        (0, True, {"NVIDIA_VISIBLE_DEVICES": "all"}, Hardware(8), []),
        (1, True, {"NVIDIA_VISIBLE_DEVICES": "all"}, Hardware(8), None),
        (1, True, {}, Hardware(8), None),
    ],
)
def test_a_privileged_worker_keeps_to_its_gpus_or_says_loudly_that_it_cannot(
    count, privileged, env, hardware, expected
):
    allocation = devices.allocate(
        plans.briefing({"privileged": privileged}, num_gpus_per_worker=count), 0, env, hardware
    )
    assert allocation.gpus == expected
    assert ("MAY BE SHARED" in allocation.warning) == (expected is None)


def test_only_the_user_can_waive_an_accelerator():
    def promised(user_variables):
        briefing = plans.briefing({"user_variables": user_variables}, num_gpus_per_worker=1)
        return devices.promised(briefing, 0, {"CUDA_VISIBLE_DEVICES": ""})

    assert (promised(()), promised(("CUDA_VISIBLE_DEVICES",))) == ("gpu", None)
