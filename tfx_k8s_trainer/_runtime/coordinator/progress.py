"""Keeps an attempt's steps and metrics from the ranks' `Progress` messages, in bounded memory."""

from __future__ import annotations

from tfx_k8s_trainer._protocol import messages
from tfx_k8s_trainer._protocol.group_status import Details, Pace, Steps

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
        self.latest, self._last = value, [(step, value)]
        if self._seen % self._stride == 0:
            self._points += self._last
            self._last = []
        self._seen += 1
        if len(self._points) > _MAX_POINTS:
            del self._points[1::2]
            self._stride *= 2

    def points(self) -> list[tuple[int, float]]:
        return self._points + self._last


class ProgressTracker:
    """Where several ranks report the same metric, the lowest rank's value counts."""

    def __init__(self) -> None:
        self.ranks: dict[int, Pace] = {}
        self.steps: Steps | None = None
        self.polls = 0
        self._counting_rank: int | None = None
        self._curves: dict[str, _Curve] = {}

    def add(self, news: messages.Progress, now: float) -> None:
        rank, step = news.pace.rank, news.pace.step
        self.ranks[rank], self.polls = news.pace, max(self.polls, news.polls)
        is_lowest = self._counting_rank is None or rank <= self._counting_rank
        if is_lowest and step is not None and news.first_step is not None:
            self._counting_rank = rank
            self.steps = Steps(news.first_step, now - news.first_age, step, now - news.last_age)
        for name in news.withdrawn:
            if name in self._curves and self._curves[name].rank == rank:
                del self._curves[name]
        for name, points in news.points:
            known = self._curves.get(name)
            if rank < known.rank if known else len(self._curves) < _MAX_CURVES:
                known = self._curves[name] = _Curve(rank)
            if known and known.rank == rank:
                for point in points:
                    known.add(*point)

    def count(self, news: messages.Tally, now: float) -> None:
        """In a search a step is an ended trial, whichever worker ran it."""
        if self.steps is None or news.done > self.steps.last:
            self.steps = (self.steps or Steps(news.done, now, 0, 0))._replace(last=news.done, last_at=now)
            for name, value in news.metrics:
                self._curves.setdefault(name, _Curve(0)).add(news.done, value)

    def metrics(self) -> tuple[tuple[str, float], ...]:
        return tuple((name, curve.latest) for name, curve in self._curves.items())

    def details(self) -> Details:
        curves = tuple((name, tuple(curve.points())) for name, curve in self._curves.items())
        return Details(tuple(sorted(self.ranks.values())), curves)
