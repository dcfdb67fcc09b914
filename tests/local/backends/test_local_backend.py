"""A Trainer on the local backend, with real processes."""

import json
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from tests.support import cli, direct
from tests.support.training import TIMEOUT_SECONDS, Training
from tests.support.waiting import wait_for
from tfx_k8s_trainer import ConfigError

# A rank that returns ends it. One that is killed cannot.
START_A_CHILD = """
import atexit, subprocess
atexit.register(subprocess.Popen(["sleep", "600"], start_new_session=True).terminate)
"""


def local(root, source=None, **args):
    return Training(root, {"backend": "local", "num_workers": 2, **args}, source)


def processes_of(training):
    """The agents, the ranks, and a child that rank 1 starts."""
    ranks = [psutil.Process(training.started(rank)["pid"]) for rank in (0, 1)]
    training.order(1, START_A_CHILD)
    return [*(rank.parent() for rank in ranks), *ranks, *wait_for(ranks[1].children, "the child")]


def wait_until_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, processes)), "every process to end")


def saved_by_rank(model):
    return [json.loads(path.read_text()) for path in sorted(Path(model.uri, "Format-Serving").iterdir())]


def test_cluster_arguments_are_ignored_and_no_process_is_left(tmp_path):
    training = local(
        tmp_path, image="absent", queue="team", volumes={"/x": {"emptyDir": {}}}, env={"A": "$(B)"}
    ).start()
    processes = processes_of(training)
    assert training.started(1)["env"]["A"] == "$(B)"
    training.finish().result()
    assert (training.saved()["rank"], training.saved()["world_size"]) == (0, 2)
    wait_until_gone(processes)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=lambda number: number.name)
def test_no_process_or_temporary_file_outlives_the_driver_and_orphan_timeout(tmp_path, number):
    training = local(tmp_path, orphan_timeout=2)
    driver = training.spawn()
    processes = processes_of(training)
    os.kill(driver.pid, number)
    driver.join(TIMEOUT_SECONDS)
    wait_until_gone(processes)
    assert not os.path.exists(training.started(0)["env"]["TFX_K8S_TRAINER_SCRATCH"])


@pytest.mark.parametrize(("number", "outcome"), [(signal.SIGKILL, "crashed"), (signal.SIGTERM, "preempted")])
@pytest.mark.parametrize("victim", [0, 1, 3], ids=["coordinator", "agent", "rank"])
def test_a_signal_restarts_the_group(tmp_path, victim, number, outcome):
    training = local(tmp_path, max_restarts=1).start()
    processes = processes_of(training)
    processes[victim].send_signal(number)
    assert (training.started(0, attempt=2)["first_step"] > 0) == (outcome == "preempted")
    wait_until_gone([processes[victim], *processes[2:]])
    assert [agent.is_running() for index, agent in enumerate(processes[:2]) if index != victim] == [True] * (
        1 + (victim > 1)
    )
    training.finish().result()
    assert training.outcomes() == [outcome, "succeeded"]


def test_a_handler_of_the_users_gets_sigterm_on_every_rank(tmp_path):
    source = """
        import os, pathlib, signal, threading
        from tfx_k8s_trainer import worker

        def run_fn(fn_args):
            context, told = worker.context(), threading.Event()
            signal.signal(signal.SIGTERM, lambda *_: told.set())
            pathlib.Path(fn_args.custom_config["control"], f"ready-{context.rank}").write_text(str(os.getppid()))
            while not told.wait(0.05):
                pass
            print("told")
    """
    training = local(tmp_path, source, max_preemptions=0).start()
    ready = [training.control / f"ready-{rank}" for rank in (0, 1)]
    wait_for(lambda: all(path.exists() and path.read_text() for path in ready), "the handlers", TIMEOUT_SECONDS)
    os.kill(int(ready[1].read_text()), signal.SIGTERM)
    assert "rank 1 received SIGTERM" in training.error()
    assert [training.log(rank) for rank in (0, 1)] == ["told\n", "told\n"]


def test_a_driver_that_slept_past_its_lease_says_so_and_trains_on(tmp_path):
    training = local(tmp_path, orphan_timeout=2)
    driver = training.spawn()
    processes = processes_of(training)
    os.kill(driver.pid, signal.SIGSTOP)
    try:
        wait_until_gone(processes[2:])
    finally:
        os.kill(driver.pid, signal.SIGCONT)
    assert training.started(0, attempt=2)["first_step"] > 0
    training.finish()
    driver.join(TIMEOUT_SECONDS)
    assert training.outcomes() == ["preempted", "succeeded"]
    assert "lease ran out" in training.record()["attempts"][0]["cause"]


