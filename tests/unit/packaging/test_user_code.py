"""Which of the user's files are sent to the workers, and which libraries are imported ahead of them."""

import io
import subprocess
import sys
import zipfile

import pytest

from tfx_k8s_trainer import ConfigError
from tfx_k8s_trainer._packaging import user_code


@pytest.fixture
def project(tmp_path, monkeypatch):
    def write(files, framework="tensorflow"):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        packer = user_code.Packer(str(tmp_path / "acme/root"))
        return packer.finish(framework, packer.add_main_file(str(tmp_path / "train.py")), "run_fn")

    return write


def names_in(code):
    return {name for name in zipfile.ZipFile(io.BytesIO(code.archive)).namelist() if "/" in name}


def test_a_file_that_wins_over_a_library_here_does_so_in_the_worker(project, monkeypatch):
    monkeypatch.delitem(sys.modules, "sacrebleu", raising=False)  # a library that another test may have imported
    code = project({"train.py": "import sacrebleu, json, pytest", "sacrebleu.py": "", "unused.py": ""})
    assert names_in(code) == {"beside/train.py", "beside/sacrebleu.py", "beside/unused.py", "project/sacrebleu.py"}


def test_keys_large_files_and_the_pipeline_root_stay_behind(project, monkeypatch, caplog):
    monkeypatch.setattr(user_code, "_MAX_DATA_FILE_BYTES", 100)
    data = {"words.txt": "a", "account.json": "-----BEGIN PRIVATE KEY-----", "big.bin": "x" * 101, "root/model": "m"}
    code = project({"train.py": "import acme", "acme/__init__.py": "", **{f"acme/{k}": v for k, v in data.items()}})
    assert names_in(code) == {"beside/train.py", "project/acme/__init__.py", "project/acme/words.txt"}
    assert "account.json" in caplog.text
    assert "big.bin" in caplog.text


def test_too_much_code_is_refused(project, monkeypatch):
    monkeypatch.setattr(user_code, "MAX_FILES", 2)
    with pytest.raises(ConfigError, match="With 'acme'"):
        project({"train.py": "import acme", **{f"acme/{name}.py": "" for name in "abc"}})


LATE = """
from __future__ import annotations
import json
import helper

SIZE = 3

def unused():
    import tensorflow_transform

def build():
    import keras

def run_fn(fn_args):
    import tensorflow as tf
    if fn_args:
        import optional
    model = build()
"""


def test_imports_that_are_sure_to_run_go_ahead_of_the_users_code(project):
    code = project({"train.py": LATE, "helper.py": "from numpy import ones"})
    assert code.imports == ("import json", "from numpy import ones", "import tensorflow as tf", "import keras")


@pytest.mark.parametrize("setter", ["os.environ['A'] = '1'", "os.environ.setdefault('A', '1')", "sys.path.append('.')"])
def test_no_import_overtakes_code_that_could_change_it(project, setter):
    code = project({"train.py": LATE, "helper.py": f"import os, sys\n{setter}\nimport numpy"})
    assert (code.imports, code.sets_variables) == (("import json", "import os, sys"), True)


@pytest.mark.parametrize(("call", "ahead"), [("print", ("import numpy",)), ("__import__", ())])
def test_nor_one_that_the_code_may_import_by_its_name(project, call, ahead):
    files = {"train.py": f"def run_fn(_):\n {call}('backend')\n import numpy", "backend.py": "os.environ['A'] = '1'"}
    assert (project(files).imports, project(files).setters) == (ahead, ("backend",))


def test_only_code_that_can_run_names_the_work(project):
    files = {"train.py": "import helper", "helper.py": "RATE = 1", "pipeline.py": "memory = '4Gi'"}
    first = project(files).digest
    assert project(files | {"pipeline.py": "memory = '8Gi'"}).digest == first
    assert project(files | {"helper.py": "RATE = 2"}).digest != first


SESSION = """
import dataclasses, sys
from tfx_k8s_trainer._packaging import functions

@dataclasses.dataclass
class Net:
    rate: float = float(sys.argv[1])

def train(config):
    return Net(), config in {"a", "b", "c", "d"}

print(functions.pack(train, functions.Packer("."), "jax")[0].digest)
"""


def test_a_function_that_is_sent_by_value_names_the_same_work_in_every_process():
    digests = [subprocess.check_output([sys.executable, "-c", SESSION, rate]) for rate in ("1", "1", "2")]
    assert digests[0] == digests[1] != digests[2]
