"""Puts all workers' stored working files in the run's output. The coordinator calls it before it commits."""

from __future__ import annotations

import functools
import itertools
import posixpath
from collections.abc import Iterable, Iterator

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._protocol.folder import RunFolder
from tfx_k8s_trainer._protocol.job_spec import JobSpec
from tfx_k8s_trainer._runtime.shared.working_files import store
from tfx_k8s_trainer._runtime.shared.working_files.store import WorkingFile, WorkingManifest

NOTES_FOLDER = "working_folder"
_TASKS_WITH_A_FREE_OUTPUT = ("script", "function")  # that of the others is an artifact, with a layout of its own


def publish(job_spec: JobSpec, output_dir: str) -> None:
    manifests = store.manifests(job_spec.run_dir)
    if not manifests:
        return
    if job_spec.task.entry in _TASKS_WITH_A_FREE_OUTPUT:
        target = output_dir
        taken = _digests(output_dir, manifests)
    else:
        target = _storage.join(RunFolder(job_spec.run_dir).notes, NOTES_FOLDER)
        taken = {}
    _copy(job_spec, choose_names(_part_of(manifests, is_private=False), taken), target)
    _copy(job_spec, choose_names(_part_of(manifests, is_private=True), {}), RunFolder(job_spec.run_dir).private)


def _part_of(manifests: list[WorkingManifest], is_private: bool) -> Iterator[WorkingManifest]:
    """A link to a folder belongs to both parts."""
    for manifest in manifests:
        files = (file for file in manifest.files if file.is_private == is_private or not file.blob)
        yield manifest._replace(files=tuple(files))


def _copy(job_spec: JobSpec, chosen: dict[str, tuple[int, WorkingFile]], target: str) -> None:
    """A copy is no more open than its source."""

    def copy(name: str) -> None:
        worker, file = chosen[name]
        _storage.copy(store.blob_path(job_spec.run_dir, worker, file), _storage.join(target, name))
        if _storage.size(_storage.join(target, name)) != file.size:
            raise OSError(f"the copy of {name} is not whole")

    if chosen:
        _storage.for_each(copy, list(chosen))


def discard(job_spec: JobSpec) -> None:
    """Once the result is stored."""
    _storage.remove(RunFolder(job_spec.run_dir).working)


def choose_names(manifests: Iterable[WorkingManifest], taken: dict[str, str]) -> dict[str, tuple[int, WorkingFile]]:
    """Pure. The first file keeps its name, an equal one is dropped, and one that differs goes in its worker's folder.

    `taken` has the digests of the files that are there already.
    """
    digests = dict(taken)
    folders = {parent for name in digests for parent in _parents(name)}
    chosen = {}
    for manifest in manifests:
        for file in _with_linked_folders(manifest.files):
            for name in _candidates(manifest.worker, file.name):
                if digests.get(name) == file.digest:
                    break
                if name not in digests and name not in folders and digests.keys().isdisjoint(_parents(name)):
                    digests[name] = file.digest
                    folders.update(_parents(name))
                    chosen[name] = (manifest.worker, file)
                    break
    return chosen


def _candidates(worker: int, name_with_place: str) -> Iterator[str]:
    name = name_with_place.partition("/")[2]
    yield name
    yield f"worker-{worker}/{name}"
    for number in itertools.count(2):
        yield f"worker-{worker}-{number}/{name}"


def _parents(name: str) -> Iterator[str]:
    while name := posixpath.dirname(name):
        yield name


def _with_linked_folders(files: tuple[WorkingFile, ...]) -> Iterator[WorkingFile]:
    """An output has no links, so one such as `latest` becomes a copy of the folder that it leads to."""
    yield from (file for file in files if file.blob)
    for link in (file for file in files if file.link and not file.blob):
        target = posixpath.normpath(posixpath.join(posixpath.dirname(link.name), link.link))
        for file in files:
            if file.blob and file.name.startswith(f"{target}/"):
                yield file._replace(name=link.name + file.name.removeprefix(target))


def _digests(output_dir: str, manifests: list[WorkingManifest]) -> dict[str, str]:
    """Only a file that may equal a working file is read."""
    rivals = {(file.name.partition("/")[2], file.size) for manifest in manifests for file in manifest.files}
    return {
        name: _storage.sha256(_storage.join(output_dir, name)) if (name, size) in rivals else ""
        for name, size in _written_by_ranks(output_dir).items()
    }


@functools.cache
def _written_by_ranks(output_dir: str) -> dict[str, int]:
    """Listed once, so that a second try does not take half a copy for the user's file."""
    return _storage.sizes(output_dir)
