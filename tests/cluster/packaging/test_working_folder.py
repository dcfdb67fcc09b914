"""On real pods: what a program writes in its working folder, and the caller's absolute paths."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tfx_k8s_trainer
from tests.local.packaging.test_working_files import files_in
from tests.support.waiting import wait_for
from tfx_k8s_trainer._config.args import parse
from tfx_k8s_trainer._config.resolve import resolve
from tfx_k8s_trainer._driver.direct import run_script

SCRIPT = """
import os, pathlib, signal, sys, time
rank, progress = os.environ["RANK"], pathlib.Path(os.environ["TFX_K8S_TRAINER_CHECKPOINT_DIR"], "resumed")
told = []
if not progress.exists():
    os.makedirs("tmp", exist_ok=True)
    pathlib.Path(f"tmp/early-{rank}").write_text("before the loss")
    signal.signal(signal.SIGTERM, lambda *_: told.append(True))
    pathlib.Path(sys.argv[2], f"began-{rank}").touch()
    while not told:
        time.sleep(0.1)
    time.sleep(8)  # the replacement pod starts meanwhile
    pathlib.Path(f"tmp/late-{rank}").write_text("in the grace period")
    sys.exit()
pathlib.Path("./model.pt").write_text(f"{rank} {open(sys.argv[1]).read()}")
pathlib.Path(__file__).with_name("beside.txt").write_text("same")
"""


@pytest.fixture
def vocabulary(tmp_path):
    (tmp_path / "vocabulary.txt").write_text("words")
    return str(tmp_path / "vocabulary.txt")


def test_a_scripts_files_outlast_a_deleted_pod_and_an_included_absolute_path_opens(
    cluster, namespace, tmp_path, vocabulary
):
    (tmp_path / "train.py").write_text(SCRIPT)
    notes = namespace.root / "notes"
    notes.mkdir()
    args = {"image": cluster.lean_image, "framework": "pytorch", "num_workers": 2, "independent_ranks": True}
    args = resolve(parse({**namespace.args, **args, "include": [vocabulary]}))
    with ThreadPoolExecutor() as pool:
        training = pool.submit(run_script, str(tmp_path / "train.py"), [vocabulary, str(notes)], namespace.root, args)
        wait_for(lambda: len(os.listdir(notes)) == 2 or training.done(), "both ranks")
        for checkpoints in namespace.root.glob("runs/*/checkpoints"):
            (checkpoints / "resumed").touch()
        namespace.kubectl("delete", "pod", "--selector=batch.kubernetes.io/job-completion-index=1", "--wait=false")
        result = training.result()
    assert len(json.loads(Path(result.run_dir, "run.json").read_text())["attempts"]) == 2
    assert files_in(result.output_dir) == {
        "tmp/early-0": b"before the loss",
        "tmp/early-1": b"before the loss",
        "tmp/late-0": b"in the grace period",
        "tmp/late-1": b"in the grace period",
        "model.pt": b"0 words",
        "worker-1/model.pt": b"1 words",
        "beside.txt": b"same",
    }
    namespace.assert_empty()


def test_an_absolute_path_that_a_pod_cannot_make_is_refused_before_training(cluster, namespace, vocabulary):
    template = {"spec": {"containers": [{"name": "worker", "securityContext": {"readOnlyRootFilesystem": True}}]}}
    args = {**namespace.args, "image": cluster.lean_image, "framework": "pytorch", "include": [vocabulary]}
    with pytest.raises(tfx_k8s_trainer.TrainingError, match=r"cannot provide .*vocabulary\.txt, which include"):
        tfx_k8s_trainer.run(
            lambda path: print("trained"),
            vocabulary,
            root=namespace.root,
            training_args=args | {"pod_template": template},
        )
    assert not list(namespace.root.glob("runs/*/attempt-*/logs/*"))
