"""Packs the user's code for the workers, without importing it."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import io
import logging
import os
import site
import sysconfig
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._pod.user_code import BESIDE, PROJECT, imported_names

_log = logging.getLogger(__name__)
MAX_BYTES = 128 << 20
MAX_FILES = 20_000
_MAX_DATA_FILE_BYTES = 16 << 20


class Code(NamedTuple):
    module: str
    function: str
    archive: bytes


def pack(properties: Mapping[str, Any], pipeline_root: str) -> Code:
    """The module and the files beside it, and whichever of the user's own packages they import.

    Installed libraries are left to the image. The three properties rank as they do for TFX.
    """
    module_path, module_file, run_fn = (properties.get(key) for key in ("module_path", "module_file", "run_fn"))
    packer = _Packer(os.path.abspath(pipeline_root))
    try:
        if module_path:
            (module, _, wheel), function = module_path.partition("@"), "run_fn"
            if wheel:
                packer.add_wheel(wheel)
        elif module_file:
            module, function = packer.add_module_file(str(module_file)), run_fn or "run_fn"
        elif run_fn and "." in run_fn:
            module, _, function = run_fn.rpartition(".")
        else:
            raise ConfigError("The Trainer needs module_file, or run_fn as 'package.module.function'.")
        return Code(module, function, packer.finish(module))
    except (OSError, zipfile.BadZipFile) as error:
        raise ConfigError(f"Cannot read the training module: {error}. Check module_file.") from error


class _Packer:
    def __init__(self, pipeline_root: str) -> None:
        self._pipeline_root = pipeline_root
        self._files: dict[str, bytes] = {}
        self._bytes = 0

    def add_wheel(self, path: str) -> None:
        with zipfile.ZipFile(io.BytesIO(_storage.read(path))) as wheel:
            for name in wheel.namelist():
                if not name.endswith("/") and ".dist-info/" not in name:
                    self._add(f"{BESIDE}/{name}", wheel.read(name))

    def add_module_file(self, path: str) -> str:
        folder, _, name = (path if _storage.is_uri(path) else os.path.abspath(path)).rpartition("/")
        module = name.removesuffix(".py")
        self._add(f"{BESIDE}/{module}.py", _storage.read(path))
        for sibling in _storage.glob(_storage.join(folder, "*.py")):
            self._add(f"{BESIDE}/{sibling.rpartition('/')[2]}", _storage.read(sibling))
        return module

    def finish(self, module: str) -> bytes:
        if module == "__main__":
            raise ConfigError("run_fn is in __main__, which a worker cannot import. Name its file as module_file.")
        self._module = module
        pending = [module if f"{BESIDE}/{module}.py" in self._files else module.partition(".")[0]]
        seen = {*pending, __package__.partition(".")[0], "__main__"}
        while pending:
            for source in self._sources_of(pending.pop()):
                names = set(_imports(source)) - seen
                seen |= names
                pending += names
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, data in self._files.items():
                archive.writestr(name, data)
        return content.getvalue()

    def _sources_of(self, name: str) -> list[bytes]:
        """The Python files of a top-level module or package of the user's, which are added if need be."""
        if f"{BESIDE}/{name}.py" in self._files:
            source = self._files[f"{BESIDE}/{name}.py"]
            if name != self._module and any(path.suffix == ".py" for path in _own_locations(name)):
                self._add(f"{PROJECT}/{name}.py", source)  # it wins here over any library of that name
            return [source]
        files = {
            f"{PROJECT}/{path.relative_to(location.parent).as_posix()}": path
            for location in _own_locations(name)
            for path in self._walk(location)
        }
        if not any(packed.endswith(".py") for packed in files) or any(packed.endswith(".so") for packed in files):
            return []  # a folder that only shares a library's name, or a build that suits only this machine
        for packed, path in files.items():
            if packed.endswith(".py") or _may_travel(path):
                self._add(packed, path.read_bytes())
            else:
                _log.warning("%s is large or holds a private key, so it is not sent to the workers.", path)
        return [self._files[packed] for packed in files if packed.endswith(".py")]

    def _walk(self, location: Path) -> Iterator[Path]:
        if location.is_file():
            yield location
        count = 0
        for base, folders, names in os.walk(location):
            folders[:] = [name for name in folders if self._holds_code(os.path.join(base, name))]
            count += len(names)
            self._check_size(count, location.name)
            yield from (path for name in names if name[0] != "." and (path := Path(base, name)).is_file())

    def _holds_code(self, folder: str) -> bool:
        hidden = os.path.basename(folder).startswith((".", "__pycache__"))
        return not hidden and folder != self._pipeline_root and not os.path.exists(os.path.join(folder, "pyvenv.cfg"))

    def _add(self, name: str, data: bytes) -> None:
        self._files[name] = data
        self._bytes += len(data)
        self._check_size(len(self._files), name.split("/")[1])

    def _check_size(self, files: int, culprit: str) -> None:
        if files > MAX_FILES or self._bytes > MAX_BYTES:
            raise ConfigError(
                f"With {culprit!r}, the code to send to the workers passes {MAX_FILES:,} files or {MAX_BYTES >> 20} "
                "MiB. Move data out of it, or install it as a library, here and in the image."
            )


def _may_travel(data_file: Path) -> bool:
    """The archive is kept in the run folder, where others can read it."""
    return data_file.stat().st_size <= _MAX_DATA_FILE_BYTES and b"PRIVATE KEY-----" not in data_file.read_bytes()


def _imports(source: bytes) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):  # the worker reports it, with a traceback
        for node in ast.walk(ast.parse(source)):
            yield from (name.partition(".")[0] for name in imported_names(node))


def _own_locations(name: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
    libraries = [*(sysconfig.get_path(key) for key in ("stdlib", "purelib", "platlib")), *site.getsitepackages()]
    paths = [Path(os.path.abspath(place)) for place in places]
    return [
        path
        for path in paths
        if not {"site-packages", "dist-packages"} & set(path.parts) and not any(map(path.is_relative_to, libraries))
    ]
