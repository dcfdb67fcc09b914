"""Imports run down the table in docs/architecture.md, and what runs in a pod needs no library."""

import ast
import re
import subprocess
import sys
from pathlib import Path

from tfx_k8s_trainer._backends import archive

CHECKOUT = Path(__file__).parents[2]
PACKAGE = CHECKOUT / "tfx_k8s_trainer"


def layers():
    table = (CHECKOUT / "docs/architecture.md").read_text().partition("| Part |")[2].partition("\n\n")[0]
    rows = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in table.splitlines()[2:]]
    return {part: depth for depth, row in enumerate(rows) for part in row}


def parts_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            assert not [alias for alias in node.names if alias.name.startswith("tfx_k8s_trainer")], path
        elif isinstance(node, ast.ImportFrom) and node.level:
            raise AssertionError(f"{path} has a relative import")
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("tfx_k8s_trainer"):
            yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]


def test_the_architecture_page_lists_every_part_and_imports_run_one_way():
    depth = layers()
    sources = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or not path.name.startswith("__")]
    part_of = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in sources}
    assert set(part_of.values()) == depth.keys()
    upward = {
        (part, imported)
        for path, part in part_of.items()
        for imported in parts_imported_by(path)
        if depth.get(imported, len(depth)) < depth[part]
    }
    assert upward == set()


def test_the_shipped_code_imports_with_the_standard_library_alone(tmp_path):
    (tmp_path / "agent.zip").write_bytes(archive.build())
    shipped = [
        path
        for folder in ("_protocol", "_runtime", "_tasks", "_frameworks")
        for path in (PACKAGE / folder).glob("[a-z]*.py")
    ]
    modules = ["tfx_k8s_trainer.worker", *(f"tfx_k8s_trainer.{path.parent.name}.{path.stem}" for path in shipped)]
    script = (
        f"import sys; sys.path.insert(0, 'agent.zip'); import {', '.join(modules)}; print(tfx_k8s_trainer.__file__)"
    )
    found = subprocess.check_output([sys.executable, "-I", "-S", "-c", script], cwd=tmp_path, text=True)
    assert "agent.zip" in found
