"""What an executor prepares for its workers, for measures of the workers' side alone."""

import os
import secrets
from pathlib import Path

from tfx_k8s_trainer._pod import snapshot
from tfx_k8s_trainer._pod.briefing import Briefing, Task
from tfx_k8s_trainer._pod.layout import RunFolder, Ticket

TICKET = Ticket("bench", 1)


def prepare(run_dir: Path, task: Task, workers: int, hub_port: int) -> Briefing:
    folder = RunFolder(str(run_dir))
    os.makedirs(folder.logs(TICKET.attempt))
    folder.write_ticket(TICKET)
    return Briefing(
        name="benchmark",
        launch=TICKET.launch,
        token=secrets.token_hex(16),
        task=task,
        framework="tensorflow",
        run_dir=folder.path,
        checkpoint_dir=folder.checkpoints,
        hosts=["127.0.0.1"] * workers,
        ports=[0],
        hub_port=hub_port,
        local=True,
    )


def check_success(briefing: Briefing) -> None:
    last = snapshot.decode(Path(RunFolder(briefing.run_dir).state(TICKET.attempt)).read_bytes())
    if not last or (last.phase, last.outcome) != ("ended", "succeeded"):
        raise RuntimeError(f"The group did not succeed: {last}")
