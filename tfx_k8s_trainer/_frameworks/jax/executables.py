"""Keeps the executables that a JAX rank compiles, so that a restart loads them. The adapter installs this.

JAX's persistent cache makes the keys and the entries. But it writes only in process 0, and not atomically, so each rank
gets a store of ours behind it. That is used only while the program has no cache folder and has not turned caching off.
"""

from __future__ import annotations

import hashlib
import inspect
import json
import os
from collections.abc import Collection
from typing import Any

from tfx_k8s_trainer import _debug
from tfx_k8s_trainer._frameworks import MAX_COMPILE_CACHE_BYTES

_DIGEST_BYTES = 32
_DRAFT = ".draft"
_AGREEMENT_KEY = "tfx_k8s_trainer/executables"
_AGREEMENT_MILLISECONDS = 120_000
_WRITE_PARAMETERS = ["cache_key", "compile_time_secs", "module_name", "backend", "executable", "host_callbacks"]


class ExecutableStore:
    """Has the methods of JAX's CacheInterface. An entry that is not whole is a miss."""

    def __init__(self, folder: str, usable: Collection[str] | None = None) -> None:
        """With `usable`, it hands out only the entries of those names."""
        self._folder = folder
        self._usable = usable

    def whole_entries(self) -> set[str]:
        return {name for name in os.listdir(self._folder) if self._read(name) is not None}

    def get(self, key: str) -> bytes | None:
        name = _file_name(key)
        return self._read(name) if self._usable is None or name in self._usable else None

    def put(self, key: str, value: bytes) -> None:
        path = os.path.join(self._folder, _file_name(key))
        with _debug.swallowed(OSError):
            used = sum(entry.stat().st_size for entry in os.scandir(self._folder))
            if used + _DIGEST_BYTES + len(value) >= MAX_COMPILE_CACHE_BYTES:
                return
            with open(path + _DRAFT, "wb") as draft:
                draft.write(hashlib.sha256(value).digest())
                draft.write(value)
            os.replace(path + _DRAFT, path)

    def _read(self, name: str) -> bytes | None:
        path = os.path.join(self._folder, name)
        if not os.path.exists(path):
            return None
        with _debug.swallowed(OSError), open(path, "rb") as entry:
            digest = entry.read(_DIGEST_BYTES)
            value = entry.read()
            if hashlib.sha256(value).digest() == digest:
                return value
        return None


def _file_name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def install(folder: str, rank: int, ranks: int) -> None:
    """Every rank calls it, just after joining the group."""
    try:
        from jax._src import compilation_cache, compiler, config, distributed

        stock_get_cache = compilation_cache._get_cache
        stock_write = compiler._cache_write
        is_enabled = config.enable_compilation_cache
        least_seconds = config.persistent_cache_min_compile_time_secs
        own_folder = config.compilation_cache_dir
        client = distributed.global_state.client
    except (ImportError, AttributeError) as error:  # another version, which only restarts more slowly
        _debug.passed_over(error)
        return
    if list(inspect.signature(stock_write).parameters) != _WRITE_PARAMETERS:
        return
    store = ExecutableStore(folder)
    # On GPUs the ranks share the tuning of a compilation, so one that compiles would wait for those that load.
    # Which devices the program will use is not known yet.
    gpu_store = ExecutableStore(folder, held_by_all(client, store.whole_entries(), rank, ranks)) if ranks > 1 else store

    def is_ours() -> bool:
        return bool(is_enabled.value) and own_folder.value is None

    def get_cache(backend: Any) -> Any:
        if not is_ours():
            return stock_get_cache(backend)
        return gpu_store if backend.platform == "gpu" else store

    def write(key: str, seconds: float, name: str, backend: Any, executable: Any, host_callbacks: Any) -> None:
        if not is_ours():
            stock_write(key, seconds, name, backend, executable, host_callbacks)
        elif seconds >= least_seconds.value and not host_callbacks:  # an executable has their addresses in it
            with _debug.swallowed(Exception):  # not every executable can be serialized
                compilation_cache.put_executable_and_time(key, name, executable, backend, int(seconds))

    compilation_cache._get_cache = get_cache
    compiler._cache_write = write


def held_by_all(client: Any, own: set[str], rank: int, ranks: int) -> set[str]:
    """Rank 0 works it out, through the key-value store of JAX's coordinator."""
    if rank:
        client.key_value_set(f"{_AGREEMENT_KEY}/{rank}", json.dumps(sorted(own)))
        return set(json.loads(client.blocking_key_value_get(f"{_AGREEMENT_KEY}/all", _AGREEMENT_MILLISECONDS)))
    common = set(own)
    for peer in range(1, ranks):
        common &= set(json.loads(client.blocking_key_value_get(f"{_AGREEMENT_KEY}/{peer}", _AGREEMENT_MILLISECONDS)))
    client.key_value_set(f"{_AGREEMENT_KEY}/all", json.dumps(sorted(common)))
    return common
