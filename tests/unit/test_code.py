"""What travels to the workers."""

import io
import sys
import zipfile

import pytest

from tfx_k8s_trainer import ConfigError
from tfx_k8s_trainer._tfx import code


@pytest.fixture
def project(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        packed = code.pack({"module_file": str(tmp_path / "train.py")}, pipeline_root=str(tmp_path / "acme/root"))
        return set(zipfile.ZipFile(io.BytesIO(packed.archive)).namelist())

    return write


def test_a_file_that_wins_over_a_library_here_does_so_in_the_worker(project, monkeypatch):
    monkeypatch.delitem(sys.modules, "sacrebleu", raising=False)  # a library that another test may have imported
    names = project({"train.py": "import sacrebleu, json, pytest", "sacrebleu.py": "", "unused.py": ""})
    assert names == {"beside/train.py", "beside/sacrebleu.py", "beside/unused.py", "project/sacrebleu.py"}


def test_keys_large_files_and_the_pipeline_root_stay_behind(project, monkeypatch, caplog):
    monkeypatch.setattr(code, "_MAX_DATA_FILE_BYTES", 100)
    data = {"words.txt": "a", "account.json": "-----BEGIN PRIVATE KEY-----", "big.bin": "x" * 101, "root/model": "m"}
    names = project({"train.py": "import acme", "acme/__init__.py": "", **{f"acme/{k}": v for k, v in data.items()}})
    assert names == {"beside/train.py", "project/acme/__init__.py", "project/acme/words.txt"}
    assert "account.json" in caplog.text
    assert "big.bin" in caplog.text


def test_too_much_code_is_refused(project, monkeypatch):
    monkeypatch.setattr(code, "MAX_FILES", 2)
    with pytest.raises(ConfigError, match="With 'acme'"):
        project({"train.py": "import acme", **{f"acme/{name}.py": "" for name in "abc"}})
