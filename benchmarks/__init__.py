"""Measures the trainer against its peers. `python -m benchmarks --help` lists the measures.

The measures run in that process, on a developer's machine. The files in `workloads` run in the workers.
"""

import os

# Google's libraries otherwise probe the cloud metadata address.
os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
