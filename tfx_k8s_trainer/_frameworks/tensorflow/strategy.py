"""Makes `tf.distribute.MirroredStrategy()` the strategy of the whole group.

TensorFlow can join a group only as its runtime starts, and takes settings only before that. So the group is joined
at the moment when the program first needs the runtime.
"""

from __future__ import annotations

import os
import threading
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy, cross_device_utils
from tensorflow.python.eager import context

from tfx_k8s_trainer._frameworks.tensorflow import program
from tfx_k8s_trainer._frameworks.tensorflow.patching import patch, require

Extended = collective_all_reduce_strategy.CollectiveAllReduceExtended
_Strategy = collective_all_reduce_strategy.CollectiveAllReduceStrategy
_GROUP_KEYS_PER_STRATEGY = 1000

_lock = threading.RLock()
_mirrored: Any = None


def spans_group(strategy: Any) -> bool:
    return isinstance(strategy.extended, Extended) and strategy.extended._in_multi_worker_mode()


def is_programs_own(strategy: Any) -> bool:
    """Whether the program asked for a multi-worker strategy, and so may know that there are other workers."""
    return strategy is not _mirrored


def install() -> None:
    _join_as_the_runtime_starts()
    _allow_several_strategies()
    _shard_by_rows()
    _keep_count()

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return _group_strategy() if cls is tf.distribute.MirroredStrategy else object.__new__(cls)

    tf.distribute.MirroredStrategy.__new__ = staticmethod(new)


def _group_strategy() -> Any:
    global _mirrored  # noqa: PLW0603
    with _lock, context.eager_mode():
        if _mirrored is None:
            _mirrored = tf.distribute.MultiWorkerMirroredStrategy()
        return _mirrored


def _join_as_the_runtime_starts() -> None:
    require(context.context(), "_initialized", "_collective_leader", "_server_def")
    rank_pid = os.getpid()

    @patch(context.Context, "ensure_initialized")
    def ensure_initialized(stock: Any, self: Any) -> None:
        if self._initialized:
            return
        if os.getpid() != rank_pid or self is not context.context_safe() or not tf.__internal__.tf2.enabled():
            stock(self)
            return
        with _lock:
            has_other_plans = self._collective_leader is not None or self._server_def is not None
            if not has_other_plans:
                _group_strategy()
            stock(self)


def _allow_several_strategies() -> None:
    require(_Strategy, "_collective_key_base")
    require(Extended, "_enable_check_health")

    @patch(Extended, "_initialize_multi_worker")
    def initialize(stock: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        program.current().collectives += 1
        stock(self, *args, **kwargs)
        # A later strategy uses this one's server, and numbers its collectives apart.
        Extended._std_server_started = True
        Extended._enable_check_health = False
        _Strategy._collective_key_base += _GROUP_KEYS_PER_STRATEGY


def _shard_by_rows() -> None:
    """For a loop of the program's own. Dealing out files needs enough of them, and favours the rows of small ones."""
    policies = tf.data.experimental.AutoShardPolicy

    @patch(Extended, "_experimental_distribute_dataset", takes=("dataset", "options"))
    def distribute_dataset(stock: Any, self: Any, dataset: Any, options: Any) -> Any:
        policy = dataset.options().experimental_distribute.auto_shard_policy
        if policy == policies.AUTO or not is_programs_own(self._container_strategy()):
            by_rows = tf.data.Options()
            by_rows.experimental_distribute.auto_shard_policy = policies.DATA
            by_rows.deterministic = True
            dataset = dataset.with_options(by_rows)
        return stock(self, dataset, options)


def _keep_count() -> None:
    def use(stock: Any, *args: Any, **kwargs: Any) -> Any:
        program.current().has_used_strategy = True
        return stock(*args, **kwargs)

    patch(Extended, "_create_variable")(use)
    patch(Extended, "_call_for_each_replica")(use)

    @patch(cross_device_utils.CollectiveKeys, "get_instance_key")
    def get_instance_key(stock: Any, *args: Any, **kwargs: Any) -> Any:
        program.current().collectives += 1
        return stock(*args, **kwargs)
