"""Finds a run's record and folder in storage, and builds the report from them."""

from __future__ import annotations

import glob
import os
import posixpath

import click

from tfx_k8s_trainer import _record, _storage
from tfx_k8s_trainer._cli.draft import absolute
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._protocol.folder import RunFolder

_DEEPEST_STEP = 5  # folders between the pipeline root and `runs`: one under TFX's runners, more under Kubeflow


def locate(target: str) -> tuple[RunFolder, str]:
    """The folder and the record's path, given either."""
    path = absolute(target)
    if _storage.exists(RunFolder(path).record):
        return RunFolder(path), RunFolder(path).record
    if os.path.isdir(path) or not _storage.exists(path):
        raise ConfigError(
            f"There is no run record at {path}. Name a run folder (PIPELINE_ROOT/Trainer/runs/NAME), "
            "a ModelRun folder, or the run.json in one."
        )
    return RunFolder(posixpath.dirname(path)), path


def search(pipeline_root: str, name: str) -> str:
    root = absolute(pipeline_root)
    escaped = root if _storage.is_uri(root) else glob.escape(root)
    for depth in range(_DEEPEST_STEP + 1):
        if found := _storage.glob(RunFolder(_storage.join(escaped, *"*" * depth, "runs", name)).record):
            return found[0]
    raise ConfigError(f"There is no run {name} under {root}. Runs are the folders in PIPELINE_ROOT/Trainer/runs.")


def write_report(target: str, to: str | None) -> None:
    from tfx_k8s_trainer import _report

    folder, record = locate(target)
    page = _report.render(_record.read(record), folder)
    if to == "-":
        click.echo(page, nl=False)
        return
    path = absolute(to) if to else folder.report
    if os.path.isdir(path):
        path = RunFolder(path).report
    if path == record:
        raise ConfigError(f"The report would replace the record {record}. Give --to another file.")
    try:
        with _storage.open_file(path, "wb") as file:
            file.write(page)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror or error}. Choose another place with --to.") from None
    click.echo(path)
