"""Zips the user's main file, the files beside it, and whichever of the user's own packages they import.

`run()` and the TFX components call it, and the workers read the archive from the run folder. Installed libraries are
left to the image.
"""

from __future__ import annotations

import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import io
import json
import logging
import os
import re
import site
import sysconfig
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tfx_k8s_trainer import _frameworks, _storage
from tfx_k8s_trainer._config.site import VARIABLE as SITE_VARIABLE
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._packaging import bundle, bundle_loader, imports
from tfx_k8s_trainer._protocol.job_spec import BESIDE, PROJECT, WORKING, Task

_log = logging.getLogger(__name__)
MAX_BYTES = 128 << 20
MAX_FILES = 20_000
_MAX_DATA_FILE_BYTES = 16 << 20
_MAX_NAMED_FILE_BYTES = 1 << 20


class Code(NamedTuple):
    archive: bytes
    digest: str
    imports: tuple[str, ...] = ()
    sets_variables: bool = False
    setters: tuple[str, ...] = ()
    files: tuple[tuple[str, str], ...] = ()  # each name in the archive that counts towards `digest`, and its own
    unreached_files: tuple[tuple[str, str], ...] = ()  # the same for the others, by their names beside the module

    def task(self, entry: str, data: object) -> Task:
        return Task(
            entry,
            json.dumps(data),
            self.imports,
            self.sets_variables,
            self.setters,
            log_level=logging.root.getEffectiveLevel(),
            unreached_files=tuple(name for name, _ in self.unreached_files),
        )


