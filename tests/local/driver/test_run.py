"""`run()` and the `run` command, without TFX, on local workers."""

import functools
import json
import os
import threading

import pytest

import tfx_k8s_trainer
from dev.stores import buckets
from tests.support import cli, without_tfx
from tests.support.functions import run
from tfx_k8s_trainer import ConfigError, TrainingError, worker


def test_a_jax_function_trains_with_its_root_on_s3(tmp_path, sandbox):
    root = f"{buckets.S3(sandbox).root}/team"
    without_tfx.check_jax_function(tmp_path, root, {"backend": "local"}, sandbox.popen)


def test_a_pytorch_script_trains_as_under_torchrun(tmp_path):
    without_tfx.check_pytorch_script(tmp_path, tmp_path / "root", {"backend": "local"})


def test_a_tensorflow_function_trains(tmp_path):
    def train():
        import tensorflow as tf

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        me = worker.context()
        return int(strategy.reduce("SUM", strategy.run(lambda: tf.constant(me.rank + 1)), axis=None)), me.num_workers

    assert run(tmp_path, train, framework="tensorflow", num_workers=2).value == [3, 2]


def test_an_importable_function_goes_by_name_and_a_finished_run_is_not_reused(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").write_text("import os\ndef train(a, b): return [a, b, __file__, os.getpid()]")
    monkeypatch.syspath_prepend(tmp_path)
    function = functools.partial(__import__("mine").train, b=2)
    first, second = (run(f"file://{tmp_path}/root", function, None) for _ in range(2))
    assert first.value[:2] == [None, 2]
    assert not first.value[2].startswith(str(tmp_path))
    assert first.run_dir != second.run_dir


def test_a_failed_run_is_resumed_by_the_same_call_with_resume_also_with_other_placement(tmp_path, caplog):
    def train():
        os.makedirs(worker.context().checkpoint_dir + "/seen", exist_ok=worker.context().attempt > 1)
        assert worker.context().attempt > 1
        return os.listdir(worker.context().checkpoint_dir)

    with pytest.raises(TrainingError, match="AssertionError"):
        run(tmp_path, train)
    assert run(tmp_path, train, resume=True, num_workers=2, memory_per_worker="8Gi").value == ["seen"]
    assert "resuming it" in caplog.text


def test_a_value_that_is_not_json_is_a_clear_error_and_not_retried(tmp_path):
    with pytest.raises(TrainingError, match=r"rank 0 returned a value that is not JSON .*set"):
        run(tmp_path, lambda: {1}, max_restarts=5)
    assert len(json.loads(next(tmp_path.glob("runs/*/run.json")).read_text())["attempts"]) == 1


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ([lambda: LOCK], "cannot be sent to the workers .*lock"),
        ([lambda config: 1, {"a": {1}}], "config is not JSON"),
        ([lambda config: 1], "cannot be called without a config"),
        ([lambda: 1, {}], "cannot be called with the config"),
        (["train"], "needs a plain function"),
    ],
)
def test_a_call_that_cannot_work_is_refused_before_anything_is_made(tmp_path, call, expected):
    with pytest.raises(ConfigError, match=expected):
        run(tmp_path, *call)
    assert list(tmp_path.iterdir()) == []


def test_a_bad_root_or_script_is_named(tmp_path):
    with pytest.raises(ConfigError, match="nosuch:// paths need a driver"):
        tfx_k8s_trainer.run(lambda: 1, root="nosuch://bucket", training_args={"backend": "local"})
    words = ["run", "--root", tmp_path, "--set", "backend=local"]
    assert "absent.py: No such file" in cli.error(*words, tmp_path / "absent.py")
    (tmp_path / "fails.py").write_text("raise SystemExit(4)")
    assert "rank 0 called sys.exit(4)" in cli.error(*words, tmp_path / "fails.py")
