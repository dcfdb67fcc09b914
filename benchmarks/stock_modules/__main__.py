"""Runs each training module in TFX's wheel, unedited, under TFX's own Trainer and on two local workers.

Prints a Markdown table. Exits with 1 if a module that TFX's Trainer can run fails on the workers.
"""

import argparse
import importlib.util
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.tables import table
from benchmarks.stock_modules import catalog


def _try(module: catalog.Module, root: Path, keras: str | None) -> tuple[str, str]:
    """Returns the results under the stock Trainer and on the workers."""
    if module.package and importlib.util.find_spec(module.package) is None:
        return "not run", f"not run: needs the package {module.package}"
    # TFX puts this name into a wheel's, and pip refuses one with mkdtemp's stray underscores.
    folder = root / f"{Path(module.path).stem}_{secrets.token_hex(4)}"
    folder.mkdir()
    log_file = folder / "output.log"
    result_file = folder / "result.json"
    print(f"Running {module.path}. Its output goes to {log_file}", file=sys.stderr, flush=True)
    environment = {name: value for name, value in os.environ.items() if name != "TF_USE_LEGACY_KERAS"}
    if keras:
        environment["TF_USE_LEGACY_KERAS"] = "1" if keras == "2" else "0"
    command = [sys.executable, "-m", "benchmarks.stock_modules.training", module.path, root, result_file]
    with log_file.open("wb") as log:
        status = subprocess.run(command, env=environment, stdout=log, stderr=log, check=False).returncode
    if not result_file.exists():
        return "unknown", f"fails: the pipeline's process exited with {status}"
    result = json.loads(result_file.read_text())
    return result["stock"], result["ours"]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stock_modules", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a part of a module's path; default: all modules")
    parser.add_argument("--keras", choices=["2", "3"], help="default: 2 for the modules that need it, else not set")
    parser.add_argument("--root", type=Path, help="keeps the prepared data for later runs; default: a new folder")
    options = parser.parse_args()
    paths = [*(module.path for module in catalog.MODULES), *catalog.NEED_THE_NETWORK]
    for name in options.names:
        if not any(name in path for path in paths):
            parser.error(f"no module's path contains {name!r}")
    return options


def main() -> int:
    options = _parse()
    root = (options.root or Path(tempfile.mkdtemp(prefix="stock-modules-"))).resolve()
    root.mkdir(parents=True, exist_ok=True)

    def is_chosen(path: str) -> bool:
        return not options.names or any(name in path for name in options.names)

    rows = []
    broken = []
    for module in catalog.MODULES:
        if not is_chosen(module.path):
            continue
        keras = options.keras or ("2" if module.needs_keras_2 else None)
        stock, ours = _try(module, root, keras)
        rows.append([f"{module.path} (Keras {keras})" if keras else module.path, stock, ours])
        if ours.startswith("fails") and not stock.startswith("fails"):
            broken.append(module.path)
    for path, reason in catalog.NEED_THE_NETWORK.items():
        if is_chosen(path):
            rows.append([path, "not run", f"cannot run offline: {reason}"])
    advice = "not run: add it to benchmarks/stock_modules/catalog.py"
    rows.extend([path, "not run", advice] for path in catalog.unlisted() if is_chosen(path))

    print(table(["Module", "TFX's Trainer", "Two workers"], rows))
    if broken:
        print(f"These fail on the workers alone: {', '.join(broken)}", file=sys.stderr)
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
