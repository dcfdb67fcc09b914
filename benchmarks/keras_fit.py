"""Rows a second of one-machine Keras modules: two local workers with a core each, against one such worker.

The peer is what a TFJob would run: tf_keras under TensorFlow's own MultiWorkerMirroredStrategy, without our patches.
"""

import functools
import os
import statistics
import tempfile
from collections.abc import Iterator

import tfx_k8s_trainer
from benchmarks.harness.session import Figures, Session
from benchmarks.harness.tables import Target, column, compared, comparison, table
from benchmarks.workloads import keras_modules

_STEPS = {"images": 5, "table": 300, "text": 8}  # in an epoch
_TITLES = {"images": "Convolutions, batch 256", "table": "Small model, batch 40", "text": "8,000 outputs a token"}
_TARGETS = {"images": Target("at least", 1.7)}


def measure(session: Session) -> Iterator[str]:
    against_one = []
    against_peer = []
    input_shares = []
    with tempfile.TemporaryDirectory() as folder:
        for module, title in _TITLES.items():
            path = f"{folder}/{module}.tfrecord"
            keras_modules.write_examples(module, path)
            config = {"module": module, "path": path, "steps": 2 if session.smoke else _STEPS[module]}
            run = functools.partial(_run, folder, config)
            sides = {
                "one": functools.partial(run, "keras", 1),
                "two": functools.partial(run, "keras", 2),
                "two, tf_keras": functools.partial(run, "tf_keras", 2),
                "peer": functools.partial(run, "tf_keras", 2, is_patched=False),
            }
            results = session.in_turn(sides, rounds=3, warm_up={})
            rows = {side: column(rounds, "rows") for side, rounds in results.items()}
            against_one.append(compared(title, rows["two"], rows["one"], _TARGETS.get(module)))
            against_peer.append(compared(title, rows["two, tf_keras"], rows["peer"], None))
            shares = [statistics.median(column(results[side], "input")) for side in ("one", "two")]
            input_shares.append([title, *(f"{share:.1%}" for share in shares)])
    yield comparison("One worker", *against_one, ours="Two workers, rows a second")
    yield comparison("TensorFlow's own strategy", *against_peer, ours="Two workers, tf_keras")
    yield table(["The input's share of a step", "One worker", "Two workers"], input_shares)


def _run(root: str, config: dict[str, object], library: str, workers: int, is_patched: bool = True) -> Figures:
    strategy = "MirroredStrategy" if is_patched else "MultiWorkerMirroredStrategy"
    config = {**config, "library": library, "strategy": strategy, "cores": sorted(os.sched_getaffinity(0))}
    args = {"backend": "local", "num_workers": workers, "independent_ranks": not is_patched}
    return tfx_k8s_trainer.run(keras_modules.train, config, root=root, training_args=args).value
