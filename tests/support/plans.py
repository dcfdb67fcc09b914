"""Plans and job specs for tests that need no TFX."""

from tfx_k8s_trainer._backends.plan import Plan
from tfx_k8s_trainer._config.args import parse
from tfx_k8s_trainer._config.resolve import resolve
from tfx_k8s_trainer._protocol.job_spec import Task


def plan(name="taxi-1234abcd", custom_config="null", **args):
    task = Task("trainer", custom_config)
    return Plan(name, resolve(parse(args)), task, f"/data/Trainer/runs/{name}")


def job_spec(placement=None, **args):
    made = plan(**args)
    ports = tuple(range(2222, 2222 + made.ranks_per_worker))
    defaults = {"hosts": tuple(f"host-{i}" for i in range(made.size)), "ports": ports, "coordinator_port": 2221}
    return made.job_spec("ab12", "token", **{**defaults, **(placement or {})})
