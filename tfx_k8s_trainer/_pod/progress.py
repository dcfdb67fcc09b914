"""The group's steps and metrics, in bounded memory."""

from __future__ import annotations

from typing import Any

from tfx_k8s_trainer._pod.wire import Message

_MAX_POINTS = 1000
_MAX_CURVES = 100


class _Curve:
    """One rank's values of one metric. Each time it fills up, it keeps every other point."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.latest = 0.0
        self._points: list[tuple[int, float]] = []
        self._last: list[tuple[int, float]] = []
        self._stride = 1
        self._seen = 0

    def add(self, step: int, value: float) -> None:
        self._last = [(step, value)]
        if self._seen % self._stride == 0:
            self._points += self._last
            self._last = []
        self._seen += 1
        if len(self._points) > _MAX_POINTS:
            del self._points[1::2]
            self._stride *= 2

    def points(self) -> list[tuple[int, float]]:
        return self._points + self._last


class Progress:
    """Where several ranks report the same metric, the lowest rank's value counts."""

    def __init__(self) -> None:
        self.ranks: dict[int, dict[str, Any]] = {}
        self._curves: dict[str, _Curve] = {}

    def add(self, rank: int, message: Message) -> None:
        self.ranks[rank] = {"step": message["step"], "seconds_per_step": message["seconds_per_step"]}
        for name, value in message["metrics"].items():
            known = self._curves.get(name)
            if rank < known.rank if known else len(self._curves) < _MAX_CURVES:
                known = self._curves[name] = _Curve(rank)
            if known and known.rank == rank:
                known.latest = value
                for step, metrics in message["points"]:
                    if name in metrics:
                        known.add(step, metrics[name])

    def step_of(self, rank: int) -> int | None:
        step: int | None = self.ranks.get(rank, {}).get("step")
        return step

    @property
    def step(self) -> int | None:
        return next((step for step in map(self.step_of, sorted(self.ranks)) if step is not None), None)

    def metrics(self) -> dict[str, float]:
        return {name: curve.latest for name, curve in self._curves.items()}

    def curves(self) -> dict[str, list[tuple[int, float]]]:
        return {name: curve.points() for name, curve in self._curves.items()}
