"""Fails a rank that trains alone, or that waits for a rank that has returned.

The rank calls it at the first step, at the return and from its background thread. The evidence comes from the
framework's adapter. Weights that differ at a save are found in worker/_checkpoints/replicas.py.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable

from tfx_k8s_trainer import _frameworks
from tfx_k8s_trainer._protocol import causes, messages
from tfx_k8s_trainer._protocol.causes import Failure

# Local SGD takes up to some hundreds of steps between two collectives, and may begin without one.
_UPDATES_WITHOUT_A_COLLECTIVE = 1000


class GroupCheck:
    def __init__(self, framework: _frameworks.Framework, fail: Callable[[Failure], None]) -> None:
        """`fail` stops the thread that calls it."""
        self._framework = framework
        self._pytorch = _frameworks.load("pytorch")
        self._fail = fail
        self._updates = 0

    def start(self) -> None:
        self._pytorch.watch_updates(self._after_update)

    def check_joined(self) -> None:
        """At the first step, and at the return."""
        if missed := self._framework.missed_group():
            self._refuse(f"has not used {missed}", "Use it before the first step, or set num_workers to 1.")
        # A program may train with PyTorch though it names another framework, or none.
        if self._pytorch.missed_group() and not self._framework.has_started():
            cure = 'Set the training argument framework to "pytorch", and call torch.distributed.init_process_group.'
            self._refuse("uses PyTorch without a process group", cure)

    def check_exchanged(self) -> None:
        """At the return."""
        if self._framework.has_idle_group():
            cure = "Wrap the model in DistributedDataParallel or FSDP, or all-reduce the gradients."
            self._refuse("has a process group, but has exchanged no tensor through it", cure)

    def _after_update(self) -> None:
        """So that a long run fails early, even if it reports no step."""
        self._updates += 1
        if self._updates == _UPDATES_WITHOUT_A_COLLECTIVE:
            self.check_joined()
            self.check_exchanged()

    def _refuse(self, evidence: str, cure: str) -> None:
        self._fail(causes.trains_alone(evidence, cure))


def waiting_in_vain(framework: _frameworks.Framework, peer: messages.PeerReturned) -> Failure | None:
    """The failure of a rank that has begun a collective which `peer` will never take part in."""
    if (framework.count_collectives() or 0) <= peer.collectives:
        return None
    summary = f"waits for rank {peer.rank} in a collective operation, and rank {peer.rank} has returned"
    cure = (
        "Run the same code on every rank, for the same number of steps. "
        "The usual cause is a call that only the chief makes, such as model.save or evaluate under `if is_chief`. "
        "Under JAX, every rank must import it."
    )
    return Failure("invalid", summary, detail=_main_stack(), cure=cure)


def _main_stack() -> str:
    import traceback

    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    entries = traceback.format_stack(frame) if frame else []
    own = [entry for entry in entries if "/tfx_k8s_trainer/_runtime/" not in entry and "/agent.zip/__" not in entry]
    return f"It waits at (most recent call last):\n{''.join(own)}".rstrip()
