"""`predict` runs on each rank by itself, as its whole result is wanted there. So the chief may call it alone."""

from __future__ import annotations

import threading
from typing import Any

from tfx_k8s_trainer._frameworks.tensorflow.library import Library
from tfx_k8s_trainer._frameworks.tensorflow.patching import patch

_thread = threading.local()


def is_active() -> bool:
    return getattr(_thread, "depth", 0) > 0


def install_for(library: Library) -> None:
    @patch(library.keras.Model, "predict")
    def predict(stock: Any, *args: Any, **kwargs: Any) -> Any:
        _thread.depth = getattr(_thread, "depth", 0) + 1
        try:
            return stock(*args, **kwargs)
        finally:
            _thread.depth -= 1
