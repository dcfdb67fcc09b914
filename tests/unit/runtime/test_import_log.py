"""The log from which a fork server learns what to import ahead."""

from tfx_k8s_trainer._runtime.rank.import_log import ImportLog, SeenImport


def test_stale_imports_are_forgotten_on_a_full_disk_too(tmp_path):
    path = tmp_path / "imports"
    of_rank = ImportLog(str(path))
    of_fork_server = ImportLog(str(path))
    of_rank.add(SeenImport("library"))
    of_fork_server.refresh()
    assert of_fork_server.imports == [SeenImport("library")]

    path.unlink()
    path.symlink_to("/dev/full")
    of_rank.close(keep=0)
    assert not path.is_symlink()
    of_fork_server.refresh()
    assert of_fork_server.imports == []
