"""conda_forge.py PREFIX SPEC...: installs conda-forge packages. Runs with py-rattler on its path."""

from __future__ import annotations

import asyncio
import os
import sys

import rattler


async def install(prefix: str, specs: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], sys.argv[2:]))
    os._exit(0)  # The work is done; rattler's own threads must not race the interpreter's shutdown.
