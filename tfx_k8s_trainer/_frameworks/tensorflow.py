"""TensorFlow: TF_CONFIG, parameter servers, and one writer of the model."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING

from tfx_k8s_trainer._frameworks import Framework

if TYPE_CHECKING:
    from tfx_k8s_trainer._protocol.briefing import Briefing
    from tfx_k8s_trainer._protocol.membership import Membership


class _TensorFlow(Framework):
    module = "tensorflow"
    shares_model_dir = False
    dials_every_worker = True
    has_parameter_servers = True
    waiting_in = ("/tensorflow/python/eager/execute.py", "/gen_collective_ops.py")

    def environment(self, briefing: Briefing, members: Membership, rank: int) -> dict[str, str]:
        addresses = [briefing.address(members, peer) for peer in members.ranks]
        cluster, variables = {"worker": addresses}, {}
        if briefing.num_ps:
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
        if "tensorflow" not in sys.modules or kind != "gpu":  # TPUs show only after the user connects to them
            return None
        return len(sys.modules["tensorflow"].config.list_physical_devices("GPU"))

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
