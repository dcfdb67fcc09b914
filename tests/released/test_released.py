"""What users of the first release wrote and stored keeps working. tests/cluster runs its examples, under its Role."""

import json
from pathlib import Path

import yaml

from tests.released import surface
from tests.support import cli
from tfx_k8s_trainer import worker
from tfx_k8s_trainer._backends.kubernetes.preflight import permissions
from tfx_k8s_trainer._history import run_record

HERE = Path(__file__).parent
CHANGED_DEFAULTS = {"tfx_k8s_trainer.TrainingArgs": {"orphan_timeout": "None"}}  # each is in the changelog


def test_every_name_parameter_default_and_flag_is_still_there_and_new_parameters_are_optional():
    now = surface.describe()
    for name, released in json.loads((HERE / "surface.json").read_text()).items():
        assert (released | CHANGED_DEFAULTS.get(name, {})).items() <= now[name].items(), name
        assert [added for added in now[name].keys() - released if "required" in str(now[name][added])] == [], name


def test_the_context_still_unpacks_into_five():
    rank, world_size, local_rank, attempt, _ = worker.context()
    assert (rank, world_size, local_rank, attempt) == (0, 1, 0, 1)


def test_the_role_grants_all_that_a_run_needs():
    rules = yaml.safe_load((HERE / "role.yaml").read_text())["rules"]
    granted = {(verb, resource) for rule in rules for verb in rule["verbs"] for resource in rule["resources"]}
    assert {(verb, resource) for resource, verbs in permissions.NEEDED.items() for verb in verbs} <= granted


def test_a_version_1_record_opens_whole_in_report_and_logs():
    def is_kept(stored, read):
        if isinstance(stored, dict):
            return all(is_kept(value, read[key]) for key, value in stored.items())
        return (
            len(stored) == len(read) and all(map(is_kept, stored, read)) if isinstance(stored, list) else stored == read
        )

    path = HERE / "run" / "run.json"
    assert is_kept(json.loads(path.read_text()), json.loads(run_record.read(str(path)).encode()))
    page = cli.invoke("report", path, "--to", "-").stdout
    assert [
        text for text in ("succeeded", "the first attempt fails", "loss", "attempt 2, step 5") if text not in page
    ] == []
    assert cli.invoke("logs", path.parent, "--tail=1").stdout == "rank 0, attempt 2, step 5\n"
    assert "ValueError" in cli.invoke("logs", path.parent, "--attempt=1", "--rank=1").stdout
