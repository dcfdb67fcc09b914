import math
import random

import pytest

from tfx_k8s_trainer._protocol.curves import Curve


def curve_of(values, size):
    curve = Curve(size)
    for step, value in enumerate(values):
        curve.add(step, value)
    return curve


def test_nothing_is_thinned_up_to_the_size():
    values = [1.0] * 1000
    assert curve_of(values, 1000).points() == list(enumerate(values))


@pytest.mark.parametrize("seed", range(20))
def test_the_ends_the_extremes_and_the_first_nan_stay_and_the_rest_is_spread_evenly(seed):
    chance = random.Random(seed)
    values = [chance.random() for _ in range(chance.randrange(200, 5000))]
    peak, trough, nan = chance.sample(range(2, len(values), 2), 3)
    values[peak] = 1e6
    values[trough] = -1e6
    values[nan - 1] = math.inf
    values[nan] = math.nan

    points = curve_of(values, 100).points()

    steps = [step for step, _ in points]
    assert {0, len(values) - 1, peak, trough, nan - 1, nan} <= set(steps)
    assert steps == sorted(set(steps))
    assert all(value is values[step] for step, value in points)
    assert len(points) <= 104
    assert {step * 10 // len(values) for step in steps} == set(range(10))
