"""`worker.torch_dataset` and `worker.batches` under transformers.Trainer, on two ranks."""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap

import pytest

from tests.support.records import ids, write_numbered
from tfx_k8s_trainer import worker
from tfx_k8s_trainer.worker._data.options import CACHE_VARIABLE

WITH_TRANSFORMERS = """
    import json, os, sys
    import torch, transformers
    from tfx_k8s_trainer import worker

    files, folder, held_out = sys.argv[1:]
    rank = int(os.environ["RANK"])
    place = {"rank": rank, "world_size": 2, "local_rank": rank, "attempt": 1, "checkpoint_dir": ""}
    os.environ["TFX_K8S_TRAINER_CONTEXT"] = json.dumps(place)

    class Model(torch.nn.Linear):
        def forward(self, id):
            self.seen.append(id.tolist())
            return {"loss": super().forward(id[:, None].float()).mean()}

    class Plain(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"id": row} for batch in worker.batches(files, 8, shuffle=True, epochs=2) for row in batch["id"])

    def trained(dataset, **options):
        model = Model(1, 1)
        model.seen = []
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=4, use_cpu=True, ddp_backend="gloo", save_strategy="no", **options
        )
        transformers.Trainer(model, arguments, train_dataset=dataset).train()
        return model.seen

    class Echo(torch.nn.Linear):
        def forward(self, id):
            return {"logits": id}

    class PlainHeldOut(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"id": row} for batch in worker.batches(f"{held_out}/26/*", 4) for row in batch["id"])

    def predicted(dataset, size=2, **options):
        arguments = transformers.TrainingArguments(
            folder, per_device_eval_batch_size=size, use_cpu=True, ddp_backend="gloo", **options
        )
        return transformers.Trainer(Echo(1, 1), arguments).predict(dataset).predictions.tolist()

    def rows(count, **options):
        return worker.torch_dataset(f"{held_out}/{count}/*", 4, rows=True, **options)

    sharding = {"accelerator_config": {"dispatch_batches": False}}
    predictions = [
        predicted(rows(26)),
        predicted(rows(26, drop_remainder=False)),
        predicted(rows(26), size=8, dataloader_num_workers=2),
        predicted(PlainHeldOut()),
        predicted(rows(26), **sharding),
        predicted(rows(26), size=8, **sharding),
        predicted(rows(25)),
        predicted(rows(25), **sharding),
    ]

    def ready():
        return worker.torch_dataset(files, 8, rows=True, shuffle=True)

    seen = [
        trained(ready(), num_train_epochs=2),
        trained(ready(), num_train_epochs=2, dataloader_num_workers=2),
        trained(ready(), num_train_epochs=2, accelerator_config={"dispatch_batches": False}),
        trained(ready(), num_train_epochs=2, accelerator_config={"dispatch_batches": False}, dataloader_num_workers=2),
        trained(Plain(), max_steps=16),
    ]
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump([seen, predictions], file)
"""


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers and accelerate")
def test_transformers_does_not_shard_the_shares_again_and_predicts_each_row_once(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    files = write_numbered(tmp_path, [69])
    for count in (25, 26):
        (tmp_path / f"held-out/{count}").mkdir(parents=True)
        write_numbered(tmp_path / f"held-out/{count}", [count])
    (tmp_path / "script.py").write_text(textwrap.dedent(WITH_TRANSFORMERS))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", tmp_path / "script.py", files, tmp_path, tmp_path / "held-out"]
    subprocess.run(command, env={**os.environ, "HF_HUB_OFFLINE": "1"}, check=True)
    steps = ids(worker.batches(files, 8, shuffle=True, epochs=2))
    for rank, share in enumerate([slice(4), slice(4, 8)]):
        seen, predictions = json.loads((tmp_path / f"{rank}.json").read_text())
        assert seen == [[step[share] for step in steps]] * 5
        assert predictions == [list(range(26))] * 6 + [list(range(25))] * 2
