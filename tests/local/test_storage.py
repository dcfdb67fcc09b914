"""One behaviour for paths, for URIs through fsspec, and for URIs through TensorFlow alone."""

import sys
import uuid

import pytest
import tensorflow as tf  # noqa: F401

from tfx_k8s_trainer import ConfigError, _storage


@pytest.fixture(params=["path", "fsspec", "tensorflow"])
def root(request, tmp_path, monkeypatch):
    _storage.reconnect()
    if request.param == "tensorflow":
        monkeypatch.setitem(sys.modules, "fsspec", None)
    roots = {"path": f"{tmp_path}/[x]", "fsspec": f"memory:///{uuid.uuid4()}", "tensorflow": f"file://{tmp_path}"}
    yield roots[request.param]
    _storage.reconnect()


def test_files_are_written_found_moved_and_removed(root):
    _storage.write(f"{root}/from/a", b"first")
    _storage.write(f"{root}/from/a", b"second")
    with _storage.open_file(f"{root}/from/deep/b", "wb") as file:
        file.write(b"0123")
    assert _storage.glob(f"{root}/from/*") == [f"{root}/from/a"]
    _storage.move_contents(f"{root}/from", f"{root}/to")
    assert _storage.list_files(root) == ["to/a", "to/deep/b"]
    assert (_storage.read(f"{root}/to/a"), _storage.size(f"{root}/to/deep/b")) == (b"second", 4)
    with _storage.open_file(f"{root}/to/deep/b") as file:
        file.seek(2)
        assert file.read(9) == b"23"
    _storage.remove(f"{root}/to")
    assert (_storage.list_files(f"{root}/to"), _storage.exists(f"{root}/to/a")) == ([], False)
    with pytest.raises(FileNotFoundError):
        _storage.read(f"{root}/to/a")


def test_a_move_that_fails_leaves_the_source_whole(root, monkeypatch):
    def refuse_b(source, target, copy=_storage.copy):
        if source.endswith("/b"):
            raise OSError("no space left")
        copy(source, target)

    for name in "abc":
        _storage.write(f"{root}/from/{name}", b"x")
    monkeypatch.setattr("os.link", refuse_b)
    monkeypatch.setattr(_storage, "copy", refuse_b)
    with pytest.raises(OSError, match="no space"):
        _storage.move_contents(f"{root}/from", f"{root}/to")
    assert _storage.list_files(f"{root}/from") == ["a", "b", "c"]


def test_an_image_with_neither_library_is_told_what_to_install(monkeypatch):
    _storage.reconnect()
    for library in ("fsspec", "tensorflow"):
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ConfigError, match="Install gcsfs in the image"):
        _storage.read("gs://bucket/file")
