"""The adapter, run in this process on what open-source KFP would hand it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tfx import v1 as tfx
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.orchestration.data_types import RuntimeParameter
from tfx.orchestration.kubeflow.v2.container import kubeflow_v2_run_executor
from tfx.types.standard_artifacts import Examples, Model

from tests.support.kubeflow.servers import OpenSource
from tfx_k8s_trainer import ConfigError, Trainer
from tfx_k8s_trainer._kubeflow import step as adapter
from tfx_k8s_trainer.kubeflow import compile_pipeline

PROPERTIES = {"layers": [8.0, 4.0], "options": {"list": "kept"}, "note": "naïve $HOME"}
COUNTS_ITS_CALLS = """
def run_fn(fn_args):
    with open({calls!r}, "a") as calls, open(fn_args.serving_model_dir, "w") as model:
        calls.write("x")
        model.write("trained")
"""


@tfx.dsl.components.component
def Produce(model: OutputArtifact[Model], size: Parameter[int]):  # noqa: N802
    Path(model.uri, "a", "b").mkdir(parents=True)
    Path(model.uri, "a", "b", "size").write_text(repr(size))
    for name, value in {**PROPERTIES, "nothing": None}.items():
        model.mlmd_artifact.custom_properties[name].Clear()
        if value is not None:
            model.set_json_value_custom_property(name, value)


@tfx.dsl.components.component
def Consume(model: InputArtifact[Model], seen: OutputArtifact[Examples]):  # noqa: N802
    found = {name: model.get_json_value_custom_property(name) for name in PROPERTIES}
    found.update(type=model.type_name, size=Path(model.uri, "a", "b", "size").read_text())
    Path(seen.uri, "seen.json").write_text(json.dumps(found))


@tfx.dsl.components.component
def Look(model: InputArtifact[Model], seen: OutputArtifact[Examples]):  # noqa: N802
    size = Path(model.uri, "a", "b", "size").read_text()
    Path(seen.uri, "seen").write_text(f"{size} {model.get_string_custom_property('note')}")


@pytest.fixture
def serve(tmp_path):
    def start(*nodes, **parameters):
        pipeline = tfx.dsl.Pipeline(
            "small", str(tmp_path / "root"), components=list(nodes), beam_pipeline_args=["--runner=FnApiRunner"]
        )
        compile_pipeline(pipeline, tmp_path / "out.yaml", image="steps:1", claims={str(tmp_path): "ml"})
        return OpenSource(tmp_path / "out.yaml", scratch=tmp_path / "minio", **parameters)

    return start


@pytest.fixture
def server(serve):
    produce = Produce(size=RuntimeParameter("size", int, 1))
    return serve(produce, Consume(model=produce.outputs["model"]), size=7)


def run(server, step):
    adapter.main(step.argv()[3:])
    server.record(step, json.loads(Path(step.output_file).read_text()))


def run_without_adapter(step):
    kubeflow_v2_run_executor.main(
        kubeflow_v2_run_executor._parse_flags(step.argv()[len(step.container["command"]) - 1 :])
    )


def test_types_parameters_nested_folders_and_properties_pass_from_step_to_step(server):
    for name in ("Produce", "Consume"):
        run(server, server.prepare(name))
    seen = json.loads((server.location("Consume", "seen") / "seen.json").read_text())
    assert seen == {**PROPERTIES, "type": "Model", "size": "7"}


def test_tfx_alone_fails_on_the_log_output_and_on_an_untyped_input(server):
    with pytest.raises(ImportError, match="system"):
        run_without_adapter(server.prepare("Produce"))
    run(server, server.prepare("Produce"))
    with pytest.raises(AttributeError, match="NoneType"):
        run_without_adapter(server.prepare("Consume"))


def test_a_retry_starts_on_empty_outputs_in_the_same_place_and_a_new_execution_elsewhere(server):
    step = server.prepare("Produce")
    run(server, step)
    model = server.location("Produce", "model")
    (model / "half-written").touch()
    (model.parent / "checkpoint").touch()
    run(server, step)
    assert server.location("Produce", "model") == model
    assert [path.name for path in model.iterdir()] == ["a"]
    assert (model.parent / "checkpoint").exists()
    run(server, server.prepare("Produce"))
    assert server.location("Produce", "model").parent != model.parent


def test_example_gen_finds_the_newest_span_though_the_server_skips_its_hook(serve, tmp_path):
    for span in (1, 2):
        (tmp_path / f"day-{span}").mkdir()
        (tmp_path / f"day-{span}" / "rows.csv").write_text("x\n" + "".join(f"{row}\n" for row in range(20)))
    days = tfx.proto.Input(splits=[tfx.proto.Input.Split(name="all", pattern="day-{SPAN}/*")])
    server = serve(tfx.components.CsvExampleGen(input_base=str(tmp_path), input_config=days))
    run(server, server.prepare("CsvExampleGen"))
    metadata = server.metadata("CsvExampleGen", "examples")
    assert (metadata["custom:span"], metadata["split_names"]) == (2, '["train", "eval"]')
    assert list(server.location("CsvExampleGen", "examples").glob("Split-train/*.gz"))


def run_importer(server):
    step = server.prepare("Importer")
    subprocess.run([sys.executable, *step.argv()[1:]], check=True)
    server.record(step, json.loads(Path(step.output_file).read_text()))


def test_an_importer_passes_on_only_where_the_files_are(serve, tmp_path, capfd):
    (tmp_path / "model/a/b").mkdir(parents=True)
    (tmp_path / "model/a/b/size").write_text("imported")

    def start(**parameters):
        source = tfx.dsl.Importer(
            RuntimeParameter("uri", str, str(tmp_path / "model")), Model, custom_properties={"note": "1e-3"}
        )
        return serve(source, Look(model=source.outputs["result"]), **parameters)

    server = start()
    run_importer(server)
    step = server.prepare("Look")
    (handed,) = step.message["inputs"]["artifacts"]["model"]["artifacts"]
    assert handed["uri"].startswith("minio://")  # what the launcher downloads; nothing is stored there
    run(server, step)
    assert (server.location("Look", "seen") / "seen").read_text() == "imported 1e-3"
    with pytest.raises(subprocess.CalledProcessError):
        run_importer(start(uri="s3://bucket/model"))
    assert "There is nothing to import at 's3://bucket/model'" in capfd.readouterr().err


def test_the_retry_of_a_trainer_that_has_its_result_only_publishes_it(serve, tmp_path):
    (tmp_path / "module.py").write_text(COUNTS_ITS_CALLS.format(calls=str(tmp_path / "calls")))
    source = tfx.dsl.Importer(str(tmp_path), Examples, properties={"split_names": '["train", "eval"]'})
    arguments = {"backend": "local", "num_workers": 1, "framework": "jax"}
    trainer = Trainer(
        examples=source.outputs["result"], module_file=str(tmp_path / "module.py"), training_args=arguments
    )
    server = serve(source, trainer)
    run_importer(server)
    step = server.prepare("Trainer")
    for _ in range(2):
        run(server, step)
        assert (server.location("Trainer", "model") / "Format-Serving").read_text() == "trained"
    assert (tmp_path / "calls").read_text() == "x"


def test_a_module_left_on_the_machine_that_compiled_is_explained(serve, tmp_path):
    (tmp_path / "module.py").write_text("def run_fn(fn_args): ...")
    produce = Produce(size=1)
    consume = Consume(model=produce.outputs["model"])
    server = serve(produce, consume, Trainer(examples=consume.outputs["seen"], module_file=str(tmp_path / "module.py")))
    for name in ("Produce", "Consume"):
        run(server, server.prepare(name))
    shutil.rmtree(tmp_path / "root" / "_wheels")
    with pytest.raises(ConfigError, match="compile where the pipeline root is mounted"):
        run(server, server.prepare("Trainer"))
