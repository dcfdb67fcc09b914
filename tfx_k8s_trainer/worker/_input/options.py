"""The arguments of `worker.batches`, checked."""

from __future__ import annotations

import importlib
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Union

Files = Union[str, "os.PathLike[str]", Iterable[Union[str, "os.PathLike[str]"]]]
Features = Union[Iterable[str], Mapping[str, Union[int, None]], None]


class Options(NamedTuple):
    patterns: list[str]
    batch_size: int
    widths: dict[str, int | None] | None
    lengths: bool
    shuffle: bool
    seed: int
    shuffle_bytes: int
    epochs: int | None
    start_step: int
    drop_remainder: bool
    prefetch: bool


def checked(
    files: Files,
    batch_size: int,
    *,
    features: Features,
    lengths: bool,
    shuffle: bool,
    seed: int,
    shuffle_buffer_mb: int,
    epochs: int | None,
    start_step: int,
    drop_remainder: bool,
    prefetch: bool,
) -> Options:
    patterns = [os.fspath(file) for file in ([files] if isinstance(files, (str, os.PathLike)) else files or [])]
    if not patterns:
        raise ValueError("worker.batches was given no files. Pass paths or patterns, such as fn_args.train_files.")
    return Options(
        patterns=patterns,
        batch_size=_whole("batch_size", batch_size, least=1),
        widths=_widths(features),
        lengths=lengths,
        shuffle=shuffle,
        seed=_whole("seed", seed, least=0),
        shuffle_bytes=_whole("shuffle_buffer_mb", shuffle_buffer_mb, least=1) << 20,
        epochs=None if epochs is None else _whole("epochs", epochs, least=0),
        start_step=_whole("start_step", start_step, least=0),
        drop_remainder=drop_remainder,
        prefetch=prefetch,
    )


def check_divides(batch_size: int, parts: int, what: str) -> None:
    if batch_size % parts:
        lower = batch_size - batch_size % parts
        choices = f"{lower} or {lower + parts}" if lower else f"{parts}"
        raise ValueError(
            f"batch_size is the global size, and {batch_size} rows do not divide among {parts} {what}. Use {choices}."
        )


def require(purpose: str, packages: dict[str, str]) -> None:
    """Names all that the image lacks at once. `packages` maps a module to the package that has it."""
    missing = []
    for module, package in packages.items():
        try:
            importlib.import_module(module)
        except ImportError as error:
            missing.append((package, error))
    if missing:
        names = " ".join(package for package, _ in missing)
        causes = "; ".join(str(error) for _, error in missing)
        raise ImportError(f"{purpose} needs more than the image has ({causes}). Add to it: pip install {names}")


def _widths(features: Features) -> dict[str, int | None] | None:
    if features is None:
        return None
    if not isinstance(features, Mapping):
        features = dict.fromkeys([features] if isinstance(features, str) else features)
    if not features:
        raise ValueError("features is empty. Name at least one, or leave it out to read them all.")
    return {
        name: None if width is None else _whole(f"The width of {name!r} in features", width, least=1)
        for name, width in features.items()
    }


def _whole(name: str, value: Any, least: int) -> int:
    try:
        number = int(value) if isinstance(value, str) or _is_whole_float(value) else operator.index(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a whole number, not {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number


def _is_whole_float(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()  # as numbers arrive from Kubeflow