class Packer:
    """Raises OSError for a file that it cannot read."""

    def __init__(self, root: str, include: Iterable[str] = (), search_first: str | None = None) -> None:
        """`root` holds runs, and is left out if it lies within a package."""
        self._root, self._search_first = os.path.abspath(root), search_first
        self._files: dict[str, bytes] = {}
        self._fingerprints: dict[str, bytes] = {}
        self._modules: dict[str, bytes] = {}  # those that the entry can reach
        self._homes: dict[str, Path] = {}  # where the packed Python files lie on this machine
        self._include, self._bytes = include, 0

    def add_wheel(self, path: str) -> None:
        try:
            with zipfile.ZipFile(io.BytesIO(_storage.read(path))) as wheel:
                for name in wheel.namelist():
                    if not name.endswith("/") and ".dist-info/" not in name:
                        self.add(f"{BESIDE}/{name}", wheel.read(name))
        except zipfile.BadZipFile as error:
            raise OSError(f"{path}: {error}") from None

    def add_main_file(self, path: str) -> str:
        """Returns its module's name."""
        folder, _, name = _storage.absolute(path).rpartition("/")
        module = name.removesuffix(".py")
        self.add(f"{BESIDE}/{module}.py", _storage.read(path))
        if not _storage.is_uri(path):
            self._homes[f"{BESIDE}/{module}.py"] = Path(folder, name)
        for sibling in _storage.glob(_storage.join(folder, "*.py")):
            self.add(f"{BESIDE}/{sibling.rpartition('/')[2]}", _storage.read(sibling))
        return module

    def add(self, name: str, data: bytes, fingerprint: bytes | None = None) -> None:
        """`fingerprint` stands for data that differs each time it is made."""
        self._bytes += len(data) - len(self._files.get(name, b""))
        self._files[name], self._fingerprints[name] = data, data if fingerprint is None else fingerprint
        self._check_size(len(self._files), name.split("/")[1])

    def finish(self, framework: str, module: str, function: str, source: bytes | None = None) -> Code:
        """`source` stands in for a module that is not sent as a file."""
        first = module if f"{BESIDE}/{module}.py" in self._files else module.partition(".")[0]
        pending = [first] if source is None else sorted(imports.top_level_names(source))
        seen = {*pending, "__main__"}
        while pending:
            name = pending.pop()
            for text in self._sources_of(name, is_entry=name == first) if name != _OWN_PACKAGE else ():
                names = imports.top_level_names(text) - seen
                seen |= names
                pending += sorted(names)
        self._add_what_they_open()
        modules = self._modules if source is None else {**self._modules, module: source}
        setters = self._setters()
        prepares = imports.prepares_imports(modules.values(), has_other_setters=bool(setters))
        statements = imports.ahead(modules, module, function, only_leading=prepares)
        texts = "" if prepares else b"\n".join(modules.values()).decode(errors="replace")
        statements = _frameworks.load(framework).imports_ahead(statements, texts)
        sent = sorted({name.split("/")[1] for name in self._files} - {"cloudpickle"})
        listed = ", ".join([*sent[:10], *["..."] * (len(sent) > 10)])
        _log.info("Sending %d file(s), %.0f KB, to the workers: %s", len(self._files), self._bytes / 1000, listed)
        files, unreached_files = self._digests()
        digest = hashlib.sha256(json.dumps(files).encode()).hexdigest()
        return Code(self._zip(), digest, tuple(statements), prepares, setters, tuple(files), tuple(unreached_files))

    def _setters(self) -> tuple[str, ...]:
        """The modules that may change imports, among all that are sent: Hydra loads them without `import`."""
        sent = {_module_name(name.partition("/")[2]): it for name, it in self._files.items() if name.endswith(".py")}
        own = {name: source for name, source in sent.items() if name.partition(".")[0] != "cloudpickle"}
        return tuple(name for name, source in own.items() if imports.prepares_imports([source]))

    def _add_what_they_open(self) -> None:
        """Adds what `include` names, and the small nearby files and package metadata that the code mentions."""
        text = b"\n".join(self._modules.values())
        folders = {(name.partition("/")[0], home.parents[name.count("/") - 1]) for name, home in self._homes.items()}
        for given in self._include:
            location = Path(os.path.abspath(os.path.expanduser(given)))
            if not location.exists():
                raise ConfigError(f"include names {given}, and there is no {location}. Correct the path.")
            places = [(part, base) for part, base in (*folders, (WORKING, Path.cwd())) if location.is_relative_to(base)]
            for part, base in (
                {*places, (PROJECT, location.parent)}
                if location.is_dir() or location.suffix == ".py"
                else places or [(WORKING, location.parent)]
            ):
                for path in self._walk(location):
                    self._check_size(0, given, more=path.stat().st_size)
                    self.add(f"{part}/{path.relative_to(base).as_posix()}", path.read_bytes())
        for name in imports.file_names(text):
            for part, base in folders:
                path = base / name
                is_ours = str(path) == os.path.abspath(os.environ.get(SITE_VARIABLE, ""))
                if path.is_file() and not is_ours and _may_travel(path, _MAX_NAMED_FILE_BYTES):
                    self.add(f"{part}/{name}", path.read_bytes())
        if re.search(rb"importlib.metadata|importlib import metadata|pkg_resources", text):
            for each in importlib.metadata.distributions():
                if each.read_text("direct_url.json") or not each.read_text("RECORD"):  # from a folder of the user's
                    stem, about = (
                        f"{each.name.replace('-', '_')}-{each.version}",
                        f"Name: {each.name}\nVersion: {each.version}\n",
                    )
                    if each.name.encode() in text or each.name.replace("-", "_") in self._modules:
                        self.add(f"{PROJECT}/{stem}.dist-info/METADATA", about.encode())

    def _zip(self) -> bytes:
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, data in self._files.items():
                archive.writestr(name, data)
            archive.writestr(bundle_loader.DRIVER_FILE, bundle.build_driver_part())
        return content.getvalue()

    def _digests(self) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
        """Sets apart the Python files that only lie beside the code, such as the pipeline's, so those may change."""
        reached = {f"{BESIDE}/{module}.py" for module in self._modules}
        files, unreached_files = [], []
        for name, fingerprint in sorted(self._fingerprints.items()):
            digest = hashlib.sha256(fingerprint).hexdigest()
            if name.startswith(f"{BESIDE}/") and name.endswith(".py") and name not in reached:
                unreached_files.append((name.removeprefix(f"{BESIDE}/"), digest))
            else:
                files.append((name, digest))
        return files, unreached_files

    def _sources_of(self, name: str, is_entry: bool) -> Iterable[bytes]:
        """The Python files of a top-level module or package of the user's, which are added if need be."""
        if f"{BESIDE}/{name}.py" in self._files:
            source = self._modules[name] = self._files[f"{BESIDE}/{name}.py"]
            homes = [path for path in self._own_locations(name) if path.suffix == ".py"]
            self._homes.update({f"{BESIDE}/{name}.py": path for path in homes if path.read_bytes() == source})
            if homes and not is_entry:
                self.add(f"{PROJECT}/{name}.py", source)  # it wins here over any library of that name
            return [source]
        files = {
            path.relative_to(location.parent).as_posix(): path
            for location in self._own_locations(name)
            for path in self._walk(location)
        }
        if not any(packed.endswith(".py") for packed in files) or any(packed.endswith(".so") for packed in files):
            return []  # a folder that only shares a library's name, or a build that suits only this machine
        for packed, path in files.items():
            if packed.endswith(".py") or _may_travel(path, _MAX_DATA_FILE_BYTES):
                self.add(f"{PROJECT}/{packed}", path.read_bytes())
                self._homes[f"{PROJECT}/{packed}"] = path
            else:
                _log.warning("%s is large or holds a private key, so it is not sent to the workers.", path)
        found = {_module_name(packed): self._files[f"{PROJECT}/{packed}"] for packed in files if packed.endswith(".py")}
        self._modules.update(found)
        return found.values()

    def _own_locations(self, name: str) -> list[Path]:
        try:
            spec = importlib.machinery.PathFinder.find_spec(name, [self._search_first]) if self._search_first else None
            spec = spec or importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return []
        if spec is None:
            return []
        places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
        return [path for place in places if not _is_library(path := Path(os.path.abspath(place)))]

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
        return not hidden and folder != self._root and not os.path.exists(os.path.join(folder, "pyvenv.cfg"))

    def _check_size(self, files: int, culprit: str, more: int = 0) -> None:
        if files > MAX_FILES or self._bytes + more > MAX_BYTES:
            raise ConfigError(
                f"With {culprit!r}, the code to send to the workers passes {MAX_FILES:,} files or {MAX_BYTES >> 20} "
                "MiB. Move data out of it, or install it as a library, here and in the image."
            )


_OWN_PACKAGE = __name__.partition(".")[0]


def _module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _may_travel(data_file: Path, most: int) -> bool:
    """No large file and no private key: the archive is kept in the run folder, where others can read it."""
    return data_file.stat().st_size <= most and b"PRIVATE KEY-----" not in data_file.read_bytes()


def _is_library(path: Path) -> bool:
    libraries = [*(sysconfig.get_path(key) for key in ("stdlib", "purelib", "platlib")), *site.getsitepackages()]
    if {"site-packages", "dist-packages"} & set(path.parts) or any(map(path.is_relative_to, libraries)):
        return True
    listed = re.compile(rf"(?m)^{re.escape(path.name)}[/,]")  # as after `pip install --target`
    return any(listed.search(record.read_text(errors="replace")) for record in path.parent.glob("*.dist-info/RECORD"))
