"""Single values as people write them."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterable
from decimal import Decimal

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(rf"({_NUMBER})\s*(ms|sec|min|s|m|h|d)\s*")
_LONGEST_DURATION = 366 * 86400
_QUANTITY = re.compile(rf"({_NUMBER}(?:[eE][-+]?\d{{1,2}})?)\s*([A-Za-z]*)")
_SCALES = {"n": Decimal("1e-9"), "u": Decimal("1e-6"), "m": Decimal("1e-3"), "": Decimal(1)}
_SCALES |= {unit: Decimal(1000) ** power for power, unit in enumerate("kMGTPE", 1)}
_SCALES |= {f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)}
_MEMORY_UNITS = {unit.lower(): unit for unit, scale in _SCALES.items() if scale >= 1}


def seconds(value: object) -> float:
    text = str(value).strip().lower()[:100]
    if re.fullmatch(rf"(?:{_DURATION_PART.pattern})+", text):
        total = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))
    else:
        try:
            total = float(text)
        except ValueError:
            total = math.nan
    if not 0 < total <= _LONGEST_DURATION:
        raise ValueError(f"{value!r} is not a duration above zero and within a year. Give seconds, or 90s, 10m or 2h")
    return total


def describe_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def quantity(text: str) -> Decimal:
    """The number that a Kubernetes quantity stands for."""
    match = _QUANTITY.fullmatch(text)
    if not match or match[2] not in _SCALES:
        raise ValueError(f"{text!r} is not a Kubernetes quantity")
    return Decimal(match[1]) * _SCALES[match[2]]


def cpus(value: object) -> str:
    match = _QUANTITY.fullmatch(str(value).strip())
    if not match or match[2] not in ("", "m") or quantity(match[1] + match[2]) < _SCALES["m"]:
        raise ValueError(f"{value!r} is not a number of CPUs. Write it like 4, 0.5 or 500m")
    return match[1] + match[2]


def memory(value: object) -> str:
    match = _QUANTITY.fullmatch(str(value).strip())
    # To Kubernetes a lone "m" is a thousandth of a byte, which nobody means.
    unit = _MEMORY_UNITS.get(match[2].lower().removesuffix("b")) if match and match[2] != "m" else None
    if not match or unit is None or quantity(match[1] + unit) < _SCALES["M"]:
        raise ValueError(f"{value!r} is not an amount of memory. Write it with a unit, like 512Mi or 16Gi")
    return match[1] + unit


def choice(value: object, choices: Iterable[str]) -> str:
    text, known = str(value).strip().lower(), list(choices)
    if text not in known:
        raise ValueError(f"{value!r} is not one of {', '.join(known)}{suggestion(text, known)}")
    return text


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, to follow another; empty if none is near."""
    names = list(known)
    word = word.lower()[:100]
    near = difflib.get_close_matches(word, names, n=1) or [name for name in names if len(word) > 2 and word in name]
    return f". Did you mean {near[0]!r}?" if near else ""


def kubernetes_name(value: object) -> str:
    text = str(value).strip()
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", text):
        raise ValueError(f"{value!r} is not a Kubernetes name. Use lower-case letters, digits and '-'")
    return text


def word(value: object) -> str:
    text = str(value).strip()
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]{1,512}", text):
        raise ValueError(f"{value!r} must be text without spaces")
    return text
