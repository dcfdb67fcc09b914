"""A gs:// pipeline root, against an object-store server in the cluster's own network."""

import json
import subprocess
import sys

MODULE = """
import json, os
import fsspec
from tfx_k8s_trainer import worker

def run_fn(fn_args):
    context = worker.context()
    checkpoint = f"{context.checkpoint_dir}/rank-{context.rank}"
    rows = [int(x) for batch in worker.batches(fn_args.train_files, batch_size=4) for x in batch["x"].ravel()]
    print("attempt", context.attempt, "read", len(rows))
    worker.report(step=1, rows=len(rows))
    if context.attempt == 1 and context.rank == 1:
        with fsspec.open(checkpoint, "w") as file:
            file.write("saved")
        raise ValueError("once")
    with fsspec.open(f"{fn_args.serving_model_dir}/variables/{context.rank}.json", "w") as file:
        json.dump({"rows": rows, "resumed": fsspec.filesystem("gs").exists(checkpoint)}, file)
"""

TENSORFLOW_MODULE = """
import fsspec
import tensorflow as tf
from tfx_k8s_trainer import worker

def run_fn(fn_args):
    batches = worker.tf_dataset(tf.distribute.MultiWorkerMirroredStrategy(), fn_args.train_files, 4)
    with fsspec.open(f"{fn_args.serving_model_dir}/total", "w") as file:
        file.write(str(sum(int(tf.reduce_sum(batch["x"])) for batch in batches)))
"""

# In a process of its own, as the server can be reached only from the cluster's network.
PIPELINE = """
import json, sys
import fsspec, pyarrow, pyarrow.parquet
from tests.support import direct

store = fsspec.filesystem("gs")
for bucket_folder, args, source in json.loads(sys.argv[1]):
    store.pipe_file(f"{bucket_folder}/code/module.py", source.encode())
    with store.open(f"{bucket_folder}/examples/Split-train/data.parquet", "wb") as file:
        pyarrow.parquet.write_table(pyarrow.table({"x": list(range(8))}), file)
    direct.do(f"gs://{bucket_folder}", args, module_file=f"gs://{bucket_folder}/code/module.py")
store.invalidate_cache()
print(json.dumps({name: store.cat_file(name).decode(errors="replace") for name in store.find("ml")}))
"""


def test_code_data_checkpoints_logs_and_model_go_through_a_bucket(cluster, namespace, store, monkeypatch):
    for name, value in {**store, "KUBECONFIG": str(cluster.state.node_kubeconfig)}.items():
        monkeypatch.setenv(name, value)
    common = {"namespace": namespace.name, "env": store}
    lean = {**common, "num_workers": 2, "framework": "pytorch", "image": cluster.lean_image, "max_restarts": 1}
    runs = [("ml/lean", lean, MODULE), ("ml/tensorflow", {**common, "image": cluster.image}, TENSORFLOW_MODULE)]
    pipeline = cluster.popen([sys.executable, "-c", PIPELINE, json.dumps(runs)], stdout=subprocess.PIPE)
    output, _ = pipeline.communicate()
    assert pipeline.returncode == 0
    files = {name.removeprefix("ml/lean/Trainer/"): text for name, text in json.loads(output).items()}
    shares = [json.loads(files[f"model/1/Format-Serving/variables/{rank}.json"]) for rank in (0, 1)]
    assert sorted(shares[0]["rows"] + shares[1]["rows"]) == list(range(8))
    assert shares[1]["resumed"]
    assert "ValueError: once" in files["model_run/1/attempt-1/logs/rank-1.log"]
    assert "attempt 2 read 4" in files["model_run/1/attempt-2/logs/rank-0.log"]
    assert json.loads(files["model_run/1/run.json"])["metrics"] == {"rows": 4}
    assert files["ml/tensorflow/Trainer/model/1/Format-Serving/total"] == "28"
    namespace.assert_empty()
