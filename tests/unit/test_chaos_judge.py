"""Each check of the chaos judge passes a sound run, and catches what it is there for."""

import dataclasses
import json

import pytest

from benchmarks.chaos import defects, judge, run
from benchmarks.chaos.judge import Attempt, Blow, Entry, Evidence
from benchmarks.chaos.program import training as program
from benchmarks.chaos.schedule import BY_NAME, Fault, Scenario
from tfx_k8s_trainer._history.run_record import AttemptRecord

GOAL = 1000
TWIN = [Entry(step, 0, [step / 7]) for step in range(GOAL + 1)]
KILLED = {"outcome": "crashed", "cause": "rank 1 (pod p, node n) was killed by SIGKILL", "failed_rank": 1}
EVICTED = {"outcome": "preempted", "cause": "rank 1 (pod p, node n) was evicted", "failed_rank": 1}
RESIZED = {"outcome": "stopped", "reason": "resized", "members": [0, 2]}
SUCCEEDED = {"outcome": "succeeded"}


def blow(kind, at):
    return Blow(Fault(BY_NAME[kind], "training", 0, rank=1, length=0), at, at)


def attempt(started, ended, steps, fields):
    record = AttemptRecord(number=1, started=started, ended=ended, **{"members": [0, 1, 2], **fields})
    return Attempt(record, ended, [TWIN[step]._replace(time=started) for step in range(steps[0], steps[1] + 1)])


@pytest.fixture
def model(tmp_path):
    weights = TWIN[GOAL].weights
    (tmp_path / "weights.json").write_text(json.dumps(weights))
    for name in program.PARTS:
        (tmp_path / name).write_bytes(b"".join(program.chunks(weights, name)))
    return tmp_path


@pytest.fixture
def sound(model):
    """A kill loses the steps since the last save but one. An eviction loses none, and the group shrinks and grows."""
    attempts = [
        attempt(0, 10, (0, 900), KILLED),
        attempt(10.5, 20, (886, 925), EVICTED),
        attempt(25, 30, (925, 950), RESIZED),
        attempt(31, 40, (950, GOAL), SUCCEEDED),
    ]
    blows = [blow("kill-rank", 6), blow("evict", 19)]
    return Evidence(Scenario((), is_elastic=True), blows, attempts, "", GOAL, TWIN, [model])


def findings(evidence):
    return {name for name, check in judge.CHECKS.items() if list(check(evidence))}


def with_attempts(evidence, position, *attempts):
    """Those take the place of the one at this position."""
    changed = [*evidence.attempts[:position], *attempts, *evidence.attempts[position + 1 :]]
    return dataclasses.replace(evidence, attempts=changed)


def test_a_sound_run_passes(sound):
    assert findings(sound) == set()


def test_the_wrong_rank_is_blamed(sound):
    blamed = {**KILLED, "cause": "rank 2 (pod p, node n) was killed by SIGKILL", "failed_rank": 2}
    assert "wrong verdicts" in findings(with_attempts(sound, 0, attempt(0, 10, (0, 900), blamed)))


def test_one_kill_is_charged_as_two_crashes(sound):
    twice = [attempt(0, 7, (0, 900), KILLED), attempt(8, 10, (886, 887), KILLED)]
    assert findings(with_attempts(sound, 0, *twice)) == {"needless restarts"}


def test_more_resizes_than_lost_workers(sound):
    resizes = [attempt(25 + extra, 26 + extra, (925, 925), RESIZED) for extra in range(2)]
    assert findings(with_attempts(sound, 2, *resizes, sound.attempts[2])) == {"needless resizes"}


def test_a_group_that_is_not_elastic_shrinks(sound):
    assert findings(dataclasses.replace(sound, scenario=Scenario(()))) == {"needless resizes"}


@pytest.mark.parametrize("restored", [0, 885])
def test_a_restart_goes_back_too_far(sound, restored):
    assert findings(with_attempts(sound, 1, attempt(10.5, 20, (restored, 925), EVICTED))) == {"lost steps"}


def test_a_step_is_redone_after_an_eviction_or_a_resize(sound):
    assert findings(with_attempts(sound, 2, attempt(25, 30, (924, 950), RESIZED))) == {"lost steps"}
    assert findings(with_attempts(sound, 3, attempt(31, 40, (949, GOAL), SUCCEEDED))) == {"lost steps"}


def test_one_step_differs_from_the_twin_though_the_model_does_not(sound):
    sound.attempts[1].journal[3] = Entry(889, 11, [889 / 7 + 1e-8])
    assert findings(sound) == {"wrong weights"}


def test_the_model_is_of_another_step(sound):
    assert findings(dataclasses.replace(sound, goal=GOAL - 1)) == {"wrong models"}


@pytest.mark.parametrize("name", ["part-3", "weights.json"])
def test_a_file_of_the_model_is_empty_or_missing(sound, model, name):
    (model / name).write_bytes(b"")
    assert findings(sound) == {"wrong models"}
    (model / name).unlink()
    assert findings(sound) == {"wrong models"}


def test_each_finding_has_a_planted_defect():
    assert {defect.finding for defect in defects.DEFECTS} == set(run.FINDINGS)
