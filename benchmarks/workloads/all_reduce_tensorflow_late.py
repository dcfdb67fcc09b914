"""TensorFlow is first imported inside run_fn."""


def run_fn(fn_args):
    import all_reduce_tensorflow

    all_reduce_tensorflow.run_fn(fn_args)
