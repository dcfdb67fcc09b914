"""Runs the input's unit tests on the oldest and the newest pyarrow that we allow, each in a throw-away folder."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_CHECKOUT = Path(__file__).parents[1]


def passes_with(*requirements: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*install, *requirements], check=True)
        env = {**os.environ, "PYTHONPATH": folder}
        subprocess.run(
            [sys.executable, "-c", "import pyarrow; print('pyarrow', pyarrow.__version__)"], env=env, check=True
        )
        tests = [sys.executable, "-m", "pytest", "-q", "tests/unit/worker/data"]
        return subprocess.run(tests, cwd=_CHECKOUT, env=env, check=False).returncode == 0


def main() -> int:
    floors = dict(re.findall(r'"(pyarrow|numpy)>=([\d.]+)"', (_CHECKOUT / "pyproject.toml").read_text()))
    oldest = [f"{package}=={version}" for package, version in floors.items()]  # an old pyarrow needs an old NumPy
    return 0 if all([passes_with(*oldest), passes_with("pyarrow")]) else 1


if __name__ == "__main__":
    sys.exit(main())
