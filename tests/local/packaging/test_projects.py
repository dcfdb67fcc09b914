"""Code that works at home works on the workers."""

import logging
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import direct
from tests.support.functions import run
from tests.support.wheels import wheel
from tfx_k8s_trainer import ConfigError, TrainingError

LOCAL = {"backend": "local", "framework": "pytorch"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def train(tmp_path, **args):
    model, _ = direct.do(tmp_path / "root", LOCAL | args, module_file=str(tmp_path / "code/trainer_module.py"))
    return Path(model.uri, "Format-Serving").read_bytes()


def test_a_pickled_class_keeps_its_modules_name_and_information_is_logged(tmp_path, monkeypatch, caplog):
    source = """
import logging, pickle
class Net: weight = 3
def run_fn(fn_args):
    logging.getLogger(__name__).info("loaded the vocabulary")
    open(fn_args.serving_model_dir, "wb").write(pickle.dumps(Net()))
"""
    write(tmp_path / "code", {"trainer_module.py": source})
    monkeypatch.syspath_prepend(tmp_path / "code")
    caplog.set_level(logging.INFO)
    assert pickle.loads(train(tmp_path, env={"PYTHONPATH": str(tmp_path / "code")})).weight == 3
    assert "[rank 0] loaded the vocabulary" in caplog.text
    del sys.modules["trainer_module"]


def test_files_that_the_code_names_travel_and_others_need_include(tmp_path, monkeypatch, caplog):
    source = """
import importlib.metadata, pathlib
import acme, vendored
HERE = pathlib.Path(__file__).parent
def run_fn(fn_args):
    "Names credentials.json, 'credentials.json' and '.env'."
    words = [(HERE / "words.txt").read_text(), acme.VERSION, importlib.metadata.version("acme")]
    open(fn_args.serving_model_dir, "w").write(" ".join([*words, (HERE / f"tables/{1 + 1}.csv").read_text()]))
"""
    package = "import pathlib; VERSION = (pathlib.Path(__file__).parents[1] / 'VERSION').read_text()"
    write(
        tmp_path / "code",
        {"trainer_module.py": source, "words.txt": "a", "tables/2.csv": "b", "credentials.json": "", ".env": ""},
    )
    write(
        tmp_path / "src",
        {"acme/__init__.py": package, "VERSION": "1", "acme.egg-info/PKG-INFO": "Name: acme\nVersion: 2"},
    )
    write(tmp_path / "libs", {"vendored/__init__.py": "", "vendored-1.dist-info/RECORD": "vendored/__init__.py,,"})
    for folder in ("src", "libs"):
        monkeypatch.syspath_prepend(tmp_path / folder)
    with pytest.raises(TrainingError, match=r"(?s)tables/2\.csv.*name it in include"):
        train(tmp_path)
    assert train(tmp_path, include=[str(tmp_path / "code/tables")]) == b"a 1 2 b"
    sent = "VERSION, acme-2.dist-info/METADATA, acme/__init__.py, tables/2.csv, trainer_module.py, words.txt"
    assert f"to the workers: {sent}\n" in caplog.text
    assert "Not sending .env (looks like credentials), credentials.json (looks like credentials)." in caplog.text
    with pytest.raises(ConfigError, match="include names absent"):
        train(tmp_path, include="absent")


def test_a_signed_url_in_packages_is_left_in_no_file_that_others_can_read(tmp_path):
    def train():
        import extra

        return extra.NAME

    wheel(tmp_path / "index", "extra")
    url = f"{(tmp_path / 'index/extra-1-py3-none-any.whl').as_uri()}?sig=made-up-0451"
    assert run(tmp_path / "root", train, packages=[f"extra @ {url}"], env={"PIP_NO_INDEX": "1"}).value == "extra"
    holders = [path for path in (tmp_path / "root").rglob("*") if path.is_file() and b"-0451" in path.read_bytes()]
    assert {path.stat().st_mode & 0o777 for path in holders} == {0o600}


def test_packages_are_installed_once_until_they_are_rebuilt_and_a_failure_shows_pips_words(tmp_path):
    def train():
        import extra

        return extra.NAME, subprocess.check_output(
            [sys.executable, "-c", "import needed; print(needed.NAME)"], text=True
        )

    wheel(tmp_path / "index", "extra", requires=["needed", "numpy"]), wheel(tmp_path / "index", "needed")
    args = {"env": {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path / "index")}, "num_workers": 2}
    assert run(tmp_path, train, packages=["extra"], **args).value == ["extra", "needed\n"]
    assert run(tmp_path, train, packages="extra", **args).value[0] == "extra"
    assert len(list(tmp_path.glob(".tfx-k8s-trainer-cache/packages-1/*"))) == 1
    wheel(tmp_path / "index", "extra", requires=["needed"], source="NAME = 'rebuilt'")
    assert run(tmp_path, train, packages="extra", **args).value[0] == "rebuilt"
    with pytest.raises(TrainingError, match=r"(?s)cannot install packages.*No matching distribution found for absent"):
        run(tmp_path, train, packages=["absent"], **args | {"num_workers": 1})
