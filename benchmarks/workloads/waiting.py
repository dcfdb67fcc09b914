"""A run_fn that only sleeps, for the sharing measure."""

import time

import marking


def run_fn(fn_args):
    time.sleep(fn_args.custom_config["seconds"])
    marking.leave(fn_args)
