"""Parses durations such as 90s or 1h30m, for the training arguments and for `worker.Checkpoints`."""

from __future__ import annotations

import math
import re

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|sec|min|s|m|h|d)\s*"
_LONGEST = 366 * 86400


def seconds(value: object) -> float:
    text = str(value).strip().lower()[:100]
    if re.fullmatch(rf"(?:{_PART})+", text):
        total = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))
    else:
        try:
            total = float(text)
        except ValueError:
            total = math.nan
    if not 0 < total <= _LONGEST:
        raise ValueError(f"{value!r} is not a duration above zero and within a year. Give seconds, or 90s, 10m or 2h")
    return total
