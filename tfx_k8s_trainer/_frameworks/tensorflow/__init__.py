"""TensorFlow: TF_CONFIG, parameter servers, and one writer of the model."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from typing import TYPE_CHECKING

from tfx_k8s_trainer._frameworks import AllReduce, Framework

if TYPE_CHECKING:
    from tfx_k8s_trainer._protocol.job_spec import JobSpec
    from tfx_k8s_trainer._protocol.membership import Membership


class _TensorFlow(Framework):
    module = "tensorflow"
    shares_model_dir = False
    dials_every_worker = True
    has_parameter_servers = True
    waiting_in = ("/tensorflow/python/eager/execute.py", "/gen_collective_ops.py")

    def environment(self, job_spec: JobSpec, members: Membership, rank: int) -> dict[str, str]:
        addresses = [job_spec.address(members, peer) for peer in members.ranks]
        cluster, variables = {"worker": addresses}, {}
        if job_spec.num_ps:
            workers = members.num_workers
            cluster = {"chief": addresses[:1], "worker": addresses[1:workers], "ps": addresses[workers:]}
            variables["GRPC_FAIL_FAST"] = "use_caller"  # ParameterServerStrategy asks for it
        role = next(role for role, members in cluster.items() if addresses[rank] in members)
        task = {"type": role, "index": cluster[role].index(addresses[rank])}
        return {**variables, "TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}

    def has_started(self) -> bool:
        return bool((context := _context()) and getattr(context, "_initialized", True))

    def serve(self) -> object:
        import tensorflow as tf

        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        return tf.distribute.Server(
            resolver.cluster_spec(), job_name=resolver.task_type, task_index=resolver.task_id, protocol="grpc"
        )

    def count_accelerators(self, kind: str) -> int | None:
        if kind == "tpu":  # they show only after the user connects to them, but never without their runtime
            library = os.environ.get("TPU_LIBRARY_PATH", "/lib/libtpu.so")
            return None if os.path.exists(library) or importlib.util.find_spec("libtpu") else 0
        if "tensorflow" not in sys.modules:
            return None
        return len(sys.modules["tensorflow"].config.list_physical_devices("GPU"))

    def all_reduce(self, kind: str | None, size: int) -> AllReduce:
        import tensorflow as tf

        strategy = tf.distribute.MultiWorkerMirroredStrategy()

        def add(one: object) -> object:
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.fill([size], one))[-1]

        step = tf.function(lambda one: strategy.experimental_local_results(strategy.run(add, (one,))), autograph=False)
        return AllReduce(lambda: float(step(tf.constant(1.0))[0]), strategy.num_replicas_in_sync)

    def missed_group(self) -> str | None:
        context = _context()
        # No public call says so. Should these fields go, the default keeps us quiet rather than wrong.
        if context and any(getattr(context, name, True) for name in ("_collective_ops_server_def", "_server_def")):
            return None
        return "tf.distribute.MultiWorkerMirroredStrategy (or, with num_ps, ParameterServerStrategy)"

    def cure(self, traceback: str) -> str:
        if "PerReplica" in traceback and "/keras/src/" in traceback:
            return (
                "Keras 3's fit does not work on several workers. Build the model with tf_keras "
                "(import tf_keras as keras), or keep Keras 3 and write a training loop with strategy.run."
            )
        if "Collective ops must be configured at program startup" in traceback:
            return "Create the strategy before any other TensorFlow operation, first thing in run_fn."
        return ""


def _context() -> object:
    eager = sys.modules.get("tensorflow.python.eager.context")
    return eager.context_safe() if eager else None


FRAMEWORK = _TensorFlow()
