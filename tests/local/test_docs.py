"""The manual's examples run, its links lead somewhere, and its reference matches the code."""

import re
import textwrap
import types
from pathlib import Path

import pyarrow as pa
import pytest
import yaml
from pyarrow import parquet
from tfx import v1 as tfx

from tfx_k8s_trainer import TrainingArgs
from tfx_k8s_trainer._config import site
from tfx_k8s_trainer._config.args import parse
from tfx_k8s_trainer._config.resolve import resolve

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted(CHECKOUT.glob("docs/*.md"))]
SAVES_A_MODEL = """
from tfx_k8s_trainer import worker

def run_fn(fn_args):
    worker.report(loss=fn_args.hyperparameters["values"]["rate"] if fn_args.hyperparameters else 0)
    with open(fn_args.serving_model_dir, "w") as model:
        model.write("x")
"""


def blocks(language):
    return [
        pytest.param(textwrap.dedent(code), id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", page.read_text()), 1)
    ]


def is_excerpt(code):
    return any("".join(code.split()) in "".join(path.read_text().split()) for path in CHECKOUT.glob("examples/*.py"))


@pytest.mark.parametrize("code", [block for block in blocks("python") if "kfp.Client" not in block.values[0]])
def test_python_is_an_excerpt_of_a_tested_example_or_runs(code, tmp_path, monkeypatch):
    if is_excerpt(code):
        return
    monkeypatch.chdir(tmp_path)
    (tmp_path / "module.py").write_text(SAVES_A_MODEL)
    (tmp_path / "site.yaml").write_text("{backend: local, env: {CUDA_VISIBLE_DEVICES: ''}}")
    monkeypatch.setenv(site.VARIABLE, "site.yaml")
    parquet.write_table(pa.table({"fare": [1.5] * 600}), "trips.parquet")
    splits = {"split_names": '["train", "eval"]'}
    source = tfx.dsl.Importer("gs://ml/examples", tfx.types.standard_artifacts.Examples, properties=splits)
    if "compile_pipeline" not in code:
        source = tfx.dsl.Importer(str(tmp_path), tfx.types.standard_artifacts.Examples, properties=splits)
    given = {
        "module_file": "module.py",
        "example_gen": source.with_id("examples"),
        "examples": source.outputs["result"],
    }
    given["root"] = str(tmp_path)
    names = {**given, "__name__": "__main__"}
    exec(code, names)

    if "compile_pipeline" in names:
        assert "num_workers" in Path("churn.yaml").read_text()
    elif "trainer" in names:
        store = tfx.orchestration.metadata.sqlite_metadata_connection_config("metadata.db")
        steps = [source, *(names[name] for name in ("tuner", "trainer") if name in names)]
        tfx.orchestration.LocalDagRunner().run(tfx.dsl.Pipeline("docs", "root", store, steps))
        assert [path.read_text() for path in Path("root").glob("Trainer/model/*/Format-Serving")] == ["x"]
    elif "result" in names:
        assert Path(names["result"].run_dir, "report.html").exists()
    elif "run_fn" in names:
        names["run_fn"](types.SimpleNamespace(train_files=["trips.parquet"], eval_files=["trips.parquet"]))
    else:
        arguments = [value for name, value in names.items() if name not in given and name[0] != "_"]
        assert arguments
        for value in arguments:
            resolve(parse(value))


@pytest.mark.parametrize("code", blocks("yaml"))
def test_yaml_is_a_valid_site_file(code, tmp_path):
    (tmp_path / "site.yaml").write_text(code)
    assert resolve(site.read_file(str(tmp_path / "site.yaml"))).given().items() >= yaml.safe_load(code).items()


def test_the_reference_has_every_argument_with_its_default():
    table = (CHECKOUT / "docs/arguments.md").read_text().partition("| Argument |")[2].partition("\n\n")[0]
    documented = dict(re.findall(r"(?m)^\| `(\w+)` \| `?(.*?)`? \|", table))
    assert list(documented) == list(TrainingArgs.model_fields)
    special = {"unset": None, "{}": {}, "[]": []}
    assert dict(parse({name: special.get(text, text) for name, text in documented.items()})) == dict(TrainingArgs())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
