"""Trains one module both ways, and describes each result. `__main__` starts it in a process for each module.

The process is its own because TensorFlow chooses its Keras once, at import.
"""

import json
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from ml_metadata import MetadataStore
from tfx import v1 as tfx
from tfx.components import Trainer
from tfx.dsl.components.base.executor_spec import ExecutorClassSpec

from benchmarks.stock_modules import inputs
from benchmarks.stock_modules.catalog import MODULES, TFX_FOLDER, Module
from pipelines.taxi import BEAM_ARGS
from tfx_k8s_trainer import TrainingError, executor

WORKERS = 2
_STEPS = 24
_FIT_LINE = re.compile(r"fit: rank \d+ of \d+ trained on (?P<rows>\d+) of (?P<total>\d+) rows; weights (?P<sum>\S+)")


def on_workers(module: Module, root: Path, step_id: str) -> str:
    arguments = {"backend": "local", "num_workers": WORKERS, "framework": module.framework, "timeout": 600}
    try:
        model_run = _train(
            module,
            root,
            step_id,
            custom_executor_spec=ExecutorClassSpec(executor.GenericExecutor),
            custom_config={executor.TRAINING_ARGS_KEY: arguments},
        )
    except Exception as error:
        return _describe_error(error)
    return _describe_ranks(model_run)


def under_stock_trainer(module: Module, root: Path, step_id: str) -> str:
    try:
        _train(module, root, step_id)
    except Exception as error:
        return _describe_error(error)
    return "trains"


def _train(module: Module, root: Path, step_id: str, **trainer_options: Any) -> Path:
    """Returns the folder of the ModelRun. `step_id` must be new, or the cache would answer for the Trainer."""
    root.mkdir(exist_ok=True)
    steps, trainer_inputs = inputs.prepare(module, root)
    trainer = Trainer(
        module_file=str(TFX_FOLDER / module.path),
        train_args=tfx.proto.TrainArgs(num_steps=_STEPS),
        eval_args=tfx.proto.EvalArgs(num_steps=2),
        **trainer_inputs,
        **trainer_options,
    )
    database = tfx.orchestration.metadata.sqlite_metadata_connection_config(str(root / "metadata.db"))
    pipeline = tfx.dsl.Pipeline(
        pipeline_name="stock-modules",
        pipeline_root=str(root / "pipeline"),
        components=[*steps, trainer.with_id(step_id)],
        enable_cache=True,
        metadata_connection_config=database,
        beam_pipeline_args=list(BEAM_ARGS),
    )
    tfx.orchestration.LocalDagRunner().run(pipeline)

    store = MetadataStore(database)
    model, model_run = (
        Path(max(store.get_artifacts_by_type(kind), key=lambda artifact: artifact.id).uri)
        for kind in ("Model", "ModelRun")
    )
    if not any((model / "Format-Serving").iterdir()):
        raise FileNotFoundError(f"The step succeeded, but {model} holds no model.")
    return model_run


def _describe_error(error: Exception) -> str:
    traceback.print_exception(error)
    first_line, _, rest = str(error).strip().partition("\n")
    if isinstance(error, TrainingError) and "independent_ranks" in rest:  # every refusal to train alone names it
        cure = rest.partition("\n")[0]
        return f"refused: {first_line}. {cure}"
    return f"fails: {type(error).__name__}: {first_line}"


def _describe_ranks(model_run: Path) -> str:
    logs = [(model_run / f"attempt-1/logs/rank-{rank}.log").read_text() for rank in range(WORKERS)]
    fits = [fit for log in logs for fit in _FIT_LINE.finditer(log)]
    if not fits:
        return "finishes, with no sign that the ranks trained together"
    shares = [int(fit["rows"]) for fit in fits]
    totals = {int(fit["total"]) for fit in fits}
    checksums = {fit["sum"] for fit in fits}
    if len(fits) != WORKERS or min(shares) == 0 or totals != {sum(shares)} or len(checksums) != 1:
        return f"fails: the ranks disagree: {' / '.join(fit[0] for fit in fits)}"
    return f"trains together: {' + '.join(map(str, shares))} of {sum(shares)} rows, equal checksums"


def main() -> None:
    path, root, result_file = sys.argv[1:]
    del sys.argv[1:]  # TFX would pass them on to Beam
    (module,) = (module for module in MODULES if module.path == path)
    name = Path(result_file).parent.name
    # Ours goes first, as the stock Trainer imports the module into this process.
    ours = on_workers(module, Path(root) / module.data, f"Ours_{name}")
    stock = under_stock_trainer(module, Path(root) / module.data, f"Stock_{name}")
    Path(result_file).write_text(json.dumps({"stock": stock, "ours": ours}))


if __name__ == "__main__":
    main()
