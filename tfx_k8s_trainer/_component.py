"""TFX's Trainer with our executor, and with its training arguments checked when the pipeline is defined."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from tfx.components.trainer.component import Trainer as TfxTrainer
from tfx.components.util import udf_utils
from tfx.dsl.components.base.base_component import BaseComponent
from tfx.dsl.components.base.executor_spec import ExecutorClassSpec
from tfx.dsl.placeholder.placeholder import Placeholder
from tfx.orchestration.data_types import RuntimeParameter
from tfx.proto.trainer_pb2 import EvalArgs, TrainArgs
from tfx.types import BaseChannel, Channel, standard_artifacts, standard_component_specs
from tfx.types.component_spec import ExecutionParameter
from tfx.utils import json_utils

from tfx_k8s_trainer._config.args import TrainingArgs, parse
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer.executor import TRAINING_ARGS_KEY, GenericExecutor


class TrainerSpec(standard_component_specs.TrainerSpec):  # type: ignore[misc]
    """TFX substitutes only whole execution properties, so what a run may choose is a property of its own."""

    PARAMETERS: ClassVar[dict[str, ExecutionParameter]] = {
        **standard_component_specs.TrainerSpec.PARAMETERS,
        "training_args": ExecutionParameter(type=str, optional=True),
        "num_workers": ExecutionParameter(type=(int, str), optional=True),
    }


class Trainer(TfxTrainer):  # type: ignore[misc]
    """Trains on a group of workers. Takes the arguments of TFX's Trainer and has the same outputs.

    Args:
        training_args: A TrainingArgs or a mapping of its fields. To choose when a run starts, give
            `{"num_workers": RuntimeParameter("workers", int), ...}`, or one RuntimeParameter of type str
            that holds all the arguments as JSON.

    Raises:
        ConfigError: An argument is wrong, or a RuntimeParameter stands where TFX would not substitute it.
    """

    SPEC_CLASS = TrainerSpec
    EXECUTOR_SPEC = ExecutorClassSpec(GenericExecutor)

    def __init__(
        self,
        *,
        examples: BaseChannel,
        module_file: str | RuntimeParameter | None = None,
        run_fn: str | RuntimeParameter | None = None,
        training_args: TrainingArgs | Mapping[str, Any] | RuntimeParameter | None = None,
        transform_graph: BaseChannel | None = None,
        schema: BaseChannel | None = None,
        statistics: BaseChannel | None = None,
        base_model: BaseChannel | None = None,
        hyperparameters: BaseChannel | None = None,
        train_args: TrainArgs | Mapping[str, Any] | RuntimeParameter | None = None,
        eval_args: EvalArgs | Mapping[str, Any] | RuntimeParameter | None = None,
        custom_config: Mapping[str, Any] | RuntimeParameter | None = None,
    ) -> None:
        if bool(module_file) == bool(run_fn):
            raise ConfigError("Give the Trainer exactly one of module_file and run_fn.")
        for name, value in (("train_args", train_args), ("eval_args", eval_args)):
            if isinstance(value, Mapping):
                refuse_nested_parameters(value, name)
        spec = TrainerSpec(
            examples=examples,
            transform_graph=transform_graph,
            schema=schema,
            statistics=statistics,
            base_model=base_model,
            hyperparameters=hyperparameters,
            train_args=train_args or TrainArgs(),
            eval_args=eval_args or EvalArgs(),
            module_file=module_file,
            run_fn=run_fn,
            model=Channel(type=standard_artifacts.Model),
            model_run=Channel(type=standard_artifacts.ModelRun),
            **_properties(training_args, custom_config),
        )
        BaseComponent.__init__(self, spec=spec)  # TFX's Trainer would build a spec without our properties
        if udf_utils.should_package_user_modules():
            udf_utils.add_user_module_dependency(
                self, standard_component_specs.MODULE_FILE_KEY, standard_component_specs.MODULE_PATH_KEY
            )


def refuse_nested_parameters(value: object, where: str) -> None:
    """Raises if a run-time value is inside `value`, as an object or in the form that TFX serialises it to."""
    if (
        isinstance(value, (RuntimeParameter, Placeholder))
        or (isinstance(value, Mapping) and value.get("__class__") == "RuntimeParameter")
        or (isinstance(value, str) and '"__class__": "RuntimeParameter"' in value)
    ):
        raise ConfigError(
            f"{where} holds a RuntimeParameter or placeholder, which TFX would never substitute there. "
            f"Make the whole of {where.partition('[')[0]} one RuntimeParameter of type str that holds JSON. "
            'The number of workers can also stand alone: tfx_k8s_trainer.Trainer(training_args={"num_workers": '
            'RuntimeParameter("workers", int), ...}).'
        )
    if isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            refuse_nested_parameters(item, f"{where}[{key!r}]")


def _properties(training_args: object, custom_config: object) -> dict[str, Any]:
    """The execution properties that carry these two arguments to the executor."""
    if isinstance(custom_config, RuntimeParameter):
        fixed, properties = _split(training_args)
        if fixed:
            properties["training_args"] = json.dumps(fixed, sort_keys=True)
        return {"custom_config": custom_config, **properties}
    if custom_config is not None and not isinstance(custom_config, Mapping):
        raise ConfigError(f"custom_config must be a dict or a RuntimeParameter, not {type(custom_config).__name__}.")

    config = dict(custom_config or {})
    embedded = config.pop(TRAINING_ARGS_KEY, None)
    if embedded is not None and training_args is not None:
        raise ConfigError(
            f"Training arguments are in both training_args and custom_config[{TRAINING_ARGS_KEY!r}]. "
            "Move them all to training_args."
        )
    refuse_nested_parameters(config, "custom_config")
    fixed, properties = _split(embedded if training_args is None else training_args)
    return {"custom_config": json_utils.dumps({**config, TRAINING_ARGS_KEY: fixed}), **properties}


def _split(training_args: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments that are known now, checked; and the execution properties for those that a run chooses."""
    if training_args is None:
        return {}, {}
    if isinstance(training_args, RuntimeParameter):
        _check_whole_parameter(training_args)
        return {}, {"training_args": training_args}
    if isinstance(training_args, TrainingArgs):
        training_args = training_args.given()
    if not isinstance(training_args, Mapping):
        raise ConfigError(
            f"training_args must be a TrainingArgs, a dict or a RuntimeParameter, not {type(training_args).__name__}."
        )
    fixed, properties = dict(training_args), {}
    if isinstance(fixed.get("num_workers"), RuntimeParameter):
        workers = properties["num_workers"] = fixed.pop("num_workers")
        if workers.ptype not in (int, str):
            raise ConfigError(f"The RuntimeParameter {workers.name!r} gives num_workers, so it needs ptype=int.")
        if workers.default is not None:
            parse({"num_workers": workers.default})
    refuse_nested_parameters(fixed, "training_args")
    return parse(fixed).given(), properties


def _check_whole_parameter(parameter: RuntimeParameter) -> None:
    if parameter.ptype is not str:
        raise ConfigError(f"The RuntimeParameter {parameter.name!r} gives training_args as JSON, so needs ptype=str.")
    if parameter.default is None:
        return
    try:
        default = json.loads(parameter.default)
    except ValueError:
        default = None
    if not isinstance(default, dict):
        raise ConfigError(
            f"The default of the RuntimeParameter {parameter.name!r} must be a JSON object, "
            """such as '{"num_workers": 2}'."""
        )
    parse(default)
