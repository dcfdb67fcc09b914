"""Compares `worker.batches` with pyarrow and protobuf on the drawn files of many seeds. It takes their range."""

import os
import sys
import tempfile
import traceback
from pathlib import Path

from tests.unit.worker.data.test_drawn import read_in_every_way
from tfx_k8s_trainer.worker._data.options import CACHE_VARIABLE


def main(first: int = 0, stop: int = 1000) -> int:
    failed = []
    read = tried = 0
    for seed in range(first, stop):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            os.environ[CACHE_VARIABLE] = f"{folder}/cache"
            try:
                own_read, own_tried = read_in_every_way(seed, Path(folder, "data"))
            except Exception:
                failed.append(seed)
                print(f"Seed {seed}: {traceback.format_exc()}", flush=True)
                continue
        read += own_read
        tried += own_tried
    print(f"Of {tried:,} reads, {read:,} were exact and the others refused by name. Seeds that failed: {failed}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
