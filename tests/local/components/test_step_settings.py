"""What a step's settings do to TFX's cache and to ML Metadata, and what it leaves of the user's files."""

import json
from pathlib import Path

import pytest
from tfx import v1 as tfx
from tfx.types import Channel, standard_artifacts

from tests.support import direct, taxi
from tfx_k8s_trainer import BulkInferrer, ConfigError, Trainer, Tuner
from tfx_k8s_trainer._config import site
from tfx_k8s_trainer._config.args import parse
from tfx_k8s_trainer._tfx import cache_key

LOCAL = {"backend": "local", "framework": "jax"}
SECRET = "hunter2-hunter2"
MODULE = """
import os, pathlib

def run_fn(fn_args):
    pathlib.Path(fn_args.serving_model_dir).write_text(os.environ.get("RATE", "unset"))
    os.makedirs(fn_args.model_run_dir, exist_ok=True)
    for name in ("report.html", "run.json"):
        pathlib.Path(fn_args.model_run_dir, name).write_text("the user's")
"""


@pytest.fixture
def module(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/module.py").write_text(MODULE)
    return str(tmp_path / "code/module.py")


@pytest.fixture
def set_site(tmp_path, monkeypatch):
    monkeypatch.setenv(site.VARIABLE, str(tmp_path / "site.yaml"))
    return lambda **settings: (tmp_path / "site.yaml").write_text(json.dumps(settings))


def test_a_change_to_the_site_files_variables_trains_again_and_one_of_placement_does_not(tmp_path, module, set_site):
    (tmp_path / "rows").mkdir()
    splits = {"split_names": '["train", "eval"]'}
    rows = tfx.dsl.Importer(str(tmp_path / "rows"), standard_artifacts.Examples, properties=splits)
    trainer = Trainer(examples=rows.outputs["result"], module_file=module, training_args=LOCAL)

    def run(**settings):
        set_site(**settings)
        taxi.run(tmp_path, [rows, trainer])
        return Path(taxi.latest(tmp_path, "Model").uri, "Format-Serving")

    first = run(env={"RATE": "0.1", "PGPASSWORD": SECRET})
    assert run(env={"RATE": "0.1", "PGPASSWORD": SECRET}, memory_per_worker="2Gi") == first
    second = run(env={"RATE": "0.2", "PGPASSWORD": SECRET})
    assert (first.read_text(), second.read_text()) == ("0.1", "0.2")
    stored = (tmp_path / "metadata.db").read_bytes()
    assert cache_key.PROPERTY.encode() in stored
    assert SECRET.encode() not in stored


def test_an_edit_of_a_package_that_the_module_imports_trains_again(tmp_path, module, monkeypatch):
    package = tmp_path / "src/own_rates/__init__.py"
    package.parent.mkdir(parents=True)
    package.touch()
    monkeypatch.syspath_prepend(tmp_path / "src")
    Path(module).write_text(MODULE.replace('os.environ.get("RATE", "unset")', "own_rates.RATE") + "import own_rates")
    (tmp_path / "rows").mkdir()
    splits = {"split_names": '["train", "eval"]'}
    rows = tfx.dsl.Importer(str(tmp_path / "rows"), standard_artifacts.Examples, properties=splits)
    trainer = Trainer(examples=rows.outputs["result"], module_file=module, training_args=LOCAL)

    def run(rate):
        package.write_text(f"RATE = {rate!r}")
        taxi.run(tmp_path, [rows, trainer])
        return Path(taxi.latest(tmp_path, "Model").uri, "Format-Serving")

    first = run("0.1")
    assert run("0.1") == first
    second = run("0.2")
    assert (first.read_text(), second.read_text()) == ("0.1", "0.2")


@pytest.mark.parametrize("name", ["run_fn", "tuner_fn", "module_path", "baseline_module_file"])
def test_a_package_is_in_the_key_however_the_module_is_named(tmp_path, monkeypatch, name):
    (tmp_path / "own_entry.py").write_text("import own_sizes")
    (tmp_path / "own_sizes").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    value = {"module_path": "own_entry", "baseline_module_file": str(tmp_path / "own_entry.py")}.get(
        name, "own_entry.f"
    )

    def key(size):
        (tmp_path / "own_sizes/__init__.py").write_text(f"SIZE = {size}")
        return cache_key.digest(parse({}), str(tmp_path / "root"), "Step", {name: value})

    assert key(1) == key(1) != key(2)


def test_all_that_changes_the_result_is_in_the_key_unless_the_component_sets_it_itself(tmp_path, set_site):
    def key(own=(), **settings):
        set_site(**settings)
        return cache_key.digest(parse(dict(own)), str(tmp_path / "project/root"), "Trainer", {})

    assert key(namespace="ml", num_workers=4) is None
    assert key({"image": "mine", "env": {"A": "1"}}, image="theirs", env={"A": "2"}) is None
    (tmp_path / "words").write_text("cash")
    keys = [key(image="a"), key(image="b"), key(packages=["six"]), key({"include": [str(tmp_path / "words")]})]
    keys += [key(pod_template={"spec": {"containers": [{"name": "worker", "env": [{"name": "A", "value": "1"}]}]}})]
    (tmp_path / "words").write_text("card")
    keys += [key({"include": [str(tmp_path / "words")]})]
    assert len(set(keys) - {None}) == len(keys)

    project = {"include": [str(tmp_path / "project")]}
    (tmp_path / "project/root").mkdir(parents=True)
    before = key(project)
    (tmp_path / "project/root/model").write_text("what the pipeline writes is not sent")
    assert key(project) == before
    (tmp_path / "project/.zarray").write_text("a hidden file is")
    assert key(project) != before


@pytest.mark.parametrize(
    "args",
    [
        {"env": {"HF_TOKEN": SECRET}},
        {"env": {"PIP_INDEX_URL": f"https://me:{SECRET}@example.com/simple"}},
        {"packages": [f"acme @ https://example.com/acme-1.0-py3-none-any.whl?sig={SECRET}"]},
        {"pod_template": {"spec": {"initContainers": [{"name": "a", "env": [{"name": "API_KEY", "value": SECRET}]}]}}},
    ],
)
def test_a_secret_in_a_steps_arguments_is_refused_and_not_repeated(tmp_path, module, args):
    given = {"examples": Channel(type=standard_artifacts.Examples), "module_file": module}
    as_default = tfx.dsl.experimental.RuntimeParameter("args", str, json.dumps(args))
    for define in (
        lambda: Trainer(**given, training_args=args),
        lambda: Trainer(**given, training_args=as_default),
        lambda: Tuner(**given, training_args=args),
        lambda: BulkInferrer(**given, model=Channel(type=standard_artifacts.Model), training_args=args),
        lambda: direct.do(tmp_path, {**LOCAL, **args}, module_file=module),
    ):
        with pytest.raises(ConfigError, match=r"ML Metadata.*site file") as caught:
            define()
        assert SECRET not in str(caught.value)


def test_a_reference_to_a_secret_and_a_variable_that_only_sounds_like_one_are_taken(module):
    env = {"HF_TOKEN": {"secretKeyRef": {"name": "keys", "key": "hf"}}, "PAD_TOKEN_ID": "50256", "LABEL_KEY": "tips"}
    args = {"env": env, "packages": ["tokenizers==0.21.0", "acme @ git+ssh://git@example.com/acme.git@v1"]}
    node = Trainer(examples=Channel(type=standard_artifacts.Examples), module_file=module, training_args=args)
    assert "50256" in node.exec_properties["custom_config"]


def test_the_users_own_report_and_record_are_kept_beside_ours(tmp_path, module):
    _, model_run = direct.do(tmp_path, LOCAL, module_file=module)
    assert [Path(model_run.uri, name).read_text() for name in ("report.html", "run.json")] == ["the user's"] * 2
    assert json.loads(Path(model_run.uri, "tfx-k8s-trainer/run.json").read_text())["status"] == "succeeded"
    assert "succeeded" in Path(model_run.uri, "tfx-k8s-trainer/report.html").read_text()
