"""Merges layers of arguments, fills in what follows from them, and checks that they fit together."""

from __future__ import annotations

import os
from typing import Any

from tfx_k8s_trainer import _frameworks, _storage
from tfx_k8s_trainer._config import pods
from tfx_k8s_trainer._config.args import MAX_WORKERS, TrainingArgs, parse
from tfx_k8s_trainer._config.tpu import Tpu
from tfx_k8s_trainer._errors import ConfigError

_ORPHAN_SECONDS_IN_A_POD = 600.0
_ORPHAN_SECONDS_ELSEWHERE = 24 * 3600.0  # a closed laptop must not cost a night's training


def resolve(*layers: TrainingArgs) -> TrainingArgs:
    """Later layers win. Mappings are merged by key, and pod templates as they are over our own."""
    given: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.given().items():
            if name in ("env", "volumes", "labels", "annotations"):
                value = given.get(name, {}) | value  # noqa: PLW2901
            elif name == "pod_template":
                value = pods.merge(given.get(name, {}), value, keep_nulls=True)  # noqa: PLW2901
            given[name] = value
    args = parse(given)
    if args.tpu:
        given["num_workers"] = _tpu_hosts(args, Tpu(**args.tpu))
    if args.processes_per_worker is None:
        one_per_gpu = _frameworks.load(args.framework).rank_per_gpu
        given["processes_per_worker"] = max(1, args.num_gpus_per_worker) if one_per_gpu else 1
    if args.checkpoint_dir:
        given["checkpoint_dir"] = _storage.absolute(os.path.expanduser(args.checkpoint_dir))
    if args.resume_from and "/" in args.resume_from:
        given["resume_from"] = _storage.absolute(os.path.expanduser(args.resume_from))
    if args.orphan_timeout is None:
        is_in_a_pod = bool(os.environ.get("KUBERNETES_SERVICE_HOST"))
        given["orphan_timeout"] = _ORPHAN_SECONDS_IN_A_POD if is_in_a_pod else _ORPHAN_SECONDS_ELSEWHERE
    args = parse(given)
    _check_fit(args)
    return args


def _tpu_hosts(args: TrainingArgs, tpu: Tpu) -> int:
    shape = f"{tpu.num_slices} slice(s) of {tpu.type} {tpu.topology} have {tpu.hosts} host(s)"
    if "num_workers" in args.model_fields_set and args.num_workers != tpu.hosts:
        other = " (tpu.chips_per_host chooses between hosts of 8 and 4 chips)" if tpu.topology == "2x4" else ""
        raise ConfigError(f"num_workers is {args.num_workers}, but {shape}{other}. Set {tpu.hosts}, or leave it out.")
    if tpu.hosts > MAX_WORKERS:
        raise ConfigError(f"{shape}, and at most {MAX_WORKERS} workers are supported. Ask for fewer or smaller slices.")
    return tpu.hosts


def _check_fit(args: TrainingArgs) -> None:
    processes, gpus = args.processes_per_worker or 1, args.num_gpus_per_worker
    framework = _frameworks.load(args.framework)
    several_jobs = bool(args.num_ps or (args.tpu and Tpu(**args.tpu).num_slices > 1))
    rules = [
        (
            (args.min_workers or 0) > args.num_workers,
            f"min_workers is {args.min_workers}, and num_workers is not set. Set it to the most workers to train on.",
        ),
        (args.tpu and gpus, "tpu and num_gpus_per_worker are both set. Keep one."),
        (args.tpu and processes > 1, "A TPU host runs one process. Leave processes_per_worker out."),
        (args.tpu and args.num_ps, "Parameter servers do not work with tpu. Leave num_ps out."),
        (
            args.num_ps and not framework.has_parameter_servers,
            f"num_ps is for TensorFlow; {args.framework} has no parameter servers. Leave it out.",
        ),
        (
            args.num_ps and args.num_workers < 2,
            "With num_ps, worker 0 only coordinates, so nobody would train. Set num_workers to 2 or more.",
        ),
        (args.num_ps and processes > 1, "With num_ps a worker runs one process. Leave processes_per_worker out."),
        (
            args.num_workers + args.num_ps > MAX_WORKERS,
            f"num_workers and num_ps add up to more than the supported {MAX_WORKERS}. Ask for fewer.",
        ),
        (
            gpus % processes and not framework.rank_per_gpu,
            (
                f"{gpus} GPU(s) cannot be divided among {processes} processes. "
                "Make num_gpus_per_worker a multiple of processes_per_worker."
            ),
        ),
        (
            args.queue and several_jobs and args.backend == "kubernetes",
            (
                "Kueue admits each Job by itself, and parameter servers or several TPU slices need several Jobs, "
                "so the group could be admitted in part. Leave queue out, or train with one slice and no num_ps."
            ),
        ),
        (
            "/" not in args.gpu_resource,
            f"gpu_resource {args.gpu_resource!r} lacks a vendor. Write it like nvidia.com/gpu or amd.com/gpu.",
        ),
    ]
    problems = [message for broken, message in rules if broken]
    if problems:
        raise ConfigError("\n".join(problems))
