"""Installs `packages` for the agent with the image's own pip, and stores them for other workers and later runs."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import site
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer._protocol.causes import TaskError, shorten
from tfx_k8s_trainer._protocol.job_spec import JobSpec

FOLDER = "packages"
_VERSION = 1
_BEAT_SECONDS, _DEAD_SECONDS = 2.0, 20.0


def provide(job_spec: JobSpec, scratch: str, say: Callable[[str], None]) -> None:
    """Leaves them in `FOLDER` of `scratch`."""
    target, key = os.path.join(scratch, FOLDER), _key(job_spec.packages)
    stored = _storage.join(job_spec.cache_dir, f"packages-{_VERSION}", f"{key}.tar")
    with swallowed(OSError, tarfile.TarError):  # without shared storage, each worker installs for itself
        if _await_turn(stored, say):
            with _storage.open_file(stored) as file, tarfile.open(fileobj=file, mode="r|") as archive:
                archive.extraction_filter = getattr(tarfile, "tar_filter", None)
                return archive.extractall(target)
    shutil.rmtree(target, ignore_errors=True)
    say(f"Installing {', '.join(job_spec.packages)}.")
    try:
        _install(job_spec.packages, target, lambda: _beat(stored))
        with swallowed(OSError):
            _store(target, stored)
    finally:
        with swallowed(OSError):
            _storage.remove_file(f"{stored}.installing")
    return None


def _key(packages: tuple[str, ...]) -> str:
    """pip leaves out what the image has, so all of that counts too."""
    present = sorted(name for each in site.getsitepackages() if os.path.isdir(each) for name in os.listdir(each))
    facts = [sorted(packages), sys.version, platform.machine(), [name for name in present if name.endswith("-info")]]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _await_turn(stored: str, say: Callable[[str], None]) -> bool:
    """True once another worker has installed them, and False if this one is to."""
    claim, seen, changed_at = f"{stored}.installing", None, time.monotonic()
    _storage.make_folder(stored.rpartition("/")[0], 0o1777)
    while not _storage.exists(stored):
        if _storage.create(claim, os.urandom(8).hex().encode()):
            return False
        with swallowed(FileNotFoundError):
            if (beat := _storage.read(claim)) != seen:
                say("Waiting for another worker to install the packages.") if seen is None else None
                seen, changed_at = beat, time.monotonic()
        if time.monotonic() - changed_at > _DEAD_SECONDS:
            return False
        time.sleep(0.5)
        _storage.refresh(stored.rpartition("/")[0])
    return True


def _beat(stored: str) -> None:
    with swallowed(OSError):
        _storage.write(f"{stored}.installing", os.urandom(8).hex().encode())


def _install(packages: tuple[str, ...], target: str, beat: Callable[[], None]) -> None:
    """With --target alone, pip would fetch again what the image has. So it first says what is missing."""
    import json

    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-input", "--disable-pip-version-check"]
    report = f"{target}.json"
    _run([*pip, "--dry-run", "--break-system-packages", "--report", report, "--", *packages], beat)
    with open(report, "rb") as file:
        missing = [_requirement(each) for each in json.load(file)["install"]]
    os.makedirs(target)
    if missing:
        _run([*pip, "--no-deps", "--target", target, "--", *missing], beat)


def _requirement(resolved: dict) -> str:  # type: ignore[type-arg]
    name, source = resolved["metadata"]["name"], resolved["download_info"]
    if not resolved["is_direct"]:
        return f"{name}=={resolved['metadata']['version']}"
    tracked = source.get("vcs_info")
    url = f"{tracked['vcs']}+{source['url']}@{tracked['commit_id']}" if tracked else source["url"]
    return f"{name} @ {url}" + (f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else "")


def _run(command: list[str], beat: Callable[[], None]) -> None:
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as pip:
        while True:  # the driver's startup_timeout bounds this
            with swallowed(subprocess.TimeoutExpired):
                said = pip.communicate(timeout=_BEAT_SECONDS)[0].decode(errors="replace").strip()
                break
            beat()
    if pip.returncode:
        cure = "Correct packages, or name an index with PIP_INDEX_URL in env. The image needs pip 23 or newer."
        error = TaskError("setup", "cannot install packages", cure)
        error.failure = error.failure._replace(detail=shorten(said, 1400))
        raise error


def _store(target: str, stored: str) -> None:
    draft = stored if _storage.is_uri(stored) else f"{stored}.{os.urandom(4).hex()}"  # an object appears whole
    with _storage.open_file(draft, "wb") as file, tarfile.open(fileobj=file, mode="w|") as archive:
        archive.add(target, ".")
    if draft != stored:
        _storage.set_mode(draft, 0o644)
        os.replace(draft, stored)
