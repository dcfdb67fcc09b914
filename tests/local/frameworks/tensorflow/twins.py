"""Runs functions of `programs/` on local workers, many in one run."""

import ast
import json
from pathlib import Path

from tests.support.functions import run

PROGRAMS = Path(__file__).with_name("programs")
LIBRARIES = ["keras", "tf_keras"]


def names(module):
    """Of its public functions. They are read from its text, as only the workers import it."""
    tree = ast.parse((PROGRAMS / f"{module}.py").read_text())
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    return tuple(f"{module}.{name}" for name in functions if not name.startswith("_"))


def outcomes(root, programs, library, workers, setup=None, **args):
    """For each rank, each program's numbers or the text of its error."""
    folder = str(PROGRAMS)

    def run_programs():
        import importlib
        import sys

        if setup:
            setup()
        sys.path.insert(0, folder)
        importlib.import_module("parts").run_all(programs)

    env = {"KERAS_LIBRARY": library, "TF_USE_LEGACY_KERAS": "0"}
    result = run(root, run_programs, framework="tensorflow", num_workers=workers, env=env, timeout="10m", **args)
    return [json.loads(Path(result.output_dir, f"rank-{rank}.json").read_text()) for rank in range(workers)]
