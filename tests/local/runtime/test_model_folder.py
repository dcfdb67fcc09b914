"""A file can be written straight into serving_model_dir, and what TFX's own Trainer allows still works."""

import textwrap
from pathlib import Path

import pytest

from tests.support import direct

WAYS = {
    "torch.save": "import torch; torch.save({'weights': 1}, os.path.join(folder, 'model'))",
    "open": "pathlib.Path(folder, 'model').write_text('weights')",
    "makedirs": "path = os.path.join(folder, 'model'); os.makedirs(folder); pathlib.Path(path).write_text('weights')",
    "copytree": "pathlib.Path(draft, 'model').write_text('weights'); shutil.copytree(draft, folder)",
    "move": "pathlib.Path(draft, 'model').write_text('weights'); shutil.move(draft, folder)",
}


@pytest.mark.parametrize("way", WAYS)
def test_the_model_lands_in_the_serving_folder(tmp_path, way):
    source = f"""
        import os, pathlib, shutil, tempfile

        def run_fn(fn_args):
            folder, draft = fn_args.serving_model_dir, tempfile.mkdtemp(dir={str(tmp_path)!r})
            {WAYS[way]}
    """
    module = tmp_path / "code" / "module.py"
    module.parent.mkdir()
    module.write_text(textwrap.dedent(source))
    model, _ = direct.do(tmp_path, {"backend": "local", "framework": "pytorch"}, module_file=str(module))
    assert [path.name for path in Path(model.uri, "Format-Serving").iterdir()] == ["model"]