def orphaned(tmp_path, **args):
    training = local(tmp_path, **args)
    training.is_new_each_time = True
    driver = training.spawn()
    processes = processes_of(training)
    driver.kill()
    driver.join()
    return training, processes


def test_the_next_driver_adopts_the_workers_and_replaces_one_that_died_meanwhile(tmp_path, caplog):
    training, processes = orphaned(tmp_path, max_restarts=1)
    (code,) = tmp_path.glob("**/runs/*/code.zip")
    code.unlink()  # as by a driver that was interrupted before it had adopted them
    processes[1].kill()
    training.start().started(1, attempt=2)
    assert "Adopting" in caplog.text
    assert psutil.Process(training.started(0, attempt=2)["pid"]).parent() == processes[0]
    training.finish().result()
    assert training.outcomes() == ["crashed", "succeeded"]
    assert "[rank 1] rank 1 starts" in caplog.text
    wait_until_gone(processes)


@pytest.mark.parametrize("change", [{"env": {"A": "1"}}, {"resume": False}], ids=["other work", "resume"])
def test_a_run_that_is_not_taken_over_is_named_and_can_be_listed_and_stopped(tmp_path, caplog, change):
    training, processes = orphaned(tmp_path)
    name = training.run_dir.name
    training.args.update(change)
    training.start()
    wait_for(lambda: f"The earlier run {name} still holds machines" in caplog.text, "the warning", TIMEOUT_SECONDS)
    (listed,) = [run for run in cli.data("list") if run["name"] == name]
    assert (listed["attached"], listed["running"]) == (False, 2)
    assert cli.invoke("stop", name).stdout == f"{name} stopped\n"
    wait_until_gone(processes)
    training.finish().result()


def test_a_checkpoint_folder_has_one_writer(tmp_path):
    first = local(tmp_path, checkpoint_dir=str(tmp_path / "checkpoints")).start()
    first.started(0)
    error = local(tmp_path, checkpoint_dir=str(tmp_path / "checkpoints")).start().error(ConfigError)
    assert f"The run {first.run_dir.name} is still writing" in error
    cli.invoke("stop", first.run_dir.name)
    assert "stopped" in first.error()
    assert (tmp_path / "checkpoints" / "step-0").exists()


def test_a_finished_runs_checkpoint_is_not_resumed_by_the_next_use_of_its_output(tmp_path):
    (tmp_path / "module.py").write_text(
        "import os\n"
        "from tfx_k8s_trainer import worker\n"
        "def run_fn(fn_args):\n"
        "    open(worker.context().checkpoint_dir + '/done', 'x').close()\n"
        "    open(fn_args.serving_model_dir, 'w').write(fn_args.custom_config['text'])\n"
    )
    for text in ("first", "second"):
        call = {"custom_config": {"text": text}, "module_file": str(tmp_path / "module.py")}
        model, _ = direct.do(tmp_path, {"backend": "local"}, **call)
        assert (Path(model.uri, "Format-Serving").read_text(), model.get_int_custom_property("attempts")) == (text, 1)


def test_the_machines_gpus_are_divided_between_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    training = local(tmp_path, num_gpus_per_worker=2).finish().start()
    assert [training.started(rank)["env"]["CUDA_VISIBLE_DEVICES"] for rank in (0, 1)] == ["4,5", "6,7"]
    training.result()
    assert "than the 4 visible" in local(tmp_path, num_gpus_per_worker=3).start().error(ConfigError)


def test_a_framework_that_sees_no_gpu_does_not_train(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    source = "import time, jax\ndef run_fn(fn_args): jax.numpy.ones(1); time.sleep(600)"
    training = local(tmp_path, source, framework="jax", num_workers=1, num_gpus_per_worker=1).start()
    assert "was promised GPUs, and jax sees none" in training.error()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import absent_library", "No module named 'absent_library'"),
        ("def run_fn(:", "SyntaxError"),
        ("def train(fn_args): pass", "found no function run_fn"),
    ],
)
def test_a_module_that_cannot_be_loaded_says_why(tmp_path, source, expected):
    assert expected in local(tmp_path, source).start().error().splitlines()[0]


