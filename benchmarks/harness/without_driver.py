"""Prepares a job spec and a launch token as a driver would, for the measures that run only the workers' side."""

import secrets
import socket
from pathlib import Path

from tfx_k8s_trainer._protocol import folder
from tfx_k8s_trainer._protocol.folder import LaunchToken, RunFolder
from tfx_k8s_trainer._protocol.group_status import RunResult
from tfx_k8s_trainer._protocol.job_spec import JobSpec, Task

LAUNCH_TOKEN = LaunchToken("bench")


def prepare(run_dir: Path, task: Task, workers: int) -> JobSpec:
    run = RunFolder(str(run_dir))
    folder.write(run.launch_token, LAUNCH_TOKEN)
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator_port = free.getsockname()[1]
    return JobSpec(
        name="benchmark",
        launch=LAUNCH_TOKEN.launch,
        token=secrets.token_hex(16),
        task=task,
        framework="tensorflow",
        run_dir=run.path,
        checkpoint_dir=run.checkpoints,
        hosts=("127.0.0.1",) * workers,
        ports=(0,),
        coordinator_port=coordinator_port,
        local=True,
    )


def output_of(job_spec: JobSpec) -> Path:
    if not (result := folder.read(RunResult, RunFolder(job_spec.run_dir).result)):
        raise RuntimeError("The group did not succeed.")
    return Path(job_spec.run_dir, result.output)
