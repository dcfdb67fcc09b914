"""The limits of the code archive, credentials on every route into it, and the absolute paths that it serves."""

import io
import json
import zipfile

import pytest

from tfx_k8s_trainer import ConfigError
from tfx_k8s_trainer._packaging import archive
from tfx_k8s_trainer._packaging.user_code import Packer
from tfx_k8s_trainer._runtime.shared import code_archive

SECRET = "made-up-secret-0451"


@pytest.fixture
def pack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def pack(files, include=(), wheel=None):
        for name, text in {"train.py": "", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        packer = Packer("root", include, search_first=str(tmp_path))
        if wheel:
            packer.add_wheel(wheel)
        return packer.pack(packer.add_main_file("train.py"), "main")

    return pack


def contents(code):
    opened = zipfile.ZipFile(io.BytesIO(code.archive))
    return {name: opened.read(name) for name in opened.namelist() if "/" in name}


def test_include_reaches_the_documented_bytes_and_no_more(pack, tmp_path):
    (tmp_path / "data").mkdir()
    with open(tmp_path / "data/table", "wb") as file:
        file.truncate(128 << 20)
    assert sum(map(len, contents(pack({}, ["data"])).values())) == 128 << 20
    with pytest.raises(ConfigError, match=r"data/table.*128 MiB"):
        pack({"train.py": "#"}, ["data"])


def test_a_file_counts_once_towards_the_limit_of_files(pack, monkeypatch):
    monkeypatch.setattr(archive, "MAX_FILES", 20)
    code = pack({f"data/{number}.txt": "" for number in range(19)}, ["data"])
    assert len(contents(code)) == 20
    assert "data/**/*.txt (19 files), train.py" in code.listing
    with pytest.raises(ConfigError, match="20 files"):
        pack({"data/19.txt": ""}, ["data"])


@pytest.mark.parametrize("name", ["prod.env", ".env", "credentials.json", "id_rsa"])
def test_one_rule_keeps_credentials_out_on_every_route(pack, tmp_path, name):
    with zipfile.ZipFile(tmp_path / "module.whl", "w") as wheel:
        wheel.writestr(f"from_wheel/{name}", SECRET)
    files = {place + name: SECRET for place in ("", "acme/", "assets/")}
    files |= {"train.py": f"import acme; open({name!r})", "acme/__init__.py": "", "acme/tokenizer.json": "{}"}
    code = pack(files, ["assets"], wheel="module.whl")
    assert set(contents(code)) == {"beside/train.py", "project/acme/__init__.py", "project/acme/tokenizer.json"}
    assert code.listing.count(f"{name} (looks like credentials)") == 4


def test_a_credential_that_include_names_by_itself_is_sent_and_listed(pack):
    code = pack({"train.py": "open('prod.env')", "prod.env": SECRET}, ["prod.env"])
    assert SECRET.encode() in contents(code).values()
    assert code.listing.endswith("to the workers: prod.env, train.py")


def test_a_folder_of_logs_that_shares_a_librarys_name_is_not_sent(pack):
    assert set(contents(pack({"train.py": "import numpy", "numpy/run-1/code.py": ""}))) == {"beside/train.py"}


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"custom_config": json.dumps({"vocabulary": ["/home/é/data/a.txt"]})}, ["a"]),
        ({"arguments": ["--data=/home/é/data/"]}, ["a", "b"]),
        ({"arguments": [{"files": "/home/é/data/*.csv"}]}, ["b"]),
        ({"arguments": ["/", "/home/é/dat", "data/a.txt", "{"]}, []),
    ],
)
def test_the_included_files_that_a_config_names_by_absolute_paths(data, expected):
    included = {"/home/é/data/a.txt": "a", "/home/é/data/b.csv": "b"}
    assert list(code_archive.named_files(included, json.dumps(data)).values()) == expected
