"""Stands in for KFP's launcher inside a step's pod: `launcher.py OUTPUT_FILE COMMAND...`.

Like the real one it passes no signal on, so the step is killed outright when the container ends. It prints the step's
answer for the test to read, and has no bucket: it fails if the step left anything that would have to be uploaded.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

ANSWER = "ExecutorOutput: "
PID_FILE = "/kfp-launcher/step.pid"

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(143))
    output_file = Path(sys.argv[1])
    output_file.parent.mkdir(parents=True, exist_ok=True)
    step = subprocess.Popen(sys.argv[2:])
    Path(PID_FILE).write_text(str(step.pid))
    if step.wait():
        sys.exit(f"The step ended with status {step.returncode}.")
    assert list(output_file.parent.iterdir()) == [output_file]
    print(ANSWER + json.dumps(json.loads(output_file.read_text())))
