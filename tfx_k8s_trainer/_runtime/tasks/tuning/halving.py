"""When a trial is stopped early. Pure. Lower values are better here.

At a quarter and at half of the way, it is stopped if its best value so far is worse than the median of the ended trials
that got as far. The whole way is the median of the completed trials' last steps.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence

from tfx_k8s_trainer._protocol.trials import TrialOutcome

_RUNGS = (0.25, 0.5)
_LEAST_PEERS = 3
_STORED_POINTS = 32
_HELD_POINTS = 4096


class Judge:
    def __init__(self, ended: Sequence[TrialOutcome], look_again: Callable[[], Sequence[TrialOutcome]]) -> None:
        """`look_again` may be slow, and is called once for each rung at most."""
        lengths = [outcome.step for outcome in ended if outcome.status == "completed" and outcome.step]
        self._length = statistics.median(lengths) if lengths else 0
        self._rungs, self._look_again = [share * self._length for share in _RUNGS], look_again
        self._lows: list[tuple[int, float]] = []

    def should_stop(self, step: int, value: float) -> bool:
        low = self._lows[-1][1] if self._lows else math.inf
        if value < low and math.isfinite(value):
            self._lows.append((step, low := value))
            if len(self._lows) > _HELD_POINTS:
                self._lows = list(self.lows(_HELD_POINTS // 2))
        passed, self._rungs = [it for it in self._rungs if it <= step], [it for it in self._rungs if it > step]
        if not passed or step >= self._length:
            return False
        peers = (outcome for outcome in self._look_again() if outcome.step is not None and outcome.step >= passed[-1])
        theirs = [min(so_far) for peer in peers if (so_far := [it for at, it in peer.lows if at <= step])]
        return len(theirs) >= _LEAST_PEERS and low > statistics.median(theirs)

    def lows(self, count: int = _STORED_POINTS) -> tuple[tuple[int, float], ...]:
        """The last of each of `count` equal stretches. What is left out makes a peer look worse, never better."""
        last = max(1, self._lows[-1][0] if self._lows else 0)
        return tuple({-(-step * count // last): (step, value) for step, value in self._lows}.values())
