"""One all-reduce in TensorFlow, for the start-up measure."""

import tensorflow as tf

import marking


def run_fn(fn_args):
    marking.enter(fn_args)
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    marking.check_sum(fn_args, float(strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), axis=None)))
    marking.mark(fn_args, "first all-reduce")
    marking.leave(fn_args)
