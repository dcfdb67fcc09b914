"""Which of the user's files are sent to the workers, and which libraries are imported ahead of them."""

import subprocess
import sys

import pytest

from tfx_k8s_trainer import ConfigError
from tfx_k8s_trainer._packaging import archive, user_code


@pytest.fixture
def project(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        packer = user_code.Packer(str(tmp_path / "acme/root"))
        return packer.pack(packer.add_main_file(str(tmp_path / "train.py")), "run_fn")

    return write


def names_in(code):
    return {name for name, _ in code.files} | {f"beside/{name}" for name, _ in code.unreached_files}


def test_a_file_that_wins_over_a_library_here_does_so_in_the_worker(project, monkeypatch):
    monkeypatch.delitem(sys.modules, "sacrebleu", raising=False)  # a library that another test may have imported
    code = project({"train.py": "import sacrebleu, json, pytest", "sacrebleu.py": "", "unused.py": ""})
    assert names_in(code) == {"beside/train.py", "beside/sacrebleu.py", "beside/unused.py", "project/sacrebleu.py"}


def test_keys_and_the_pipeline_root_stay_behind(project):
    data = {"words.txt": "a", "account.json": "-----BEGIN PRIVATE KEY-----", "root/model": "m"}
    code = project({"train.py": "import acme", "acme/__init__.py": "", **{f"acme/{k}": v for k, v in data.items()}})
    assert names_in(code) == {"beside/train.py", "project/acme/__init__.py", "project/acme/words.txt"}
    assert "Not sending acme/account.json" in code.listing


def test_too_much_code_is_refused(project, monkeypatch):
    monkeypatch.setattr(archive, "MAX_FILES", 2)
    with pytest.raises(ConfigError, match=r"With .*acme"):
        project({"train.py": "import acme", **{f"acme/{name}.py": "" for name in "abc"}})


def test_the_imports_that_lead_the_users_code_go_ahead_of_it(project):
    train = "import json, helper\ndef run_fn(fn_args):\n import keras\n print()\n import jax"
    code = project({"train.py": train, "helper.py": "from numpy import ones"})
    assert code.imports == ("import json", "from numpy import ones", "import keras")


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

print(functions.pack(train, functions.Packer("."))[0].digest)
"""


def test_a_function_that_is_sent_by_value_names_the_same_work_in_every_process():
    digests = [subprocess.check_output([sys.executable, "-c", SESSION, rate]) for rate in ("1", "1", "2")]
    assert digests[0] == digests[1] != digests[2]
