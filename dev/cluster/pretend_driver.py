"""The part of NVIDIA's driver that says which GPUs a process has. Like the real one, it goes by the device files.

GPU n is /dev/nvidia<n>. If there are files /dev/nvidia-caps/nvidia-cap<n>, those are MIG slices of GPU 0.
"""

import uuid
from pathlib import Path

from dev.cluster.programs import run

MOST = 16
_SMI = """\
#!/bin/sh
for n in $(seq 0 {last}); do
  id=$(printf %02x000000-0000-0000-0000-000000000000 $n)
  [ -w /dev/nvidia$n ] && echo "GPU $n: Pretend GPU (UUID: GPU-$id)"
  [ -w /dev/nvidia-caps/nvidia-cap$n ] && echo "  MIG 1g.5gb      Device  $n: (UUID: MIG-$id)"
done
exit 0
"""


def name_of(number: int, kind: str = "GPU") -> str:
    return f"{kind}-{uuid.UUID(bytes=bytes([number]).ljust(16, bytes(1)))}"


def install(folder: Path, with_smi: bool = True) -> None:
    """Laid out as on GKE."""
    for part in ("bin", "lib64"):
        (folder / part).mkdir(parents=True)
    source = Path(__file__).with_suffix(".c")
    run("cc", "-shared", "-fPIC", f"-DMOST={MOST}", "-o", folder / "lib64/libcuda.so.1", source)
    if with_smi:
        (folder / "bin/nvidia-smi").write_text(_SMI.format(last=MOST - 1))
        (folder / "bin/nvidia-smi").chmod(0o755)
