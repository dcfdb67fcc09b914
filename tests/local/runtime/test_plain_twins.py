"""A script that sets variables and starts threads prints what it prints under plain `python`, also after a restart."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

# Each of these libraries leaves threads in compiled code, which Python does not count.
LIBRARIES = {
    "pytorch": "import torch\ntorch.set_num_threads(2)\nTABLE = torch.ones(1 << 22).sin()",
    "jax": "import jax.numpy as jnp\nTABLE = jnp.sin(jnp.ones(1 << 10))",
    "tensorflow": "import tensorflow as tf\nTABLE = tf.sin(tf.ones(1 << 10))",
}
THREADS = {
    "pytorch": "import tables\nfacts = [float(tables.TABLE.cos()[-1])]",
    "jax": "import tables\nfacts = [float((tables.TABLE * 2)[-1])]",
    "tensorflow": "import tables\nfacts = [float((tables.TABLE * 2)[-1])]",
}
VARIABLES = {
    "pytorch": """
        import os, threading
        setter = threading.Thread(target=os.putenv, args=["OMP_NUM_THREADS", "1"])
        setter.start()
        setter.join()
        import torch
        getattr(os, "environ").setdefault("TORCHINDUCTOR_CACHE_DIR", os.environ["TWIN_FOLDER"])
        getattr(os, "environ")["TORCHDYNAMO_VERBOSE"] = "1"
        torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        facts = [torch.get_num_threads(), torch._dynamo.config.verbose, os.environ["TORCHINDUCTOR_CACHE_DIR"]]
        assert facts == [1, True, os.environ["TWIN_FOLDER"]]
    """,
    "jax": """
        import os
        env = os.environ
        env["JAX_ENABLE_X64"] = "1"
        import jax
        env["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
        facts = [str(jax.numpy.ones(1).dtype), jax.local_device_count()]
        assert facts == ["float64", 3]
    """,
    "tensorflow": """
        from os import environ as env
        import random
        env.update(TF_USE_LEGACY_KERAS="1")
        random.seed(1)
        import tensorflow as tf
        facts = [tf.keras.Model.__module__.partition(".")[0], random.random()]
        assert facts[0] == "tf_keras"
    """,
}
ENDING = """
import json, os, pathlib
with open(pathlib.Path(os.environ["TWIN_FOLDER"], "facts"), "a") as file:
    print(json.dumps(facts), file=file)
if len(pathlib.Path(file.name).read_text().splitlines()) == 2:
    raise ValueError("the first attempt crashes")
"""


def command(framework, *settings):
    options = (f"--set={it}" for it in ("backend=local", f"framework={framework}", "stall_timeout=60", *settings))
    return [sys.executable, "-m", "tfx_k8s_trainer", "run", "--root", "root", *options, "train.py"]


def execute(folder, arguments, **variables):
    search_path = os.pathsep.join([str(folder / "site-packages"), *sys.path])
    variables = {**os.environ, "PYTHONPATH": search_path, "TWIN_FOLDER": str(folder), **variables}
    variables.pop("TORCHINDUCTOR_CACHE_DIR", None)  # PyTorch sets it in the tests' own process
    done = subprocess.run(
        arguments, cwd=folder, env=variables, capture_output=True, text=True, timeout=200, check=False
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("framework", ["pytorch", "jax", "tensorflow"])
@pytest.mark.parametrize("scripts", [VARIABLES, THREADS], ids=["variables", "threads"])
def test_both_attempts_see_what_plain_python_sees(tmp_path, scripts, framework):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/tables.py").write_text(LIBRARIES[framework])
    (tmp_path / "train.py").write_text(textwrap.dedent(scripts[framework]) + ENDING)
    for arguments in ([sys.executable, "train.py"], command(framework, "max_restarts=1")):
        status, output = execute(tmp_path, arguments)
        assert status == 0, output
    plain, first, second = map(json.loads, (tmp_path / "facts").read_text().splitlines())
    assert first == second == plain


def test_the_check_for_accelerators_does_not_start_the_runtime_before_the_script_has_set_its_variables(tmp_path):
    script = """
        import jax
        import os
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        print("devices:", jax.local_device_count())
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    status, output = execute(tmp_path, command("jax", "num_gpus_per_worker=1"), CUDA_VISIBLE_DEVICES="99")
    assert status == 0, output
    assert "devices: 3" in output


@pytest.mark.parametrize(
    ("framework", "first_use"),
    [
        ("pytorch", "import torch\ntorch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()"),
        ("tensorflow", "import tensorflow as tf\ntf.ones(1)"),
    ],
)
def test_a_framework_without_its_gpu_is_stopped_at_its_first_use(tmp_path, framework, first_use):
    (tmp_path / "train.py").write_text(f"{first_use}\nopen({str(tmp_path / 'went on')!r}, 'w')")
    status, output = execute(tmp_path, command(framework, "num_gpus_per_worker=1"), CUDA_VISIBLE_DEVICES="99")
    assert status
    assert f"was promised GPUs, and {framework} sees none" in output
    assert not (tmp_path / "went on").exists()
