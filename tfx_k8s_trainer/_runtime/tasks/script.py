"""The task of the `run` command: it runs a script as `python SCRIPT ARGS...` would."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

from tfx_k8s_trainer._runtime.tasks import Place


def load(data: dict[str, Any], place: Place) -> Callable[[], None]:
    def call() -> None:
        sys.argv[:] = [os.path.join(place.beside, data["script"]), *data["arguments"]]
        sys.path.insert(0, place.beside)
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as request:
            if request.code not in (None, 0):
                raise

    return call
