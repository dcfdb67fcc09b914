"""Which files are read, on paths and URIs."""

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from tests.support.records import FORMATS, every_row, write
from tfx_k8s_trainer.worker._data import files

NAMES = ["a", "b.x", "sub/c.x", "sub/deep/d.x", "sub/deep/e", "set[1]/f", "_hidden", ".crc", "_tmp/g.x"]


class Hosted(LocalFileSystem):
    """Takes its server from the URI, as HDFS and SFTP do, and fails while `outage` says so."""

    protocol = "hosted"
    cachable = False
    outage = staticmethod(lambda start: False)

    def __init__(self, host="default", **options):
        super().__init__(**options)
        self.host = host

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {"host": path.split("/")[2]}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol("/" + path.split("/", 3)[3] if "://" in path else path)

    def cat_file(self, path, start=None, end=None):
        if self.host != "server" or self.outage(start):
            raise ConnectionResetError(f"{self.host} hung up")
        return super().cat_file(path, start, end)


fsspec.register_implementation(Hosted.protocol, Hosted)


@pytest.fixture(params=["", "file://", "memory://", "hosted://server"])
def folder(request, tmp_path):
    for number, name in enumerate(NAMES):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write(tmp_path / name, [{"id": [number]}])
        fsspec.filesystem("memory").pipe_file(str(tmp_path / name), (tmp_path / name).read_bytes())
    return f"{request.param}{tmp_path}"


def test_a_pattern_means_the_same_on_every_store(folder):
    everything = ["a", "b.x", "set[1]/f", "sub/c.x", "sub/deep/d.x", "sub/deep/e"]
    expected = {
        "": everything,
        "/": everything,
        "/**": everything,
        "/*": ["a", "b.x"],
        "/*/*.x": ["sub/c.x"],
        "/**/*.x": ["b.x", "sub/c.x", "sub/deep/d.x"],
        "/[ab]*": ["a", "b.x"],
        "/sub/deep/?": ["sub/deep/e"],
        "/su*": ["sub/c.x", "sub/deep/d.x", "sub/deep/e"],
        "/set[1]/*": ["set[1]/f"],
        "/_hidden": ["_hidden"],
        "/_tmp/*": ["_tmp/g.x"],
    }
    assert {pattern: [NAMES[id_] for id_ in every_row(folder + pattern)["id"]] for pattern in expected} == expected


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_network_error_is_not_taken_for_damage(tmp_path, monkeypatch, file_format):
    path = write(tmp_path / "data", [{"id": [number]} for number in range(20)], file_format)
    requests = []
    monkeypatch.setattr(files, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(Hosted, "outage", staticmethod(requests.append))
    every_row(f"hosted://server{path}", cache=False)
    assert len(requests) >= 2
    for failing in range(len(requests) - 1):  # the last may have been for the index, which is now stored
        answers = iter([False] * failing)
        monkeypatch.setattr(Hosted, "outage", staticmethod(lambda start, answers=answers: next(answers, True)))
        with pytest.raises(OSError, match=f"Storage failed to read hosted://server{path}.*hung up"):
            every_row(f"hosted://server{path}", cache=False)


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_network_error_that_passes_costs_no_row(tmp_path, monkeypatch, file_format):
    path = write(tmp_path / "data", [{"id": [number]} for number in range(20)], file_format)
    answers = iter([True, False] * 3)
    monkeypatch.setattr(Hosted, "outage", staticmethod(lambda start: next(answers, False)))
    assert every_row(f"hosted://server{path}", cache=False)["id"].tolist() == list(range(20))


@pytest.mark.parametrize("scheme", ["", "hosted://server"])
@pytest.mark.parametrize(
    ("kind", "marker", "rows"),
    [
        ("Delta", "_delta_log/0.json", "day=1"),
        ("Iceberg", "metadata/v1.metadata.json", "data/day=1"),
        ("Hudi", ".hoodie/hoodie.properties", "day=1"),
        ("Hudi", "2024/01/.hoodie_partition_metadata", "2024/01"),
    ],
)
def test_a_tables_folder_is_refused_and_its_listed_files_are_read(tmp_path, scheme, kind, marker, rows):
    table = tmp_path / "table"
    for folder in ((table / marker).parent, table / rows, tmp_path / "plain"):
        folder.mkdir(parents=True, exist_ok=True)
    (table / marker).write_text('{"version": 1}')
    current = write(table / rows / "a.parquet", [{"id": [1]}], "parquet")
    for pattern in (table, table / rows, table / rows / "*", table / "**/*.parquet", tmp_path / "t*" / rows / "a.*"):
        with pytest.raises(ValueError, match=f"in the {kind} format.*Pass a list of its current files"):
            every_row(f"{scheme}{pattern}")
    assert every_row([f"{scheme}{current}"])["id"].tolist() == [1]
    write(tmp_path / "plain/b.parquet", [{"id": [2]}], "parquet")
    assert every_row(f"{scheme}{tmp_path}/**/b.parquet")["id"].tolist() == [2]
