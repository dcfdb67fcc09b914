"""TFX's Trainer with our `GenericExecutor`.

It checks its training arguments when the pipeline is defined, through `_tfx.definition`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from tfx.components.trainer.component import Trainer as TfxTrainer
from tfx.dsl.components.base.base_component import BaseComponent
from tfx.dsl.components.base.executor_spec import ExecutorClassSpec
from tfx.orchestration.data_types import RuntimeParameter
from tfx.proto.trainer_pb2 import EvalArgs, TrainArgs
from tfx.types import BaseChannel, Channel, standard_artifacts, standard_component_specs
from tfx.types.component_spec import ExecutionParameter

from tfx_k8s_trainer._config.args import TrainingArgs
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._tfx import definition
from tfx_k8s_trainer.executor import GenericExecutor


class TrainerSpec(standard_component_specs.TrainerSpec):  # type: ignore[misc]
    PARAMETERS: ClassVar[dict[str, ExecutionParameter]] = {
        **standard_component_specs.TrainerSpec.PARAMETERS,
        **definition.PARAMETERS,
    }


class Trainer(definition.WithCacheKey, TfxTrainer):  # type: ignore[misc]
    """Trains on a group of workers. Takes the arguments of TFX's Trainer and has the same outputs.

    Args:
        training_args: A TrainingArgs or a mapping of its fields. To choose when a run starts, give
            `{"num_workers": RuntimeParameter("workers", int), ...}`, or one RuntimeParameter of type str
            that holds all the arguments as JSON.

    Raises:
        ConfigError: An argument is wrong, or a RuntimeParameter stands where TFX would not substitute it.
    """

    __module__ = "tfx_k8s_trainer"  # TFX records this path in ML Metadata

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
                definition.refuse_nested_parameters(value, name)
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
            **definition.properties(training_args, custom_config),
        )
        BaseComponent.__init__(self, spec=spec)  # TFX's Trainer would build a spec without our properties
        definition.package_user_module(self)
