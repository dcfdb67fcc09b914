"""Nothing is more open than the umask or its source, and nothing is writable by other users."""

import dataclasses
import os
import stat

import pytest

from tfx_k8s_trainer import TrainingArgs, _storage
from tfx_k8s_trainer._backends.plan import Plan
from tfx_k8s_trainer._driver import access
from tfx_k8s_trainer._protocol.job_spec import Task
from tfx_k8s_trainer._protocol.sharing import RunSharing


@pytest.fixture(params=[0o000, 0o002, 0o022, 0o027, 0o077], ids=oct)
def umask(request):
    usual = os.umask(request.param)
    yield request.param
    os.umask(usual)


def modes(folder):
    return {str(path.relative_to(folder)): path.stat().st_mode & 0o777 for path in folder.rglob("*")}


def plan_in(root, backend):
    args = TrainingArgs(backend=backend)
    plan = Plan("run", args, Task("function"), f"{root}/runs/run", f"{root}/cache")
    _storage.make_folder(plan.run_dir)
    return dataclasses.replace(plan, sharing=access.settle(plan.run_dir, access.forecast(plan), backend == "local"))


def test_what_is_created_follows_the_umask_and_its_source(tmp_path, umask):
    _storage.write(f"{tmp_path}/a/b/written", b"")
    _storage.write(f"{tmp_path}/private", b"", 0o600)
    _storage.write(f"{tmp_path}/for workers", b"", 0o600, group_reads=True)
    _storage.create(f"{tmp_path}/created", b"")
    _storage.copy(f"{tmp_path}/private", f"{tmp_path}/copy")
    files = dict.fromkeys(["a/b/written", "created"], 0o664 & ~umask)
    folders = dict.fromkeys(["a", "a/b"], 0o775 & ~umask)
    assert modes(tmp_path) == {**files, **folders, "private": 0o600, "copy": 0o600, "for workers": 0o640}


def test_a_run_folder_is_opened_to_the_group_alone_and_closed_again(tmp_path, umask):
    plan = plan_in(tmp_path, "kubernetes")
    run = tmp_path / "runs" / "run"
    _storage.write(f"{plan.checkpoint_dir}/of an earlier launch", b"")
    _storage.write(f"{tmp_path}/outside", b"", 0o600)
    os.symlink(tmp_path / "outside", f"{plan.checkpoint_dir}/link")
    os.link(tmp_path / "outside", f"{plan.checkpoint_dir}/hard link")
    access.open_to_workers(plan)
    assert modes(tmp_path)["outside"] == 0o600
    for link in ("link", "hard link"):
        os.remove(f"{plan.checkpoint_dir}/{link}")
    for path in (run, *run.rglob("*"), tmp_path / "cache"):
        info = path.stat()
        assert info.st_gid == plan.sharing.group != 0
        assert info.st_mode & 0o060 == 0o060
        assert info.st_mode & 0o007 & (umask | 0o002) == 0
        assert path.is_file() or info.st_mode & stat.S_ISGID
    _storage.write(plan.folder.code, b"a captured token", 0o600)
    access.close(plan)
    assert not os.path.exists(plan.folder.code)
    assert {name: oct(mode) for name, mode in modes(tmp_path / "runs").items() if mode & (umask | 0o002)} == {}


@pytest.mark.parametrize("backend", ["local", "kubernetes"])
def test_folders_that_were_left_open_to_all_are_closed(tmp_path, backend):
    plan = plan_in(tmp_path, backend)
    for path in (plan.run_dir, plan.checkpoint_dir, plan.cache_dir, f"{plan.cache_dir}/packages-1"):
        os.makedirs(path, exist_ok=True)
        os.chmod(path, 0o777)
    access.open_to_workers(plan)
    assert [name for name, mode in modes(tmp_path).items() if mode & stat.S_IWOTH] == []


@pytest.mark.parametrize(
    ("sharing", "worker", "expected"),
    [
        (RunSharing(1, 0o077, group=9), 1, 0o077),
        (RunSharing(1, 0o077, group=9), 2, 0o007),
        (RunSharing(1, 0o022, group=9), 0, 0o002),
        (RunSharing(1, 0o000), 1, 0o002),
    ],
)
def test_only_a_worker_of_another_user_opens_its_files_to_the_group(sharing, worker, expected):
    assert sharing.umask_of(worker) == expected
