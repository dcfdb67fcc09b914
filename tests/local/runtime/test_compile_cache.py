"""A restart loads what the last attempt compiled, and gives the same numbers. What a kill has damaged is not used."""

import json
import os
import shutil
import stat
from pathlib import Path

from tests.support.functions import run
from tfx_k8s_trainer import worker

# Stands for a kill that comes while the linker writes a kernel's library, once.
COMPILER = """#!/bin/sh
{compiler} "$@" || exit
for word; do
    case $word in *.main.so)
        if mkdir {folder}/killed 2>/dev/null; then truncate -s 1000 "$word"; kill -9 "$RANK_PID" $$; fi
    esac
done
"""


def test_every_jax_rank_loads_its_executable_unless_it_is_damaged_or_the_program_has_a_cache_of_its_own(tmp_path):
    def train():
        import jax
        import numpy as np
        from jax._src import distributed
        from jax.experimental import multihost_utils

        from tfx_k8s_trainer._frameworks.jax import executables

        me = worker.context()
        folder = Path(os.environ["TFX_K8S_TRAINER_SCRATCH"], "compiled-0")
        if me.attempt == 3 and me.rank == 1:
            for entry in folder.iterdir():
                entry.write_bytes(entry.read_bytes()[:-1])
        if me.attempt == 4:
            jax.config.update("jax_compilation_cache_dir", str(tmp_path / "own"))
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        step = jax.pmap(lambda rows: jax.lax.psum(jax.numpy.tanh(rows @ rows), "ranks"), axis_name="ranks")
        result = step(np.random.default_rng(me.rank).random((1, 8, 8), "float32") / 8)
        facts = {
            "hits": events.count("/jax/compilation_cache/cache_hits"),
            "numbers": result.addressable_data(0).tolist(),
            "folder": str(folder),
            "mode": stat.S_IMODE(folder.stat().st_mode),
        }
        executables._AGREEMENT_KEY = "again"
        facts["agreed"] = list(
            executables.held_by_all(distributed.global_state.client, {"a", str(me.rank)}, me.rank, 2)
        )
        (tmp_path / f"{me.attempt}-{me.rank}.json").write_text(json.dumps(facts))
        multihost_utils.sync_global_devices("written")
        worker.report(step=me.attempt)
        if me.attempt < 4:
            raise ValueError("again")

    variables = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    run(tmp_path, train, framework="jax", num_workers=2, max_restarts=3, env=variables)
    facts = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("?-?.json"))]
    assert [bool(each["hits"]) for each in facts] == [False, False, True, True, True, False, False, False]
    assert all(each["numbers"] == facts[0]["numbers"] and each["agreed"] == ["a"] for each in facts)
    assert list((tmp_path / "own").iterdir())
    assert [(each["mode"], os.path.exists(each["folder"])) for each in facts] == [(0o700, False)] * 8


def test_torch_compile_survives_a_kill_while_it_links_and_then_loads_its_kernel(tmp_path, monkeypatch):
    def train():
        import torch

        os.environ["RANK_PID"] = str(os.getpid())
        attempt = worker.context().attempt
        rows = torch.arange(64.0)
        numbers = torch.compile(lambda rows: rows * 3 + 1)(rows)
        hits = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
        worker.report(step=attempt)
        if attempt == 2:
            raise ValueError("again")
        return attempt, hits, torch.equal(numbers, rows * 3 + 1), os.environ["TORCHINDUCTOR_CACHE_DIR"]

    compiler = tmp_path / "g++"
    compiler.write_text(COMPILER.format(compiler=shutil.which("g++"), folder=tmp_path))
    compiler.chmod(0o755)
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)  # PyTorch sets it in the tests' own process
    # These spare the test the search for vector instructions, and a header that would be compiled for this CXX alone.
    variables = {
        "CXX": str(compiler),
        "TORCHINDUCTOR_VEC_ISA_OK": "0",
        "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
    }
    *facts, folder = run(tmp_path, train, max_restarts=2, env=variables).value
    assert (tmp_path / "killed").exists()
    assert facts == [3, 1, True]
    assert not os.path.exists(folder)
