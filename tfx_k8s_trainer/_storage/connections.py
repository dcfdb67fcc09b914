"""Finds and keeps the fsspec file system for a URI's server, and turns its errors into OSErrors."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._storage.gfile_store import GFileStore
from tfx_k8s_trainer._storage.locations import server_of
from tfx_k8s_trainer._storage.watching import allow

_FSSPEC_PACKAGES = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs", "abfs": "adlfs"}
_GRPC_VARIABLE = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"
_CONNECT_SECONDS = 120.0  # to import a library, and to look for credentials


@contextlib.contextmanager
def connected(uri: str) -> Iterator[Any]:
    with as_os_error(uri):
        store = _store(server_of(uri))
        store.invalidate_cache()  # other machines write here too
        yield store


@contextlib.contextmanager
def as_os_error(uri: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ConfigError):
        raise
    except Exception as error:  # each store has error classes of its own
        kinds = {"NotFoundError": FileNotFoundError, "PermissionDeniedError": PermissionError}
        raise kinds.get(type(error).__name__, OSError)(f"{uri}: {error}") from error


def reconnect() -> None:
    """Drops the cached stores. Each looks for credentials only once, and cannot be used after a fork."""
    _store.cache_clear()


@functools.cache
def _store(server: str) -> Any:
    allow(_CONNECT_SECONDS)
    scheme = server.partition(":")[0]
    with swallowed(ImportError, ValueError):
        return _through_fsspec(scheme, server)
    with swallowed(ImportError):
        if scheme == "gs" or "tensorflow" in sys.modules:  # for any other it needs a plug-in, which imports it
            import tensorflow as tf

            if scheme in tf.io.gfile.get_registered_schemes():
                return GFileStore(tf.io.gfile)
    package = _FSSPEC_PACKAGES.get(scheme, f"fsspec and its driver for {scheme}://")
    raise ConfigError(f"{scheme}:// paths need a driver. Install {package} in the image, and where the run is started.")


def _through_fsspec(scheme: str, server: str) -> Any:
    import fsspec

    # gcsfs's default class starts grpc.aio, and then a forked child, such as a DataLoader's, hangs. Its base class
    # speaks plain HTTP. Zonal buckets need gRPC, so whoever sets the variable gets what it says.
    uses_grpc = fsspec.get_filesystem_class(scheme).__module__ == "gcsfs.extended_gcsfs"
    if uses_grpc and _GRPC_VARIABLE not in os.environ:
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem(skip_instance_cache=True)
    return fsspec.url_to_fs(server + "/", skip_instance_cache=True)[0]


os.register_at_fork(after_in_child=reconnect)
