"""Turns an ordinary EvalConfig into one that scores stored predictions. No I/O.

It also tells the Evaluator which predictions and columns the workers must store.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow_model_analysis as tfma

from tfx_k8s_trainer._errors import ConfigError

# These give the same value however the classes are numbered.
_IGNORE_NUMBERING = frozenset(
    {
        "Accuracy",
        "BinaryAccuracy",
        "BinaryCrossentropy",
        "CategoricalAccuracy",
        "CategoricalCrossentropy",
        "ExampleCount",
        "SparseCategoricalAccuracy",
        "SparseCategoricalCrossentropy",
        "SparseTopKCategoricalAccuracy",
        "TopKCategoricalAccuracy",
        "WeightedExampleCount",
    }
)


class Scoring(NamedTuple):
    config: Any
    outputs: list[dict[str, str]]  # for each of the config's model specs, as in the task's `Request`
    columns: list[str]  # those that slices and queries name
    slices: list[str]  # those that slices name
    may_need_others: bool
    compares: bool  # a threshold is on the change from the baseline
    ignores_numbering: bool  # all such thresholds are on metrics that do


def plan(given: Any, has_baseline: bool) -> Scoring:
    config = _completed(given, has_baseline)
    output_names = {name for metrics in config.metrics_specs for name in metrics.output_names if name}
    outputs = []
    for spec in config.model_specs:
        if not spec.label_key and not spec.label_keys:
            raise ConfigError('eval_config names no label. Give it model_specs=[tfma.ModelSpec(label_key="...")].')
        outputs.append(_redirect(spec, output_names | set(spec.label_keys)))

    crossed = [it for each in config.cross_slicing_specs for it in (each.baseline_spec, *each.slicing_specs)]
    slices = [*config.slicing_specs, *crossed]
    sliced = {name for each in slices for name in (*each.feature_keys, *each.feature_values) if name}
    queried = {metrics.query_key for metrics in config.metrics_specs if metrics.query_key}
    # SQL, a metric of the user's, and one like NDCG with its gain_key, can read any column.
    may_need_others = any(each.slice_keys_sql for each in slices) or any(
        "_key" in metric.config or not (metric.module or "keras").startswith(("tensorflow", "keras", "tf_keras"))
        for metrics in config.metrics_specs
        for metric in metrics.metrics
    )
    compared = _compared_metrics(config)
    return Scoring(
        config=config,
        outputs=outputs,
        columns=sorted(sliced | queried),
        slices=sorted(sliced),
        may_need_others=may_need_others,
        compares=bool(compared),
        ignores_numbering=compared <= _IGNORE_NUMBERING,
    )


def labels_and_weights(spec: Any) -> dict[str, str]:
    """The column for each role in a ModelSpec, such as "label" or "weight of price"."""
    columns = {"label": spec.label_key, "weight": spec.example_weight_key}
    columns.update({f"label of {output}": name for output, name in spec.label_keys.items()})
    columns.update({f"weight of {output}": name for output, name in spec.example_weight_keys.items()})
    return {role: name for role, name in columns.items() if name}


def rename_labels_and_weights(spec: Any, renamed: Mapping[str, str]) -> None:
    for field in ("label_key", "example_weight_key"):
        if (name := getattr(spec, field)) in renamed:
            setattr(spec, field, renamed[name])
    for columns in (spec.label_keys, spec.example_weight_keys):
        columns.update({output: renamed[name] for output, name in columns.items() if name in renamed})


def _compared_metrics(config: Any) -> set[str]:
    """The classes of those that have a change threshold. "" stands for one of some classes only, or of unknown kind."""

    def has_change_threshold(metrics_spec: Any) -> bool:
        return bool(tfma.utils.has_change_threshold(tfma.EvalConfig(metrics_specs=[metrics_spec])))

    compared = set()
    for spec in config.metrics_specs:
        is_of_some_classes = spec.HasField("binarize") or spec.HasField("aggregate")
        for metric in spec.metrics:
            if has_change_threshold(tfma.MetricsSpec(metrics=[metric])):
                compared.add("" if is_of_some_classes else metric.class_name)
        by_name = tfma.MetricsSpec()
        by_name.CopyFrom(spec)
        by_name.ClearField("metrics")
        if has_change_threshold(by_name):
            compared.add("")
    return compared


def _completed(given: Any, has_baseline: bool) -> Any:
    """With a model spec for each model that there is, as TFX's Evaluator would make it."""
    config = tfma.EvalConfig()
    config.CopyFrom(given)
    if len(config.model_specs) > 2 or (config.model_specs and all(spec.is_baseline for spec in config.model_specs)):
        raise ConfigError("eval_config needs one ModelSpec for the model, and at most one more, for the baseline.")
    if len(config.model_specs) == 1:  # with a name, TFMA would leave the baseline out
        config.model_specs[0].ClearField("name")
        for metrics in config.metrics_specs:
            metrics.ClearField("model_names")
    try:
        completed = tfma.utils.update_eval_config_with_defaults(config, has_baseline=has_baseline, rubber_stamp=True)
        tfma.utils.verify_eval_config(completed)
    except ValueError as error:
        raise ConfigError(f"TensorFlow Model Analysis refuses eval_config: {error}") from None
    if not has_baseline and tfma.utils.has_change_threshold(config):
        # If no other threshold were left, there would be no blessing, and so never a baseline.
        anything = tfma.MetricThreshold(value_threshold=tfma.GenericValueThreshold())
        completed.metrics_specs.add(model_names=[""]).metrics.add(class_name="ExampleCount", threshold=anything)
    return completed


def _redirect(spec: Any, output_names: set[str]) -> dict[str, str]:
    """Points the spec at stored columns. Returns the prediction that each of them takes."""
    column = f"{spec.name or 'model'}.prediction"
    spec.model_type = tfma.constants.MATERIALIZED_PREDICTION
    if not output_names and not spec.prediction_keys:
        key, spec.prediction_key = spec.prediction_key, column
        return {column: key}
    keys = {**{name: name for name in output_names}, **spec.prediction_keys}
    spec.ClearField("prediction_key")
    spec.prediction_keys.update({name: f"{column}.{name}" for name in keys})
    return {f"{column}.{name}": keys[name] for name in sorted(keys)}
