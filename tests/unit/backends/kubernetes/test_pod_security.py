"""What a Job gives away, and with which rights its pods run."""

import base64
import dataclasses
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import plans, pods
from tfx_k8s_trainer import ConfigError
from tfx_k8s_trainer._backends.kubernetes import preflight
from tfx_k8s_trainer._backends.kubernetes.manifests import Manifests
from tfx_k8s_trainer._protocol import job_spec
from tfx_k8s_trainer._protocol.sharing import RunSharing


def made(plan, inherited=None):
    placement = dataclasses.replace(preflight.default_placement(plan, "ml"), inherited=inherited or {})
    return Manifests(plan, placement, "ab12")


def expand(value, known):
    """The kubelet's rule."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda match: "$" if match[0] == "$$" else known.get(match[1], match[0]), value
    )


def environment(variables, secrets):
    files = {secret["metadata"]["name"]: secret["data"] for secret in secrets}
    known = {}
    for variable in variables:
        if source := variable.get("valueFrom", {}).get("secretKeyRef"):
            known[variable["name"]] = base64.b64decode(files[source["name"]][source["key"]]).decode()
        elif "value" in variable:
            known[variable["name"]] = expand(variable["value"], known)
    return known


def test_no_value_is_in_the_job_wherever_it_was_given():
    def container(name):
        return {"name": name, "image": "i", "env": [{"name": "PLAIN", "value": f"hush-{name}$(HOME)hush"}]}

    template = {"spec": {"containers": [container("worker"), container("side")], "initContainers": [container("init")]}}
    plan = plans.plan(env={"NAME": "hush"}, pod_template=template, num_gpus_per_worker=1, num_workers=2, num_ps=1)
    manifests = made(plan, pods.in_worker(env=[{"name": "AWS_REGION", "value": "hush-inherited"}])["spec"])
    assert job_spec.GPU_PROBE in json.dumps(manifests.jobs())
    assert "hush" not in json.dumps([manifests.jobs(), manifests.pods(), manifests.services()])
    values, _ = manifests.secrets("token")
    assert values["metadata"]["name"] not in json.dumps(manifests.templates[0]["spec"]["volumes"])


@given(st.lists(st.sampled_from(["$", "$$", "(", ")", "$(GIVEN)", "$(UNSET)", "$(a b)", "GIVEN", "é"])).map("".join))
def test_a_container_gets_the_values_that_it_would_get_from_literals(text):
    plan = plans.plan(env={"GIVEN": text}, pod_template=pods.in_worker(env=[{"name": "DERIVED", "value": text}]))
    manifests = made(plan)
    known = environment(manifests.templates[0]["spec"]["containers"][0]["env"], manifests.secrets("token"))
    assert known["GIVEN"] == text
    assert known["DERIVED"] == expand(text, {"GIVEN": text})


def test_values_that_no_secret_could_hold_are_refused():
    large = {f"V{number}": str(number) * 120_000 for number in range(9)}
    with pytest.raises(ConfigError, match=r"env: its values take 1,080,000 bytes"):
        plans.plan(env=large)
    template = pods.in_worker(env=[{"name": name, "value": value} for name, value in large.items()])
    with pytest.raises(ConfigError, match=r"env and pod_template take 1,080,000 bytes"):
        made(plans.plan(pod_template=template)).secrets("token")


@pytest.mark.parametrize(
    ("args", "is_privileged"),
    [
        ({}, True),
        ({"framework": "jax"}, False),
        ({"framework": "pytorch"}, False),
        ({"framework": "jax", "privileged": True}, True),
    ],
)
def test_only_tensorflow_is_privileged_unasked_and_all_keep_the_images_user(args, is_privileged):
    spec = made(plans.plan(**args)).templates[0]["spec"]
    assert spec["containers"][0]["securityContext"] == {"privileged": is_privileged}
    assert "securityContext" not in spec


@pytest.mark.parametrize(("group", "groups"), [(2000, [44, 2000]), (44, [44]), (None, [44])])
def test_workers_join_the_callers_group_and_keep_their_own(group, groups):
    plan = plans.plan(pod_template={"spec": {"securityContext": {"supplementalGroups": [44]}}})
    plan = dataclasses.replace(plan, sharing=RunSharing(1000, 0o022, group))
    assert made(plan).templates[0]["spec"]["securityContext"] == {"supplementalGroups": groups}
