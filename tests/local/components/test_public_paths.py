"""TFX writes class paths into compiled pipelines and ML Metadata. They must stay valid when private code moves."""

import re

import pytest
import tensorflow_model_analysis as tfma
from tfx import v1 as tfx
from tfx.dsl.compiler import compiler
from tfx.utils import import_utils

import tfx_k8s_trainer
from tfx_k8s_trainer.kubeflow import compile_pipeline

EXECUTORS = {
    "Trainer": "tfx_k8s_trainer.executor.GenericExecutor",
    "Tuner": "tfx_k8s_trainer.executor.TunerExecutor",
    "Evaluator": "tfx_k8s_trainer.executor.EvaluatorExecutor",
    "BulkInferrer": "tfx_k8s_trainer.executor.BulkInferrerExecutor",
}


@pytest.fixture
def pipeline(tmp_path, monkeypatch):
    monkeypatch.setenv("UNSUPPORTED_DO_NOT_PACKAGE_USER_MODULES", "1")  # a wheel for each step takes seconds
    importer = tfx.dsl.Importer(str(tmp_path), tfx.types.standard_artifacts.Examples).with_id("Importer")
    common = {"examples": importer.outputs["result"], "module_file": "module.py"}
    trainer = tfx_k8s_trainer.Trainer(**common)
    model = trainer.outputs["model"]
    config = tfma.EvalConfig(model_specs=[tfma.ModelSpec(label_key="label")])
    components = [
        importer,
        trainer,
        tfx_k8s_trainer.Tuner(**common),
        tfx_k8s_trainer.Evaluator(**common, model=model, eval_config=config),
        tfx_k8s_trainer.BulkInferrer(**common, model=model),
    ]
    return tfx.dsl.Pipeline("paths", str(tmp_path), components=components)


def our_paths(text):
    return set(re.findall(r"tfx_k8s_trainer\.[\w.]+", text))


def test_ml_metadata_and_the_cache_key_get_public_paths(pipeline):
    compiled = compiler.Compiler().compile(pipeline)
    types = {f"tfx_k8s_trainer.{name}" for name in EXECUTORS}
    assert our_paths(str(compiled)) == {*types, *EXECUTORS.values()}


def test_a_file_for_kubeflow_names_only_public_modules(pipeline, tmp_path):
    path = tmp_path / "pipeline.yaml"
    compile_pipeline(pipeline, path, image="steps:1", claims={str(tmp_path): "claim"})
    assert our_paths(path.read_text()) == {"tfx_k8s_trainer.kubeflow", *EXECUTORS.values()}


@pytest.mark.parametrize(("name", "path"), EXECUTORS.items())
def test_tfx_finds_each_executor_by_its_path(name, path):
    component = getattr(tfx_k8s_trainer, name)
    assert import_utils.import_class_by_path(path) is component.EXECUTOR_SPEC.executor_class
