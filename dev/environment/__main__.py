"""python3 -m dev.environment install EXTRA... | lock [--upgrade]"""

from __future__ import annotations

import argparse
import subprocess
import sys

from dev.environment import packages
from dev.environment.tools import SetupError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m dev.environment")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("install", help="bring .venv up to date").add_argument("extras", nargs="+")
    commands.add_parser("lock", help="rewrite the lock").add_argument("--upgrade", action="store_true")
    options = parser.parse_args()
    try:
        if options.command == "install":
            packages.install(options.extras)
        else:
            packages.lock(options.upgrade)
    except (SetupError, subprocess.CalledProcessError) as error:
        sys.exit(f"Could not set up the environment: {error}")


main()
