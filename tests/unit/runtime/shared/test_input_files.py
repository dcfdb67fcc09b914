"""The driver lists a step's inputs, the files change as a pod might see them, and a worker checks the list."""

import io
import json
import os
import shutil
import types
import zipfile
from pathlib import Path
from unittest import mock

import pytest

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._protocol.causes import TaskError
from tfx_k8s_trainer._protocol.job_spec import SCRATCH_VARIABLE
from tfx_k8s_trainer._runtime.shared import input_files
from tfx_k8s_trainer._tfx import input_listing


class Pod:
    def __init__(self, folder):
        self.folder = folder
        for name in ("span-1/Split-train/a", "span-2/Split-train/day=1/b", "elsewhere/c", "schema/schema.pbtxt"):
            _storage.write(str(folder / name), b"rows")
        (folder / "span-2/Split-train/c").symlink_to(folder / "elsewhere/c")
        (folder / "span-2/Split-train/loop").symlink_to(folder / "span-2/Split-train")

    def list(self, patterns, movable=(), root="/root"):
        empty = io.BytesIO()
        zipfile.ZipFile(empty, "w").close()
        archive = input_listing.added_to(empty.getvalue(), [*patterns, *movable], movable, root)
        zipfile.ZipFile(io.BytesIO(archive)).extractall(self.folder / "scratch/code")
        return [
            input_files.Input(*each) for each in json.loads(zipfile.ZipFile(io.BytesIO(archive)).read("inputs-1.json"))
        ]

    def prove(self):
        job_spec = types.SimpleNamespace(hosts=("only",), local=False)
        input_files.prove_reading(job_spec, 0, str(self.folder / "scratch/code"), print)


@pytest.fixture
def pod(tmp_path, monkeypatch):
    monkeypatch.setenv(SCRATCH_VARIABLE, str(tmp_path / "scratch"))
    monkeypatch.setattr(input_files, "_LAG_SECONDS", 0)
    return Pod(tmp_path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda folder: shutil.rmtree(folder / "span-2"), "span-2/Split-train: it does not exist here"),
        (lambda folder: shutil.rmtree(folder / "span-2/Split-train/day=1"), r"lacks 1 of \d file.*day=1/b"),
        (lambda folder: shutil.rmtree(folder / "elsewhere"), "c is a link to .*elsewhere/c, which does not exist"),
        (lambda folder: (folder / "elsewhere/c").write_text("older"), "c has 5 bytes here, and 4 in the pipeline"),
    ],
)
def test_a_file_that_the_worker_does_not_see_as_the_driver_does_is_named(pod, change, words):
    pod.list([f"{pod.folder}/span-1/Split-train/*", f"{pod.folder}/span-2/Split-train/*"])
    (pod.folder / "span-1/Split-train/newer").touch()
    pod.prove()
    change(pod.folder)
    with pytest.raises(TaskError, match=words):
        pod.prove()


def test_a_pattern_of_the_artifacts_own_lists_only_what_it_matches(pod):
    (listed,) = pod.list([f"{pod.folder}/span-2/Split-train/*=1/b*"])
    assert listed == input_files.Input(f"{pod.folder}/span-2/Split-train", {"day=1/b": 4})


def test_a_split_may_be_absent_but_not_its_artifact(pod):
    pod.list([f"{pod.folder}/span-1/Split-eval/*"])
    pod.prove()
    pod.list([f"{pod.folder}/span-3/Split-eval/*"])
    with pytest.raises(TaskError, match="span-3: it does not exist"):
        pod.prove()


@pytest.mark.parametrize("name", ["schema", "schema/schema.pbtxt"])
@pytest.mark.parametrize("seen", [b"rows", b"else", None])
def test_a_small_input_is_sent_and_stands_in_only_where_the_original_is_not_seen(pod, name, seen):
    path = f"{pod.folder}/{name}"
    pod.list([], movable=[path])
    shutil.rmtree(pod.folder / "schema")
    if seen:
        _storage.write(f"{pod.folder}/schema/schema.pbtxt", seen)
    pod.prove()
    usable = Path(input_files.usable_path(path))
    assert (usable / "schema.pbtxt" if usable.is_dir() else usable).read_bytes() == b"rows"
    assert (str(usable) == path) == (seen == b"rows")


def test_an_input_in_the_root_or_a_large_one_is_only_checked(pod, monkeypatch):
    path = f"{pod.folder}/schema"
    assert not pod.list([], movable=[path], root=str(pod.folder))[0].has_copy
    monkeypatch.setattr(input_listing, "MAX_COPY_BYTES", 3)
    assert not pod.list([], movable=[path])[0].has_copy


def test_an_object_that_a_workers_store_lacks_is_named(pod):
    uri = f"local://{pod.folder}/span-1/Split-train"
    pod.list([f"{uri}/*"])
    pod.prove()
    os.remove(pod.folder / "span-1/Split-train/a")
    with pytest.raises(TaskError, match="it lacks a"):
        pod.prove()


def test_many_workers_share_the_requests_for_many_files_and_each_sees_a_missing_name(pod):
    for number in range(3000):
        (pod.folder / f"span-1/Split-train/{number}").touch()
    (listed,) = pod.list([f"{pod.folder}/span-1/Split-train/*"])
    with mock.patch.object(_storage, "size", wraps=_storage.size) as size:
        assert [input_files.find_problem(listed, worker, 4) for worker in range(4)] == [None] * 4
    assert len({call.args for call in size.call_args_list}) == size.call_count == 3001
    os.remove(pod.folder / "span-1/Split-train/7")
    assert all("Split-train/7" in input_files.find_problem(listed, worker, 4) for worker in range(4))
