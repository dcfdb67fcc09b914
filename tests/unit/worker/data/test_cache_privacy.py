"""Who may read and write what the cache holds."""

import os
import stat
import tempfile
from pathlib import Path

import pytest

from tests.support.records import every_row, write
from tfx_k8s_trainer.worker._data.options import CACHE_VARIABLE


@pytest.fixture
def folder():
    """pytest's own lie below a private one."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        yield Path(name)


def cached(files, root, umask, monkeypatch):
    """The modes of the cache's files, and those of its folders."""
    monkeypatch.setenv(CACHE_VARIABLE, str(root / "cache"))
    before = os.umask(umask)
    try:
        assert every_row(files, cache=True)["id"].tolist() == [1]
    finally:
        os.umask(before)
    modes = [path.stat().st_mode for path in root.rglob("*")]
    return [{mode & 0o777 for mode in modes if is_kind(mode)} for is_kind in (stat.S_ISREG, stat.S_ISDIR)]


@pytest.mark.parametrize(
    ("of_folder", "of_file", "umask", "expected"),
    [
        (0o755, 0o644, 0o022, 0o644),
        (0o777, 0o666, 0o000, 0o644),
        (0o755, 0o644, 0o077, 0o600),
        (0o755, 0o600, 0o022, 0o600),
        (0o755, 0o640, 0o022, 0o640),
        (0o700, 0o644, 0o022, 0o600),
    ],
)
def test_a_copy_is_no_more_open_than_its_source_or_the_umask(
    folder, cache, monkeypatch, of_folder, of_file, umask, expected
):
    os.chmod(write(folder / "data", [{"id": [1]}], "gzip"), of_file)
    folder.chmod(of_folder)
    assert cached(folder / "data", cache, umask, monkeypatch) == [{expected}, {0o775 & ~umask}]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
@pytest.mark.parametrize(("group_of_cache", "expected"), [(4321, 0o640), (8765, 0o600)])
def test_only_the_sources_own_group_reads_the_copy(folder, cache, monkeypatch, group_of_cache, expected):
    os.chmod(write(folder / "data", [{"id": [1]}], "gzip"), 0o640)
    os.chown(folder / "data", -1, 4321)
    folder.chmod(0o755)
    os.chown(cache, -1, group_of_cache)
    cache.chmod(0o2770)
    assert cached(folder / "data", cache, 0o002, monkeypatch)[0] == {expected}


def test_a_copy_of_a_uri_is_its_owners_alone(folder, cache, monkeypatch):
    import fsspec

    fsspec.filesystem("memory").put_file(write(folder / "data", [{"id": [1]}], "gzip"), f"/{folder.name}/data")
    assert cached(f"memory://{folder.name}/data", cache, 0o022, monkeypatch)[0] == {0o600}
