"""Finds the files that have been written in a worker's own folders since the worker was set up."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Iterator
from typing import NamedTuple

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer._protocol import codec
from tfx_k8s_trainer._protocol.job_spec import BESIDE, PROJECT, WORKING, JobSpec

_IMAGE = "image"  # the image's own working folder
_NOT_WRITTEN_BY_THE_USER = re.compile(r"__pycache__|\.git|site-packages|_\d+_user\.py")
_CORE_DUMP = re.compile(r"core(\.\d+)?")


@codec.record
class Scope(NamedTuple):
    places: tuple[tuple[str, str], ...]  # the name of each folder that is watched, and its path
    left_out: tuple[str, ...]  # folders within those that are ours
    since: int  # nanoseconds on the file system's clock


def begin(job_spec: JobSpec, scratch: str) -> Scope:
    places = {place: os.path.join(scratch, "code", place) for place in (WORKING, BESIDE, PROJECT)}
    ours = (job_spec.run_dir, job_spec.checkpoint_dir, job_spec.cache_dir, scratch)
    left_out = [os.path.realpath(path) for path in ours if path.startswith("/")]
    if not job_spec.local and _goes_with_the_pod(os.getcwd(), scratch):
        inside = f"{os.getcwd()}/"
        volume = _storage.mount_point(job_spec.run_dir)
        if volume.startswith(inside):  # as with a claim at /app/shared, and /app as the working folder
            left_out.append(volume)
        is_on_that_volume = job_spec.run_dir.startswith(inside) and not volume.startswith(inside)
        if not is_on_that_volume:
            places[_IMAGE] = os.getcwd()
    return Scope(tuple(places.items()), tuple(left_out), _next_tick(os.path.join(scratch, "working-since")))


def _goes_with_the_pod(folder: str, scratch: str) -> bool:
    """Not so a folder on a volume. Ranks never stay in "/", which would be the whole image."""
    is_on_own_disk = os.stat(folder).st_dev in (os.stat("/").st_dev, os.stat(scratch).st_dev)
    return is_on_own_disk and folder != "/"


def _next_tick(mark: str) -> int:
    """The clock that dates files moves in steps, and the code may have been unpacked within this one."""
    with open(mark, "wb"):
        first = os.stat(mark).st_ctime_ns
    while (now := os.stat(mark).st_ctime_ns) == first:
        time.sleep(0.001)
        os.utime(mark)
    return now


def path_of(scope: Scope, name: str) -> str:
    """A name begins with that of its place."""
    place, _, rest = name.partition("/")
    places = dict(scope.places)
    return os.path.join(places.get(place, places[WORKING]), rest)


def written(scope: Scope) -> dict[str, os.stat_result]:
    """The files and links, by their names."""
    found = {}
    for place, folder in scope.places:
        for entry, info in _walk(folder, scope):
            is_new = info.st_ctime_ns >= scope.since
            if is_new and _is_the_users(entry, info, folder):
                found[f"{place}/{os.path.relpath(entry.path, folder)}"] = info
    return found


def _walk(folder: str, scope: Scope) -> Iterator[tuple[os.DirEntry[str], os.stat_result]]:
    if not os.access(folder, os.R_OK | os.X_OK):
        return
    is_home = folder == os.path.expanduser("~")  # where libraries keep their caches and logins
    entries = []
    with swallowed(FileNotFoundError), os.scandir(folder) as listing:
        device = os.stat(folder).st_dev
        entries = list(listing)
    for entry in entries:
        if _NOT_WRITTEN_BY_THE_USER.fullmatch(entry.name) or (is_home and entry.name.startswith(".")):
            continue
        if entry.path in scope.left_out:
            continue
        with swallowed(FileNotFoundError):  # a temporary file
            info = entry.stat(follow_symlinks=False)
            if not stat.S_ISDIR(info.st_mode):
                yield entry, info
            elif info.st_dev == device:
                yield from _walk(entry.path, scope)


def _is_the_users(entry: os.DirEntry[str], info: os.stat_result, place: str) -> bool:
    if stat.S_ISLNK(info.st_mode):
        return not _leads_into_the_image(entry, place)
    if _CORE_DUMP.fullmatch(entry.name) and stat.S_ISREG(info.st_mode):
        with open(entry.path, "rb") as file:
            return file.read(4) != b"\x7fELF"
    return stat.S_ISREG(info.st_mode)


def _leads_into_the_image(link: os.DirEntry[str], place: str) -> bool:
    """As those do with which a rank's working folder stands in for the image's."""
    target = os.readlink(link.path)
    is_at_the_top = os.path.dirname(link.path) == place and os.path.basename(place) == WORKING
    return is_at_the_top and os.path.isabs(target) and os.path.basename(target) == link.name
