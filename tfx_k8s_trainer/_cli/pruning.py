"""`gc --root`: deletes old run folders and caches from storage. It finds them through `saved`."""

from __future__ import annotations

import posixpath
import time
from collections.abc import Iterator
from typing import NamedTuple

import click

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._backends.plan import is_within
from tfx_k8s_trainer._cli import saved
from tfx_k8s_trainer._cli.options import CliSession, note
from tfx_k8s_trainer._config import values
from tfx_k8s_trainer._driver import ownership
from tfx_k8s_trainer._driver.work import CACHE_FOLDER
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._history.run_record import RunRecord
from tfx_k8s_trainer._protocol.folder import RunFolder

_MARGIN_SECONDS = 3600.0  # for grace periods, and clocks that differ


class Old(NamedTuple):
    kind: str
    path: str
    idle: float


def last_sign_of_life(folder: RunFolder) -> float:
    """A driver saves the record every minute, and a coordinator saves the group status more often."""
    return max(_storage.modified(path) for path in (folder.record, folder.state) if _storage.exists(path))


def may_live(folder: RunFolder, record: RunRecord) -> bool:
    """Needs no cluster: workers end when their lease does, whichever cluster they are in."""
    if ownership.seems_alive(ownership.find(folder)[1]):
        return True
    lease = values.seconds(record.args.get("orphan_timeout", 0))
    return record.status == "running" and time.time() < last_sign_of_life(folder) + lease + _MARGIN_SECONDS


def prune(session: CliSession, root: str, name: str | None, older_than: float, dry_run: bool) -> None:
    found = []
    for old in _candidates(root, name):
        if old.idle >= older_than and (dry_run or _remove(old)):
            reason = f"unchanged for {values.describe_duration(max(0, old.idle))}"
            found.append({"kind": old.kind, "path": old.path, "reason": reason})
            if not session.output:
                click.echo(f"{old.path} {'would be ' * dry_run}deleted: {reason}")
    if session.output:
        session.print_data(found)
    elif not found:
        note(f"Nothing to delete under {root}.")


def _candidates(root: str, name: str | None) -> Iterator[Old]:
    stored, live = [each for each in saved.under(root) if name in (None, each[1].name)], []
    if name and not stored:
        raise ConfigError(f"There is no run {name} under {root}. `tfx-k8s-trainer list --root` shows them.")
    for folder, record in stored:
        if may_live(folder, record):
            live.append(folder.path)
            note(f"{record.name} is kept: it may still be running.")
        elif not name and record.status != "succeeded" and _storage.exists(folder.result):
            note(f"{record.name} is kept: nobody has taken its result. To delete it, name it.")
        else:
            yield Old("run", folder.path, time.time() - last_sign_of_life(folder))
    if not name:
        yield from (old for old in _caches(root) if not any(_may_use(run, old.path) for run in live))


def _caches(root: str) -> Iterator[Old]:
    """One input file's folder, or one set of packages."""
    entries: dict[str, list[str]] = {}
    for path in saved.below(root, f"{CACHE_FOLDER}/*/*/*"):
        entries.setdefault(posixpath.dirname(path), []).append(path)
    for path, files in entries.items():
        yield Old("input", path, time.time() - max(map(_storage.modified, files)))
    for path in saved.below(root, f"{CACHE_FOLDER}/packages-*/*"):
        yield Old("packages", path, time.time() - _storage.modified(path))


def _may_use(run_dir: str, cached: str) -> bool:
    return is_within(run_dir, cached.rpartition(f"/{CACHE_FOLDER}/")[0])


def _remove(old: Old) -> bool:
    """Owns the run meanwhile, so nobody resumes half of it. The record goes last, so a later gc can finish."""
    if old.kind == "run":
        folder = RunFolder(old.path)
        number, owner = ownership.find(folder)
        claim = ownership.Ownership(folder, number + 1, "gc")
        if ownership.seems_alive(owner) or not claim.acquire():
            return False
        try:
            paths = [_storage.join(old.path, name) for name in _storage.list_files(old.path)]
            _storage.remove_file(folder.result)
            doomed = [path for path in paths if path != folder.record and not is_within(path, folder.owners)]
            _storage.for_each(_storage.remove_file, doomed)
        finally:
            claim.release()
    (_storage.remove_file if old.kind == "packages" else _storage.remove)(old.path)
    return True
