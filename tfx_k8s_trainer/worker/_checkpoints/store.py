"""The checkpoint store: lists, commits, checks and deletes the checkpoints in a folder, for `Checkpoints`.

Each has a folder of its own, and counts as saved once a list of its files lies beside that.
"""

from __future__ import annotations

import json
import re
import zlib
from typing import NamedTuple

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._debug import swallowed

VERSION = 1
_CHECKED_BYTES = 64 << 20  # of each file; reading all of a large model again would take the grace period
_NAME = re.compile(r"step-\d+-[0-9a-f]{8}")


class MisfitError(Exception):
    """The checkpoint is whole, but of another model."""


class Saved(NamedTuple):
    order: int  # of committing: a step is saved twice if the first was damaged
    step: int
    folder: str
    files: dict[str, list[int]]  # size and checksum


def folder_for(root: str, step: int, token: int) -> str:
    return _storage.join(root, f"step-{step}-{token:08x}")


def committed(root: str) -> list[Saved]:
    _storage.refresh(root)
    found = []
    for path in _storage.glob(_storage.join(root, "step-*.json")):
        with swallowed(FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            listed = json.loads(_storage.read(path))
            if listed["version"] > VERSION:
                raise ValueError(f"{path} is of version {listed['version']}. Upgrade tfx-k8s-trainer to read it.")
            found.append(Saved(listed["order"], listed["step"], path.removesuffix(".json"), listed["files"]))
    return sorted(found, key=lambda saved: saved.order)


def commit(root: str, folder: str, step: int, keep: int) -> None:
    """Then removes older ones, and what saves that were cut short have left."""
    earlier = committed(root)
    files = {name: [size, _checksum(folder, name)] for name, size in _storage.sizes(folder).items()}
    order = earlier[-1].order + 1 if earlier else 0
    _storage.write(
        f"{folder}.json", json.dumps({"version": VERSION, "order": order, "step": step, "files": files}).encode()
    )
    kept = {folder, *[saved.folder for saved in reversed(earlier) if saved.step < step][: keep - 1]}
    with swallowed(OSError):
        names = {name.partition("/")[0] for name in _storage.list_files(root) if _NAME.match(name)}
        for name in sorted(names, key=lambda name: not name.endswith(".json")):  # so that none is listed and half gone
            if _storage.join(root, _NAME.findall(name)[0]) not in kept:
                (_storage.remove_file if ".json" in name else _storage.remove)(_storage.join(root, name))


def flaw(saved: Saved, rank: int, world_size: int) -> str:
    """In this rank's share of the files. Any other error of storage is raised, as it says nothing of the checkpoint."""
    for name, (size, checksum) in sorted(saved.files.items())[rank::world_size]:
        try:
            if (_storage.size(_storage.join(saved.folder, name)), _checksum(saved.folder, name)) != (size, checksum):
                return f"{name} is not as it was written"
        except FileNotFoundError:
            return f"{name} is missing"
    return ""


def _checksum(folder: str, name: str) -> int:
    with _storage.open_file(_storage.join(folder, name)) as file:
        return zlib.crc32(file.read(_CHECKED_BYTES))


def compare(saved: set[str], wanted: set[str]) -> None:
    for names, where in ((wanted - saved, "lacks"), (saved - wanted, "has, and the model lacks,")):
        if names:
            raise MisfitError(f"it {where} {', '.join(sorted(names)[:5])}")
