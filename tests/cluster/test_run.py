"""The engine without a pipeline, on real pods."""

import base64
import os

import pytest

import tfx_k8s_trainer
from tests.support import cli, without_tfx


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
