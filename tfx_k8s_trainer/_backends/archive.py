"""This package as a runnable zip, so that workers need not have it and never differ from the executor."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import io
import marshal
import zipfile
from pathlib import Path

from tfx_k8s_trainer._protocol.briefing import EXIT_UNFIT_IMAGE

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
_LOADED_BY_EVERY_WORKER = (
    "__init__.py", "_debug.py", "_durations.py", "_errors.py", "_import_hooks.py", "_storage.py",
    "_frameworks", "_protocol", "_runtime", "_tasks", "worker"
)  # fmt: skip
_LOADED_WITH_THE_API = ("__init__", "api", "options", "saves", "shelf")
_UNCHECKED_HASH = (1).to_bytes(4, "little")


@functools.cache
def build() -> bytes:
    """All but the command line, as a module file that also defines the pipeline imports the executor."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
        archive.writestr("__main__.py", _MAIN.format(EXIT_UNFIT_IMAGE))
        for path in sorted(set(_PACKAGE.rglob("*.py")) - set(_PACKAGE.glob("_cli/*.py"))):
            name, source = path.relative_to(_PACKAGE.parent).as_posix(), path.read_bytes()
            archive.writestr(name, source)
            if path.relative_to(_PACKAGE).parts[0] in _LOADED_BY_EVERY_WORKER and not _is_loaded_late(path):
                archive.writestr(f"{name}c", _bytecode(path, source))
    return content.getvalue()


def _is_loaded_late(path: Path) -> bool:
    folders = ("_input", "_checkpoints", "_callbacks", "tuning", "prediction")
    return path.parent.name in folders and path.stem not in _LOADED_WITH_THE_API


def _bytecode(path: Path, source: bytes) -> bytes:
    """zipimport caches none. It falls back on the source when the image has another Python."""
    code = importlib.machinery.SourceFileLoader(path.stem, str(path)).get_code(path.stem)
    return importlib.util.MAGIC_NUMBER + _UNCHECKED_HASH + importlib.util.source_hash(source) + marshal.dumps(code)
