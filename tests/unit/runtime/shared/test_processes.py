"""Where a worker finds the count of its out-of-memory kills."""

import pytest

from tfx_k8s_trainer._runtime.shared import processes

OWN = "/kubepods.slice/pod1.slice/cri-containerd-ab.scope"


@pytest.mark.parametrize(
    ("groups", "own", "others"),
    [
        pytest.param("0::/\n", "memory.events", [], id="v2"),
        pytest.param(f"0::{OWN}\n", f"{OWN[1:]}/memory.events", ["memory.events"], id="v2, privileged"),
        pytest.param(f"4:memory:{OWN}\n0::/\n", "memory/memory.oom_control", [], id="v1"),
        pytest.param("4:cpu,memory:/a:b\n", "memory/a:b/memory.oom_control", ["memory/memory.oom_control"], id="host"),
    ],
)
def test_kills_are_counted_in_the_workers_own_group(tmp_path, groups, own, others):
    for name in (own, *others):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert (tmp_path / own).samefile(processes.oom_counters(groups, str(tmp_path)))
