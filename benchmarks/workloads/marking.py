"""Writes a workload's times and figures to the file that `harness/trial.py` reads.

The workloads run in workers, so they import each other by bare name.
"""

import json
import os
import time


def mark(fn_args, name, value=None):
    """Notes a figure, by default the time. Pods and benchmark share a machine, and so a clock."""
    with open(fn_args.custom_config["marks"], "a") as marks:
        marks.write(json.dumps([name, time.time() if value is None else value]) + "\n")


def enter(fn_args):
    mark(fn_args, "run_fn entered")
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        with open("/proc/1/stat") as stat:
            since_boot = int(stat.read().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
        mark(fn_args, "containers started", time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot)


def leave(fn_args):
    os.makedirs(fn_args.serving_model_dir, exist_ok=True)
    with open(os.path.join(fn_args.serving_model_dir, "model"), "w") as model:
        model.write("trained")
    mark(fn_args, "run_fn returned")


def check_sum(fn_args, total):
    """Each rank has put in a one."""
    if total != fn_args.custom_config["workers"]:
        raise RuntimeError(f"The all-reduce gave {total}, so the ranks are not one group.")


def megabytes(pid):
    """A process's share of its anonymous pages, and its mapped files."""
    with open(f"/proc/{pid}/smaps_rollup") as shares, open(f"/proc/{pid}/status") as status:
        sizes = dict(line.split()[:2] for line in (*shares, *status) if line.startswith(("Pss_Anon", "RssFile")))
    return int(sizes["Pss_Anon:"]) * 1024 / 1e6, int(sizes["RssFile:"]) * 1024 / 1e6
