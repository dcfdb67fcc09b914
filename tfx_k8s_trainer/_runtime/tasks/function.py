"""The task that unpickles and calls the function that was given to `run`."""

from __future__ import annotations

import functools
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from tfx_k8s_trainer._protocol.causes import TaskError
from tfx_k8s_trainer._runtime.tasks import Place

PICKLE_FILE = "function.pickle"


def load(data: dict[str, Any], place: Place) -> Callable[[], object]:
    here = "{}.{}".format(*sys.version_info)
    if data["python"] not in (None, here):
        raise TaskError(
            "setup",
            f"has Python {here}, and the function is sent as bytecode of Python {data['python']}",
            f"Use an image with Python {data['python']}, or import the function from a module of its own.",
        )
    with open(os.path.join(place.beside, PICKLE_FILE), "rb") as file:
        return functools.partial(pickle.load(file), *data["arguments"])
