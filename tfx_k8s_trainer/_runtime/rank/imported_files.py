"""Notes in the run folder which files beside the user's module a rank imports, of those that no `import` names.

The driver counts exactly these towards the work. So an edit to a module that is loaded by its name makes a new run,
and an edit to the pipeline's own file does not.
"""

from __future__ import annotations

import os
from importlib.machinery import SourceFileLoader

from tfx_k8s_trainer import _debug, _storage
from tfx_k8s_trainer._protocol.folder import RunFolder
from tfx_k8s_trainer._protocol.job_spec import JobSpec
from tfx_k8s_trainer._runtime.shared import bootstrap


def watch(job_spec: JobSpec, beside: str) -> None:
    """A file is noted before it runs, so that no checkpoint can depend on one that is not."""
    pending = set(job_spec.task.unreached_files)
    if not pending:
        return
    base_names = set(map(os.path.basename, pending))
    get_data = SourceFileLoader.get_data

    # Unlike a finder, the loader also sees a module that is loaded by its path.
    def note_and_get_data(loader: SourceFileLoader, path: str) -> bytes:
        source = os.fspath(getattr(loader, "path", path))  # `path` may be the cached bytecode
        if os.path.basename(source) in base_names and (name := _name_in(beside, source)) in pending:
            mark = RunFolder(job_spec.run_dir).import_mark(name)
            bootstrap.retry(job_spec, "write", mark, lambda: _create(mark), print)
            pending.discard(name)
        return get_data(loader, path)

    SourceFileLoader.get_data = note_and_get_data  # type: ignore[method-assign,assignment]


def _name_in(folder: str, path: str) -> str:
    return os.path.relpath(os.path.realpath(path), os.path.realpath(folder))


def _create(mark: str) -> None:
    try:
        if not _storage.exists(mark):
            _storage.write(mark, b"")
    except OSError as error:  # a bucket refuses many writes of one name at once
        if not _storage.exists(mark):
            raise
        _debug.passed_over(error)
