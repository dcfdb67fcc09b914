"""A run_fn with no framework. It waits until every rank has begun, as any training would."""

import os
import time

import marking


def run_fn(fn_args):
    marking.enter(fn_args)
    arrivals = fn_args.custom_config["marks"] + "-arrivals"
    with open(arrivals, "a") as file:
        file.write(".")
    while os.path.getsize(arrivals) < fn_args.custom_config["workers"]:
        time.sleep(0.1)
    marking.leave(fn_args)
