"""`run()` and the `run` command, without TFX, on real pods."""

import base64
import os

import pytest

import tfx_k8s_trainer
from tests.support import cli, without_tfx
from tests.support.wheels import wheel


@pytest.fixture
def args(cluster, namespace, monkeypatch):
    cli.hold_only_the_role(namespace, monkeypatch)
    yield {**namespace.args, "image": cluster.lean_image}
    namespace.assert_empty()


def test_a_jax_function_trains_on_two_pods(namespace, args, tmp_path):
    without_tfx.check_jax_function(tmp_path, namespace.root, args)


def test_a_pytorch_script_trains_on_two_pods(namespace, args, tmp_path):
    without_tfx.check_pytorch_script(tmp_path, namespace.root, args)


def test_a_config_near_the_limit_arrives(namespace, args):
    config = base64.b64encode(os.urandom(900_000)).decode()
    result = tfx_k8s_trainer.run(lambda text: len(text), config, root=namespace.root, training_args=args)  # noqa: PLW0108
    assert result.value == len(config)


def test_packages_and_included_files_reach_the_pods(cluster, namespace, args, tmp_path, monkeypatch):
    def train():
        import extra

        with open("settings/rate.txt") as file:
            return extra.NAME, file.read()

    monkeypatch.chdir(tmp_path)
    (tmp_path / "settings").mkdir()
    (tmp_path / "settings/rate.txt").write_text("0.1")
    wheel(namespace.root / "index", "extra")
    index = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(namespace.root / "index")}
    more = {"packages": ["extra"], "include": ["settings"], "env": index, "image": cluster.image, "privileged": False}
    result = tfx_k8s_trainer.run(train, root=namespace.root, training_args=args | more | {"num_workers": 2})
    assert result.value == ["extra", "0.1"]
