"""Programs that use the callbacks as the manual of release 0.1.0 says. They run on that release and on today's code.

python -m tests.released.callback_programs FOLDER CASE...  resumes each case from its checkpoints in FOLDER
"""

import contextlib
import importlib
import itertools
import json
import os
import sys
import threading
from pathlib import Path

from tfx_k8s_trainer import worker

STORED = Path(__file__).parent / "checkpoints"
ROWS = str(STORED / "rows.parquet")
BATCH, STEPS_PER_EPOCH, EPOCHS = 8, 4, 4
_attempts = itertools.count(1)


class CrashError(Exception):
    pass


def keras_fit(every_steps, count_step, library="keras"):
    keras = importlib.import_module(library)
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1, kernel_initializer="ones")])
    on_jax = keras.backend.backend() == "jax"
    model.compile(keras.optimizers.Adam(0.1), "mse", run_eagerly=not on_jax)  # tracing would take most of the time
    callback = worker.keras_callback(model, every_steps=every_steps)

    def pair(batch):
        return batch["x"], batch["y"][:, None]

    options = {"shuffle": True, "epochs": None, "start_step": callback.step}
    if on_jax:
        data = (pair(batch) for batch in worker.batches(ROWS, BATCH, **options))
    else:
        data = worker.tf_dataset(model.distribute_strategy, ROWS, BATCH, pair, **options)
    others = [
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: logs and count_step()),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.1 / (epoch + 1)),
    ]
    model.fit(
        data,
        epochs=EPOCHS,
        steps_per_epoch=STEPS_PER_EPOCH,
        initial_epoch=callback.epoch,
        callbacks=[*others, callback],
        verbose=0,
    )
    return model.get_weights()[0].ravel().tolist()


def tf_keras_fit(every_steps, count_step):
    return keras_fit(every_steps, count_step, "tf_keras")


def _linear():
    import torch

    layer = torch.nn.Linear(3, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    return layer


def lightning_fit(every_steps, count_step, gives_start_step=True):
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = _linear()

        def training_step(self, batch):
            count_step()
            return (self.net(batch["x"])[:, 0] - batch["y"]).square().mean()

        def configure_optimizers(self):
            adam = torch.optim.Adam(self.parameters(), 0.1)
            return [adam], [torch.optim.lr_scheduler.ExponentialLR(adam, 0.8)]

    model = Model()
    callback = worker.lightning_callback(every_steps=every_steps)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=EPOCHS, callbacks=[callback], enable_model_summary=False, **quiet)
    start = {"start_step": callback.step} if gives_start_step else {}
    rows = worker.torch_dataset(ROWS, BATCH, shuffle=True, **start)
    trainer.fit(model, torch.utils.data.DataLoader(rows, batch_size=None), ckpt_path=callback.checkpoint)
    return model.net.weight.flatten().tolist()


def transformers_fit(every_steps, count_step):
    import torch
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = _linear()

        def forward(self, x, y):
            count_step()
            return {"loss": (self.net(x)[:, 0] - y).square().mean()}

    model = Model()
    callback = worker.transformers_callback(every_steps=every_steps)
    arguments = transformers.TrainingArguments(
        "output", BATCH, num_train_epochs=EPOCHS, learning_rate=0.1, use_cpu=True, disable_tqdm=True
    )
    rows = worker.torch_dataset(ROWS, BATCH, rows=True, shuffle=True)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback])
    trainer.train(resume_from_checkpoint=callback.checkpoint)
    return model.net.weight.flatten().tolist()


# Each case's program, and the step of its stored checkpoint.
CASES = {
    "keras-tensorflow": (keras_fit, 6),
    "tf_keras": (tf_keras_fit, 6),
    "keras-jax": (keras_fit, 6),
    "lightning": (lightning_fit, 6),
    "lightning-last-batch-left": (lightning_fit, 7),
    "lightning-epoch-end": (lightning_fit, 8),
    "transformers": (transformers_fit, 6),
}


def attempt(fit, folder, every_steps=1000, crashes_after=None, **options):
    """As the only rank of a run whose checkpoints are in the folder."""
    place = {"rank": 0, "world_size": 1, "local_rank": 0, "attempt": next(_attempts), "checkpoint_dir": str(folder)}
    os.environ["TFX_K8S_TRAINER_CONTEXT"] = json.dumps(place)
    steps = 0
    weights = None

    def count_step():
        nonlocal steps
        if steps == crashes_after:
            raise CrashError
        steps += 1

    with contextlib.suppress(CrashError):
        weights = fit(every_steps, count_step, **options)
    for thread in threading.enumerate():  # the last save
        if thread.name == "worker.Checkpoints":
            thread.join()
    return {"steps": steps, "weights": weights}


def resume(folder, case):
    fit, _ = CASES[case]
    outcomes = {}
    if case == "lightning":
        try:
            outcomes["without start_step"] = attempt(fit, folder, gives_start_step=False)
        except ValueError as error:
            outcomes["without start_step"] = str(error)
    outcomes["once"] = attempt(fit, folder)
    # What is saved after the upgrade must resume too: first in the same epoch, and then in a later one.
    attempt(fit, folder, every_steps=1, crashes_after=1)
    attempt(fit, folder, every_steps=1, crashes_after=4)
    outcomes["after two more crashes"] = attempt(fit, folder)
    return outcomes


if __name__ == "__main__":
    root, *cases = sys.argv[1:]
    os.chdir(root)
    Path("outcomes.json").write_text(json.dumps({case: resume(Path(root, case), case) for case in cases}))
