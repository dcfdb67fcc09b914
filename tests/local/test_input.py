"""`worker.batches` beside the real frameworks, each in a process of its own."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from tests.support.records import ids, write, write_numbered
from tfx_k8s_trainer import worker


def printed_by(tmp_path, script, *arguments, **env):
    """The JSON on the script's last line of output."""
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py", *map(str, arguments)],
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_importing_the_api_loads_only_the_standard_library_and_reading_no_framework(tmp_path):
    script = """
        import json, sys

        def loaded():
            return {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names

        before = loaded()
        from tfx_k8s_trainer import worker
        imported = loaded() - before
        next(worker.batches(sys.argv[1], 1, epochs=None))
        print(json.dumps([sorted(imported), sorted(loaded())]))
    """
    imported, after_reading = printed_by(tmp_path, script, write_numbered(tmp_path, [2], "gzip"))
    assert imported == ["tfx_k8s_trainer"]
    assert not {"tensorflow", "tfx", "tfx_bsl", "apache_beam", "pyarrow"} & set(after_reading)


def test_data_loader_workers_keep_the_order(tmp_path):
    script = """
        import json, sys
        import torch
        from tfx_k8s_trainer import worker

        class Numbers(torch.utils.data.IterableDataset):
            def __iter__(self):
                return worker.batches(sys.argv[1], 4, shuffle=True, epochs=2, start_step=1)

        if __name__ == "__main__":
            loaders = [
                torch.utils.data.DataLoader(Numbers(), batch_size=None, num_workers=count, multiprocessing_context=how)
                for count, how in [(0, None), (3, "fork"), (2, "spawn")]
            ]
            print(json.dumps([[batch["id"].tolist() for batch in loader] for loader in loaders]))
    """
    files = write_numbered(tmp_path, [9, 14], text=[b"stays in NumPy"])
    second_of_two = {"rank": 1, "world_size": 2, "local_rank": 0, "attempt": 1, "checkpoint_dir": ""}
    shares = [step[2:] for step in ids(worker.batches(files, 4, shuffle=True, epochs=2, start_step=1))]
    assert printed_by(tmp_path, script, files, TFX_K8S_TRAINER_CONTEXT=json.dumps(second_of_two)) == [shares] * 3


def test_jax_arrays_are_split_over_the_devices_and_never_wrap_around(tmp_path):
    script = """
        import json, sys
        import numpy as np
        from tfx_k8s_trainer import worker

        def error(values):
            try:
                worker.jax_arrays({"x": np.array(values)})
            except (TypeError, ValueError) as caught:
                return str(caught)

        array = worker.jax_arrays(next(worker.batches(sys.argv[1], 4)))["id"]
        errors = [error(values) for values in ([b"a", b"b"], [2**31, 0], [1, 2, 3])]
        print(json.dumps([[shard.data.tolist() for shard in array.addressable_shards], *errors]))
    """
    shards, text, large, odd = printed_by(tmp_path, script, write_numbered(tmp_path, [4]), JAX_NUM_CPU_DEVICES="2")
    assert shards == [[0, 1], [2, 3]]
    assert "Turn 'x' into numbers" in text
    assert "JAX_ENABLE_X64" in large
    assert "3 rows do not divide among 2 devices" in odd


WITH_TENSORFLOW = """
    import json, sys
    import tensorflow as tf
    from tfx_k8s_trainer import worker

    def error(*arguments, **options):
        try:
            worker.tf_dataset(*arguments, **options)
        except (TypeError, ValueError) as caught:
            return str(caught)

    written, parquet = sys.argv[1:]
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with tf.io.TFRecordWriter(written, "GZIP") as writer:
        for number in range(5):
            example = tf.train.Example()
            example.features.feature["id"].int64_list.value.append(number)
            example.features.feature["ints"].int64_list.value.extend([-number, 2**40][:number])
            example.features.feature["floats"].float_list.value.append(number / 2)
            example.features.feature["text"].bytes_list.value.append(b"a" * number)
            writer.write(example.SerializeToString())

    dataset = worker.tf_dataset(strategy, written, 4, lambda batch: (batch["id"], batch), drop_remainder=False)
    steps = [strategy.experimental_local_results(batch) for batch in dataset]
    tf.io.gfile.copy(written, "ram://data/records")
    tf.io.gfile.copy(parquet, "ram://data/table")
    print(json.dumps({
        "replicas": [[ids[batch["_mask"]].numpy().tolist() for ids, batch in step] for step in steps],
        "values": {name: str(tensor.numpy().tolist()) for name, tensor in steps[0][1][1].items()},
        "errors": [error(strategy, written, 3), error(written, 4, 4), error(strategy, written, 4, epoch=1)],
        "gfile": [next(worker.batches(f"ram://data/{name}", 2))["id"].tolist() for name in ("records", "table")],
    }))
"""


@pytest.fixture(scope="module")
def tensorflow_saw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorflow")
    parquet = write(folder / "table", [{"id": [7]}, {"id": [8]}], "parquet")
    return printed_by(folder, WITH_TENSORFLOW, folder / "records", parquet)


def test_replicas_of_one_worker_split_its_share(tensorflow_saw):
    assert tensorflow_saw["replicas"] == [[[0, 1], [2, 3]], [[4], []]]


def test_what_tensorflow_wrote_is_read_back(tensorflow_saw):
    assert tensorflow_saw["values"] == {
        "_mask": "[True, True]",
        "floats": "[1.0, 1.5]",
        "id": "[2, 3]",
        "ints": f"[[-2, {2**40}], [-3, {2**40}]]",
        "text": "[b'aa', b'aaa']",
    }


def test_mistakes_fail_at_the_call(tensorflow_saw):
    odd, no_strategy, misspelt = tensorflow_saw["errors"]
    assert "do not divide among 2 replicas" in odd
    assert "strategy first" in no_strategy
    assert "no option 'epoch'" in misspelt


def test_uris_that_only_tensorflow_can_open(tensorflow_saw):
    assert tensorflow_saw["gfile"] == [[0, 1], [7, 8]]