def test_a_model_that_orbax_is_still_saving_is_not_published(tmp_path):
    source = """
        import os

        def run_fn(fn_args):
            os.makedirs(fn_args.serving_model_dir + "/params.orbax-checkpoint-tmp")
            open(fn_args.serving_model_dir + "/params.orbax-checkpoint-tmp/_METADATA", "w").write("{}")
    """
    assert "wait_until_finished" in local(tmp_path, source).start().error()


def test_no_cluster_is_an_error_that_mentions_the_local_backend(tmp_path, monkeypatch):
    assert '"backend": "local"' in Training(tmp_path, {}).start().error(ConfigError)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"https://127.0.0.1:{closed.getsockname()[1]}"}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        error = Training(tmp_path, {}).start().error(ConfigError)
    assert "Cannot reach the cluster" in error
    assert '"backend": "local"' in error


def test_a_script_written_for_jaxjob_works_unchanged(tmp_path):
    source = """
        import json, os, sys
        import jax
        from jax.experimental import multihost_utils

        UP_AT_IMPORT = jax.distributed.is_initialized()

        def run_fn(fn_args):
            address = f"{os.environ['COORDINATOR_ADDRESS']}:{os.environ['COORDINATOR_PORT']}"
            jax.distributed.initialize(address, int(os.environ["NUM_PROCESSES"]), int(os.environ["PROCESS_ID"]))
            ids = multihost_utils.process_allgather(jax.numpy.array(jax.process_index())).tolist()
            os.makedirs(fn_args.serving_model_dir, exist_ok=True)
            with open(f"{fn_args.serving_model_dir}/{jax.process_index()}", "w") as file:
                json.dump([UP_AT_IMPORT, ids, sorted({"tensorflow", "tfx", "apache_beam"} & set(sys.modules))], file)
    """
    proxy = {"http_proxy": "http://127.0.0.1:9", "https_proxy": "http://127.0.0.1:9"}
    assert saved_by_rank(local(tmp_path, source, framework="jax", env=proxy).run()) == [[True, [0, 1], []]] * 2


def test_a_plain_torchrun_script_works_with_one_worker_and_spawned_loaders(tmp_path):
    source = """
        import json, os, sys
        import torch
        from tfx_k8s_trainer import worker

        class WorldSizes(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                return worker.context().world_size

        def run_fn(fn_args):
            torch.distributed.init_process_group()
            start = ["spawn", "fork"][torch.distributed.get_rank()]
            total = sum(torch.utils.data.DataLoader(WorldSizes(), num_workers=1, multiprocessing_context=start))
            torch.distributed.all_reduce(total)
            torch.distributed.destroy_process_group()
            os.makedirs(fn_args.serving_model_dir, exist_ok=True)
            with open(f"{fn_args.serving_model_dir}/{os.environ['LOCAL_RANK']}", "w") as file:
                json.dump([total.item(), sorted({"tensorflow", "tfx", "apache_beam"} & set(sys.modules))], file)
    """
    model = local(tmp_path, source, framework="pytorch", num_workers=1, processes_per_worker=2).run()
    assert saved_by_rank(model) == [[8, []]] * 2


def test_the_keras_switch_that_transform_leaks_does_not_reach_workers(tmp_path):
    import tensorflow_transform  # noqa: F401

    assert os.environ["TF_USE_LEGACY_KERAS"] == "1"
    training = local(tmp_path, num_workers=1).finish().start()
    assert "TF_USE_LEGACY_KERAS" not in training.started(0)["env"]
    training.result()


def test_a_module_that_imports_transform_has_the_keras_of_the_pipelines_process(tmp_path):
    source = """
        import json, os
        import tensorflow as tf
        import tensorflow_transform

        def run_fn(fn_args):
            os.makedirs(fn_args.serving_model_dir)
            with open(f"{fn_args.serving_model_dir}/0", "w") as file:
                json.dump(tf.keras.Model.__module__, file)
    """
    import tensorflow as tf

    assert tf.keras.Model.__module__.startswith("keras.")
    assert saved_by_rank(local(tmp_path, source, num_workers=1).run()) == [tf.keras.Model.__module__]


def test_no_other_framework_and_no_absent_tpu_trains_on_the_cpu_in_silence(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    training = local(tmp_path, "import torch\ndef run_fn(fn_args): pass", num_workers=1, num_gpus_per_worker=1).start()
    assert "was promised GPUs, and pytorch sees none" in training.error()
    local(tmp_path, num_workers=1, framework="pytorch", tpu={"type": "v5e", "topology": "2x2"}).finish().run()
    assert "may train on the CPU" in caplog.text
