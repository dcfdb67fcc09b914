"""Transform's module: turns a trip into `features`, a vector of 50 floats, the label `big_tip` and its `day`."""

from typing import Any

import tensorflow as tf
import tensorflow_transform as tft


def preprocessing_fn(trip: dict[str, Any]) -> dict[str, tf.Tensor]:
    amounts = [tf.cast(_column(trip[name]), tf.float32) for name in ("fare", "trip_miles", "trip_seconds")]
    payment = tft.compute_and_apply_vocabulary(_column(trip["payment_type"]), top_k=3, num_oov_buckets=1)
    company = tft.compute_and_apply_vocabulary(_column(trip["company"]), top_k=11, num_oov_buckets=1)
    features = [
        *(tft.scale_to_z_score(tf.math.log1p(amount))[:, None] for amount in amounts),
        tf.one_hot(payment, 4),
        tf.one_hot(company, 12),
        tf.one_hot(_column(trip["trip_start_hour"]), 24),
        tf.one_hot(_column(trip["trip_start_day"]) - 1, 7),
    ]
    big_tip = _column(trip["tips"]) > 0.2 * _column(trip["fare"])
    day = _column(trip["trip_start_day"])  # of the week, for the Evaluator's slices
    return {"features": tf.concat(features, axis=1), "big_tip": tf.cast(big_tip, tf.float32), "day": day}


def _column(values: tf.SparseTensor) -> tf.Tensor:
    """One value a trip, with 0 or "" where it is missing."""
    one_wide = tf.SparseTensor(values.indices, values.values, [values.dense_shape[0], 1])
    return tf.sparse.to_dense(one_wide)[:, 0]
