"""This package as a runnable zip, so that workers need not have it and never differ from the driver.

The bundle travels in a Secret, which holds 1 MiB. So it has only what a worker itself runs, compressed as one piece.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import io
import marshal
import zipfile
from collections.abc import Iterator
from pathlib import Path

from tfx_k8s_trainer import __version__
from tfx_k8s_trainer._packaging import bundle_loader
from tfx_k8s_trainer._protocol.job_spec import EXIT_UNFIT_IMAGE

_PACKAGE = Path(__file__).parent.parent
_MAIN = """\
import sys

if sys.version_info < (3, 9):
    sys.stderr.write("has Python %d.%d in its image, and needs 3.9 or newer" % sys.version_info[:2])
    sys.exit({})
if __name__ == "__main__":
    from tfx_k8s_trainer._runtime.main import main

    main()
"""
# What it takes to define a pipeline. A user's module file may do that too, in an image that lacks this package.
_SENT_WITH_THE_CODE = (
    "_backends",
    "_components",
    "_config",
    "_driver",
    "_history",
    "_kubeflow",
    "_packaging",
    "_tfx",
    "executor.py",
    "kubeflow.py",
)
_NEVER_IN_A_POD = (
    "__main__.py",
    "_backends/kubernetes",
    "_backends/local",
    "_backends/relay.py",
    "_cli",
    "_kubeflow/importer.py",
    "_kubeflow/messages.py",
    "_kubeflow/step.py",
    "_kubeflow/tfx_compiler.py",
)
# These also go as bytecode, which doubles their size and shortens each worker's start.
_LOADED_BY_EVERY_WORKER = (
    "__init__.py",
    "_debug.py",
    "_durations.py",
    "_errors.py",
    "_frameworks",
    "_import_hooks.py",
    "_protocol",
    "_runtime",
    "_storage",
    "_triton.py",
    "worker",
)
_LOADED_LATE = (
    "_frameworks/tensorflow",
    "_runtime/tasks/accelerators.py",
    "_runtime/tasks/all_reduce.py",
    "_runtime/tasks/cuda.py",
    "_runtime/tasks/meeting.py",
    "_runtime/tasks/prediction",
    "_runtime/tasks/probe.py",
    "_runtime/tasks/tuning",
    "worker/_callbacks",
    "worker/_checkpoints",
    "worker/_data",
)
_LOADED_WITH_THE_API = (
    "__init__",
    "api",
    "generators",
    "installation",
    "options",
    "patching",
    "positions",
    "program",
    "ranks",
    "saves",
    "series",
    "store",
    "tree",
)
_UNCHECKED_HASH = (1).to_bytes(4, "little")


@functools.cache
def build() -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=5) as archive:
        archive.writestr("__main__.py", _MAIN.format(EXIT_UNFIT_IMAGE))
        archive.writestr(f"{bundle_loader.PACKAGE}.py", (_PACKAGE / "_packaging/bundle_loader.py").read_bytes())
        archive.writestr(bundle_loader.VERSION_FILE, __version__)
        archive.writestr(bundle_loader.RUNTIME_FILE, _importable_zip(with_the_code=False))
    return content.getvalue()


@functools.cache
def build_driver_part() -> bytes:
    """The part of this package that goes in the code archive, through storage."""
    return _importable_zip(with_the_code=True)


def _importable_zip(with_the_code: bool) -> bytes:
    """Not compressed, so that the zip around it finds what its files share, above all a source and its bytecode."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path in _sources(with_the_code):
            name = path.relative_to(_PACKAGE.parent).as_posix()
            source = path.read_bytes()
            archive.writestr(name, source)
            if _is_among(path, _LOADED_BY_EVERY_WORKER) and not _is_loaded_late(path):
                archive.writestr(f"{name}c", _bytecode(path, source))
    return content.getvalue()


def _sources(with_the_code: bool) -> Iterator[Path]:
    for path in sorted(_PACKAGE.rglob("*.py")):
        if not _is_among(path, _NEVER_IN_A_POD) and _is_among(path, _SENT_WITH_THE_CODE) == with_the_code:
            yield path


def _is_among(path: Path, parts: tuple[str, ...]) -> bool:
    return f"{path}/".startswith(tuple(f"{_PACKAGE}/{part}/" for part in parts))


def _is_loaded_late(path: Path) -> bool:
    return _is_among(path, _LOADED_LATE) and path.stem not in _LOADED_WITH_THE_API


def _bytecode(path: Path, source: bytes) -> bytes:
    """zipimport caches none. It falls back on the source when the image has another Python."""
    code = importlib.machinery.SourceFileLoader(path.stem, str(path)).get_code(path.stem)
    return importlib.util.MAGIC_NUMBER + _UNCHECKED_HASH + importlib.util.source_hash(source) + marshal.dumps(code)
