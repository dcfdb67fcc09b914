"""A rank that floods its pipe."""

import os
import time

import pytest

from tfx_k8s_trainer._protocol import logfile
from tfx_k8s_trainer._protocol.secrets import Mask
from tfx_k8s_trainer._runtime.agent import output

SECRET = b"made-up-0451"


@pytest.mark.parametrize(("length", "ending"), [(80, b"\n"), (80, b"\r"), (5000, b"\n"), (70_001, b"")])
def test_a_flood_is_saved_whole_and_masked_without_a_wait_and_little_of_it_is_shown(tmp_path, length, ending):
    piece = b"." * length + SECRET + ending
    count = 10_000_000 // len(piece)
    path = str(tmp_path / "rank-0.log")
    shown = []
    source, sink = os.pipe()
    pump = output.Pump(source, logfile.LogFile(path), Mask({"PGPASSWORD": SECRET.decode()}), shown.extend)
    began = time.monotonic()
    with open(sink, "wb", buffering=0) as pipe:
        pipe.writelines(piece for _ in range(count))
    pump.finish(60)
    seconds = time.monotonic() - began
    is_whole = b"".join(logfile.read(path)) == piece.replace(SECRET, b"***") * count
    assert is_whole
    assert seconds < 10
    assert 0 < sum(map(len, shown)) < 210_000 + 20_000 * seconds
    assert not any(SECRET.decode() in line for line in shown)
