"""A model that notes every row that it is given, and its process's peak memory."""

import os
import time
import uuid
from pathlib import Path


def predict_fn(model_dir):
    notes = Path(os.environ["NOTES"], uuid.uuid4().hex)

    def predict(batch):
        with notes.with_suffix(".ids").open("ab") as ids:
            ids.write(batch["id"].tobytes())
        with notes.with_suffix(".kib").open("a") as peaks:
            print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0], file=peaks)
        time.sleep(0.02)  # so that the run outlasts its evictions
        return batch["id"] * 2

    return predict
