"""Turns an ordinary EvalConfig into one that scores stored predictions. No I/O.

It also tells the Evaluator which predictions and columns the workers must store.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow_model_analysis as tfma

from tfx_k8s_trainer._errors import ConfigError


class Scoring(NamedTuple):
    config: Any
    outputs: list[dict[str, str]]  # for each of the config's model specs, as in the task's `Model`
    required: tuple[str, ...]  # labels and weights
    columns: list[str]  # all that the config names
    may_need_others: bool


def plan(given: Any, has_baseline: bool) -> Scoring:
    config = _completed(given, has_baseline)
    output_names = {name for metrics in config.metrics_specs for name in metrics.output_names if name}
    outputs, required = [], set[str]()
    for spec in config.model_specs:
        if not spec.label_key and not spec.label_keys:
            raise ConfigError('eval_config names no label. Give it model_specs=[tfma.ModelSpec(label_key="...")].')
        required |= {spec.label_key, *spec.label_keys.values()}
        required |= {spec.example_weight_key, *spec.example_weight_keys.values()}
        outputs.append(_redirect(spec, output_names | set(spec.label_keys)))

    crossed = [it for each in config.cross_slicing_specs for it in (each.baseline_spec, *each.slicing_specs)]
    slices = [*config.slicing_specs, *crossed]
    named = {name for each in slices for name in (*each.feature_keys, *each.feature_values)}
    named |= {metrics.query_key for metrics in config.metrics_specs}
    # SQL, a metric of the user's, and one like NDCG with its gain_key, can read any column.
    may_need_others = any(each.slice_keys_sql for each in slices) or any(
        "_key" in metric.config or not (metric.module or "keras").startswith(("tensorflow", "keras", "tf_keras"))
        for metrics in config.metrics_specs
        for metric in metrics.metrics
    )
    return Scoring(config, outputs, tuple(sorted(required - {""})), sorted((named | required) - {""}), may_need_others)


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
