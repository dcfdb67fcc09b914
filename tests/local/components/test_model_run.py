import shutil
from pathlib import Path

from tests.support import direct

MODULE = """
import pathlib

def run_fn(fn_args):
    pathlib.Path(fn_args.serving_model_dir).write_text("model")
    notes = pathlib.Path(fn_args.model_run_dir)
    (notes / "run-1").mkdir(parents=True)
    (notes / "run-1" / "log").write_text("kept")
    (notes / "latest").symlink_to("run-1")
    (notes / "run-1" / "again").symlink_to(notes / "run-1" / "log")
    (notes / "elsewhere").symlink_to("/no/such/file")
"""


def test_links_in_model_run_dir_reach_the_artifact_and_outlast_the_run_folder(tmp_path):
    for split in ("train", "eval"):
        (tmp_path / "examples" / f"Split-{split}").mkdir(parents=True)
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "module.py").write_text(MODULE)

    arguments = {"backend": "local", "framework": "jax"}
    _, model_run = direct.do(tmp_path, arguments, module_file=str(tmp_path / "code" / "module.py"))
    shutil.rmtree(tmp_path / "Trainer" / "runs")

    assert Path(model_run.uri, "latest", "again").read_text() == "kept"
    assert Path(model_run.uri, "elsewhere").readlink() == Path("/no/such/file")
