"""What follows from a job spec."""

import pytest

from tests.support import plans


def test_the_seed_belongs_to_the_run():
    job_spec = plans.job_spec(num_workers=2)
    assert job_spec._replace(launch="other", token="other").seed == job_spec.seed
    seeds = {job_spec._replace(name=f"trainer-{number:08x}").seed for number in range(100)}
    assert len(seeds) == 100
    assert all(0 <= seed < 2**31 for seed in seeds)


@pytest.mark.parametrize(
    ("args", "task", "expected"),
    [
        ({}, {}, True),
        ({"num_workers": 1, "processes_per_worker": 2}, {}, True),
        ({"num_workers": 1}, {}, False),
        ({"framework": "jax"}, {}, False),
        ({"num_ps": 1}, {}, False),
        ({"independent_ranks": True}, {}, False),
        ({}, {"joins_group": False}, False),
        ({}, {"runs_trials": True}, False),
    ],
)
def test_several_tensorflow_ranks_that_train_together_run_one_program(args, task, expected):
    job_spec = plans.job_spec(**{"framework": "tensorflow", "num_workers": 2, **args})
    assert job_spec._replace(task=job_spec.task._replace(**task)).runs_one_program is expected
