"""The test stores behave like what they stand in for, reach nothing outside, and leave nothing behind."""

import contextlib
import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import psutil
import pytest
import urllib3

from dev.stores import buckets, mounts
from tests.support.waiting import wait_for


def test_a_sandbox_has_only_loopback(sandbox):
    assert [line.split()[0] for line in sandbox.run("ip", "-brief", "link", "show", "up").splitlines()] == ["lo"]
    assert sandbox.run("ip", "route") == ""


def test_the_gcs_emulator_honours_preconditions(sandbox):
    address = buckets.Gcs(sandbox).plain_address

    def statuses():
        def upload(name, generation):
            query = f"uploadType=media&name={name}&ifGenerationMatch={generation}"
            return urllib3.request("POST", f"{address}/upload/storage/v1/b/ml/o?{query}", body=b"x")

        def ask(method, path):
            return urllib3.request(method, f"{address}/storage/v1/b/ml/o/{path}").status

        old = upload("a", 0).json()["generation"]
        new = upload("a", old).json()["generation"]
        with ThreadPoolExecutor(8) as threads:
            race = sorted(threads.map(lambda _: upload("raced", 0).status, range(8)))
        return {
            "race": race,
            "create again": upload("a", 0).status,
            "replace the old": upload("a", old).status,
            "read the old": ask("GET", f"a?alt=media&generation={old}"),
            "copy the old": ask("POST", f"a/rewriteTo/b/ml/o/b?ifSourceGenerationMatch={old}"),
            "copy over another": ask("POST", "a/rewriteTo/b/ml/o/raced?ifGenerationMatch=0"),
            "delete the old": ask("DELETE", f"a?ifGenerationMatch={old}"),
            "move over another": ask("POST", "a/moveTo/o/raced?ifGenerationMatch=0"),
            "move": ask("POST", "raced/moveTo/o/moved?ifGenerationMatch=0"),
            "read after the move": [ask("GET", "raced"), ask("GET", "moved?alt=media")],
            "delete the new": ask("DELETE", f"a?ifGenerationMatch={new}"),
        }

    assert sandbox.call(statuses) == {
        "race": [200] + [412] * 7,
        "create again": 412,
        "replace the old": 412,
        "read the old": 404,
        "copy the old": 412,
        "copy over another": 412,
        "delete the old": 412,
        "move over another": 412,
        "move": 200,
        "read after the move": [404, 200],
        "delete the new": 200,
    }


@pytest.mark.parametrize("kind", [buckets.Gcs, buckets.S3])
def test_a_default_client_creates_a_file_once_and_reads_every_byte_back(sandbox, kind):
    bucket = kind(sandbox)

    def use(root):
        store, _ = fsspec.url_to_fs(root)
        for name, content in {"small": b"\n\r\n\xff\r", "large": os.urandom(12 << 20)}.items():
            with store.open(f"{root}/{name}", "wb", block_size=5 << 20) as file:
                file.write(content)
            store.pipe_file(f"{root}/{name}-piped", content, mode="create")
            assert store.cat_file(f"{root}/{name}") == store.cat_file(f"{root}/{name}-piped") == content
        with contextlib.suppress(OSError):  # its class depends on the client
            store.pipe_file(f"{root}/small", b"second", mode="create")
        return store.cat_file(f"{root}/small")

    assert sandbox.call(use, bucket.root) != b"second"
    if kind is buckets.Gcs:
        assert "GRPC" in {request.method for request in bucket.requests()}


def test_cloud_storage_fuse_shows_another_client_what_one_wrote(sandbox):
    gcs = buckets.Gcs(sandbox)
    first, second = (mounts.bucket_mount(sandbox, gcs, sandbox.folder / name).path for name in ("first", "second"))
    script = "mkdir -p a/empty; head -c 3000000 /dev/zero > a/draft; mv a/draft a/file; echo more >> a/file"
    script += "; touch a/removed; rm a/removed"
    sandbox.run("env", f"--chdir={first}", "sh", "-ec", script)
    assert sandbox.run("ls", second / "a").split() == ["empty", "file"]
    assert sandbox.run("cat", second / "a/file") == "\0" * 3_000_000 + "more\n"


def test_a_network_mount_caches_attributes(sandbox):
    export = sandbox.folder / "export"
    mount = mounts.network_mount(sandbox, export, sandbox.folder / "mount", cache_seconds=600)
    (export / "file").write_text("1")
    assert sandbox.run("stat", "--format=%s", mount.path / "file") == "1\n"
    (export / "file").write_text("123")
    assert sandbox.run("stat", "--format=%s", mount.path / "file") == "1\n"


def test_a_network_mount_squashes_root(sandbox):
    export = sandbox.folder / "export"
    mount = mounts.network_mount(sandbox, export, sandbox.folder / "mount", squash_root=True)
    sandbox.run("touch", mount.path / "mine")
    assert (export / "mine").stat().st_uid == mounts.NOBODY
    (export / "private").touch(0o600)
    with pytest.raises(PermissionError):
        sandbox.call(os.chown, mount.path / "mine", 1000, 1000)
    with pytest.raises(PermissionError):
        sandbox.call(Path.read_text, mount.path / "private")


def test_a_network_mount_freezes_fails_vanishes_and_returns(sandbox):
    mount = mounts.network_mount(sandbox, sandbox.folder / "export", sandbox.folder / "mount")
    mount.freeze()
    writer = sandbox.popen(["touch", mount.path / "file"])
    with pytest.raises(subprocess.TimeoutExpired):
        writer.wait(1)
    mount.thaw()
    assert writer.wait(30) == 0
    mount.disconnect()
    with pytest.raises(OSError, match=os.strerror(errno.ENOTCONN)):
        sandbox.call(os.listdir, mount.path)
    mount.vanish()
    assert sandbox.run("ls", mount.path) == ""
    sandbox.run("touch", mount.path / "stray")
    mount.mount()
    assert sandbox.run("ls", mount.path) == "file\n"


OWNER = """
import time
from dev.stores import mounts, sandbox

with sandbox.Sandbox.temporary() as box:
    mount = mounts.network_mount(box, box.folder / "export", box.folder / "mount")
    mount.freeze()
    print(box.popen(["ls", mount.path]).pid, *box.server_pids, flush=True)
    time.sleep(600)
"""


def test_a_frozen_mount_and_its_clients_end_with_a_killed_owner(stores_available):
    with subprocess.Popen([sys.executable, "-c", OWNER], stdout=subprocess.PIPE) as owner:
        processes = [psutil.Process(int(pid)) for pid in owner.stdout.readline().split()]
        owner.kill()
    assert len(processes) == 2
    wait_for(lambda: not any(process.is_running() for process in processes), "the sandbox to end")
