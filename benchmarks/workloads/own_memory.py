"""Does nothing but note the memory of its process and, under the trainer, of the agent above it."""

import os

import marking


def run_fn(fn_args):
    pids = [os.getpid(), os.getppid()] if fn_args.custom_config["has_agent"] else [os.getpid()]
    anonymous, mapped = ([_megabytes(pid, field) for pid in pids] for field in ("RssAnon", "RssFile"))
    marking.mark(fn_args, "megabytes", sum(anonymous) + max(mapped))
    marking.mark(fn_args, "summed RSS", sum(anonymous) + sum(mapped))
    marking.leave(fn_args)


def _megabytes(pid, field):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) * 1024 / 1e6
