"""What an engine prepares for its workers, for measures of the workers' side alone."""

import secrets
import socket
from pathlib import Path

from tfx_k8s_trainer._protocol import folder
from tfx_k8s_trainer._protocol.folder import RunFolder, Ticket
from tfx_k8s_trainer._protocol.group_status import Result
from tfx_k8s_trainer._protocol.job_spec import Briefing, Task

TICKET = Ticket("bench")


def prepare(run_dir: Path, task: Task, workers: int) -> Briefing:
    run = RunFolder(str(run_dir))
    folder.write(run.ticket, TICKET)
    with socket.create_server(("127.0.0.1", 0)) as free:
        hub_port = free.getsockname()[1]
    return Briefing(
        name="benchmark",
        launch=TICKET.launch,
        token=secrets.token_hex(16),
        task=task,
        framework="tensorflow",
        run_dir=run.path,
        checkpoint_dir=run.checkpoints,
        hosts=("127.0.0.1",) * workers,
        ports=(0,),
        hub_port=hub_port,
        local=True,
    )


def output_of(briefing: Briefing) -> Path:
    if not (result := folder.read(Result, RunFolder(briefing.run_dir).result)):
        raise RuntimeError("The group did not succeed.")
    return Path(briefing.run_dir, result.output)
